"""The main loop: one block of weights times one tile of tokens.

It goes through the block in chunks of 128 columns, and adds each chunk's sum to a total. A few
tokens are multiplied as the weights are decoded. For more, a chunk is decoded once, into the
first-level cache. A decoded weight is exact, and a sum takes its columns in order whatever the
tile, so a token's bits do not depend on the others.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from epmoe.kernels.cpu import InstructionSet
from epmoe.kernels.cpu.native.decoding import Decoder, decoders, gain
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.packing import SIDE

CHUNK = 128
_TOKENS = 6  # whose sums are in registers together
_FEW = 3  # tokens that leave enough registers for decoding
_LINE = 64  # bytes

# A loop over a chunk. It gives the number of a token's 32-bit word, and the vectors to multiply
# with it, by their first row: pairs of bf16, or float32.
Weights = Iterator[tuple[Value, dict[int, Value]]]


def token_dtype(machine: InstructionSet) -> torch.dtype:
    return torch.bfloat16 if machine.pairs else torch.float32


def _vectors(code: Code, tokens: int, bits: int) -> range:
    """The first row of each vector whose sums are in registers together.

    In AVX2 one token would wait for its only vector of sums. With wider weights, it waits for
    memory or decoding anyway.
    """
    narrow = 2 * LANES if (tokens, bits) == (1, 4) else LANES
    return range(0, SIDE if code.machine.wide else narrow, LANES)


def _columns_of_word(code: Code) -> int:
    return 2 if code.machine.pairs else 1


def _decoded(words: Pointer, column: Value, chosen: dict[int, Decoder], pairs: int) -> Weights:
    """The columns that one word of each row holds."""
    loaded = {row: (words + row).load(LANES) for row in chosen}
    first, numbers = column // _columns_of_word(words.code), itertools.count()
    for pair in range(pairs):
        decoded = [decode(loaded[row], pair) for row, decode in chosen.items()]
        for vectors in zip(*decoded, strict=True):
            yield first + next(numbers), dict(zip(chosen, vectors, strict=True))


def _multiply_add(sums: Value, weights: Value, token: Value) -> Value:
    code = sums.code
    if not code.machine.pairs:
        return weights.view("float").fma(token.view("float"), sums)
    return code.intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, weights, token)


@dataclass(frozen=True)
class _Chunk:
    """Some rows of a chunk, its tokens, and where their sums go."""

    packing: Lanes
    columns: Value
    rows: range  # as `_vectors`
    words: Pointer
    scales: Pointer | None  # as bytes they apply to weights, and as float32 to sums
    tokens: Pointer  # int32 words
    token_scales: Pointer
    count: Value  # of tokens
    totals: Pointer
    ahead: Variable  # the address to prefetch next

    def parts(self, tokens: int) -> Iterator["_Chunk"]:
        """A loop over the rows, as many at a time as the registers hold for so many tokens."""
        code = self.count.code
        rows = _vectors(code, tokens, self.packing.format.bits)
        for row in code.range(0, SIDE, rows.stop):
            scales = None if self.scales is None else self.scales + row
            words, totals = self.words + row, self.totals + row
            yield replace(self, rows=rows, words=words, scales=scales, totals=totals)

    def stored(self) -> Weights:
        code, fmt, each = self.count.code, self.packing.format, 32 // self.packing.format.bits
        together = [self.rows] if code.machine.wide else [[row] for row in self.rows]
        for start in code.range(0, self.columns, LANES):
            factors: list[Value | None] = [None] * len(self.rows)
            if self.scales is not None and fmt.scale != "float32":
                own = self.scales + start // fmt.block * SIDE
                factors[:] = [(own + row).load(LANES) for row in self.rows]
            for chosen in decoders(code, self.packing, factors):
                for column in code.range(start, start + LANES, each):
                    words = self.words + column * (SIDE // each)
                    for rows in together:
                        of_rows = {row: chosen[row // LANES] for row in rows}
                        yield from _decoded(words, column, of_rows, each // 2)

    def buffered(self, buffer: Pointer) -> Weights:
        code, rows = buffer.code, self.rows
        for first in code.range(0, self.columns // _columns_of_word(code), 2):
            for word in (first, first + 1):
                yield word, {row: (buffer + word * rows.stop + row).load(LANES) for row in rows}

    def multiply(self, weights: Weights, first: Value, count: int, pace: Value | int) -> None:
        """One pass over the weights, for `count` tokens from the `first`.

        `ahead` moves by `pace` for each line that all rows of those columns are stored in.
        """
        code, fmt = first.code, self.packing.format
        stride = CHUNK // _columns_of_word(code)
        tokens, owed = self.tokens + first * stride, 0
        sums = [{row: Variable(code.real(0, LANES)) for row in self.rows} for _ in range(count)]
        for word, vectors in weights:
            owed += (0 in vectors) * SIDE * fmt.bits // 8 * _columns_of_word(code)
            for _ in range(owed // _LINE):
                code.pointer(self.ahead.get(), torch.uint8).prefetch()
                self.ahead.set(self.ahead.get() + pace)
            owed %= _LINE
            for token, own in enumerate(sums):
                repeated = (tokens + word + token * stride).load().spread()
                for row, vector in vectors.items():
                    own[row].set(_multiply_add(own[row].get(), vector, repeated))
        totals = self.totals + first * SIDE
        for token, own in enumerate(sums):
            for row, each in own.items():
                part, total = each.get(), totals + (token * SIDE + row)
                if self.scales is not None and fmt.scale == "float32":
                    part = part * (self.scales + row).load(LANES) * self.token_scales[first + token]
                total.store(part.fma(1 / gain(code, fmt), total.load(LANES)))

    def multiply_few(self, count: int) -> None:
        for part in self.parts(count):
            pace = _LINE * part.rows.stop // SIDE
            part.multiply(part.stored(), self.count.like(0), count, pace)

    def multiply_all(self, buffer: Pointer, pace: Value) -> None:
        code, rest = buffer.code, self.count % _TOKENS
        for first in code.range(0, self.count - rest, _TOKENS):
            self.multiply(self.buffered(buffer), first, _TOKENS, pace)
        for count in range(1, _TOKENS):
            with code.when(rest.equals(count)):
                self.multiply(self.buffered(buffer), self.count - rest, count, pace)


@Kernel
def products(
    code: Code,
    packing: Lanes,
    block: tuple[Pointer, Pointer | None],
    tile: tuple[Pointer, Pointer],
    count: Value,
    depth: Value,
    totals: Pointer,
) -> None:
    """`totals` [count, 64] gets the sums.

    `block` is its words and scales. `tile` is the tokens [chunks, count, 128] in `token_dtype`,
    and their scales [chunks, count], which count only if the weights' are float32.
    """
    (words, scales), fmt = block, packing.format
    rows = _vectors(code, _TOKENS, fmt.bits)
    buffer = code.array(CHUNK // _columns_of_word(code) * rows.stop, torch.int32)
    # The next chunk is fetched evenly over all passes, so that memory and arithmetic overlap.
    passes = (count + (_TOKENS - 1)) // _TOKENS * (SIDE // rows.stop)
    pace = (passes + (_LINE - 1)) // passes
    for at in code.range(0, count * SIDE, LANES):
        (totals + at).store(code.real(0, LANES))
    for start in code.range(0, depth, CHUNK):
        columns, own = (depth - start).at_most(CHUNK), words + start * (SIDE * fmt.bits // 32)
        tokens = tile[0] + start * count // _columns_of_word(code), tile[1] + start // CHUNK * count
        ahead = Variable(own.address + CHUNK * SIDE * fmt.bits // 8)
        factors = None if scales is None else scales + start // fmt.block * SIDE
        if factors is not None:
            size = CHUNK // fmt.block * SIDE
            for line in range(0, size, _LINE // factors.dtype.itemsize):
                (factors + (2 * size + line)).prefetch()
        chunk = _Chunk(packing, columns, rows, own, factors, *tokens, count, totals, ahead)
        if code.machine.pairs and not fmt.quantized:
            chunk.multiply_all(own, pace)
            continue
        for few in range(1, _FEW + 1):
            with code.when(count.equals(few)):
                chunk.multiply_few(few)
        with code.when(count > _FEW):
            for part in chunk.parts(_TOKENS):
                for word, vectors in part.stored():
                    for row, vector in vectors.items():
                        (buffer + word * rows.stop + row).store(vector)
                part.multiply_all(buffer, pace)
