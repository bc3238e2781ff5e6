"""The main loop: one block of weights times one tile of tokens.

It goes through the block in chunks of 128 columns, and adds each chunk's sum to a total. A few
tokens are multiplied as the weights are decoded. For more, a chunk is decoded once, into the
first-level cache. A decoded weight is exact, and a sum takes its columns in order whatever the
tile, so a token's bits do not depend on the others.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from epmoe.kernels.cpu import InstructionSet
from epmoe.kernels.cpu.native.decoding import Decoder, decoders
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.packing import SIDE

CHUNK = 128
_TOKENS = 6  # whose sums are in registers together
_FEW = 3  # tokens that leave enough registers for decoding
_LINE = 64  # bytes

# A loop over a chunk. It gives the number of a token's 32-bit word, and the vectors to multiply
# with it: pairs of bf16, or float32.
Weights = Callable[[], Iterator[tuple[Value, list[Value]]]]


def token_dtype(machine: InstructionSet) -> torch.dtype:
    return torch.bfloat16 if machine.pairs else torch.float32


def _vectors(code: Code) -> range:
    """The first row of each vector whose sums are in registers together."""
    return range(0, SIDE if code.machine.wide else LANES, LANES)


def _columns_of_word(code: Code) -> int:
    return 2 if code.machine.pairs else 1


def _stored(
    words: Pointer, scales: Pointer | None, columns: Value, packing: Lanes
) -> Iterator[tuple[Value, list[Value]]]:
    code, fmt = words.code, packing.format
    rows, each = _vectors(code), 32 // fmt.bits
    for start in code.range(0, columns, LANES):
        factors: list[Value | None] = [None] * len(rows)
        if scales is not None:
            own = scales + start // fmt.block * SIDE
            factors[:] = [(own + row).load(LANES) for row in rows]
        for chosen in decoders(code, packing, factors):
            for column in code.range(start, start + LANES, each):
                yield from _decoded(words + column * (SIDE // each), column, chosen, each // 2)


def _decoded(
    words: Pointer, column: Value, chosen: list[Decoder], pairs: int
) -> Iterator[tuple[Value, list[Value]]]:
    """The columns that one word of each row holds."""
    loaded = [(words + row).load(LANES) for row in _vectors(words.code)]
    first, numbers = column // _columns_of_word(words.code), itertools.count()
    for pair in range(pairs):
        decoded = [decode(each, pair) for decode, each in zip(chosen, loaded, strict=True)]
        for vectors in zip(*decoded, strict=True):
            yield first + next(numbers), list(vectors)


def _buffered(buffer: Pointer, columns: Value) -> Iterator[tuple[Value, list[Value]]]:
    code, rows = buffer.code, _vectors(buffer.code)
    for first in code.range(0, columns // _columns_of_word(code), 2):
        for word in (first, first + 1):
            yield word, [(buffer + word * rows.stop + row).load(LANES) for row in rows]


def _multiply_add(sums: Value, weights: Value, token: Value) -> Value:
    code = sums.code
    if not code.machine.pairs:
        return weights.view("float").fma(token.view("float"), sums)
    return code.intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, weights, token)


@dataclass
class _Chunk:
    """The tokens of a chunk, and where their sums go."""

    tokens: Pointer  # int32 words
    totals: Pointer
    scales: tuple[Pointer, Pointer] | None  # float32, of the weights' rows and of the tokens
    bits: int  # of a stored weight
    ahead: Variable  # the address to prefetch next
    pace: Value  # what that moves by, for each line of stored weights that a pass multiplies

    def multiply(self, weights: Weights, first: Value, count: int) -> None:
        """One pass over the weights, for `count` tokens from the `first`."""
        code, rows = self.tokens.code, _vectors(self.tokens.code)
        stride = CHUNK // _columns_of_word(code)
        tokens, owed = self.tokens + first * stride, 0
        sums = [[Variable(code.real(0, LANES)) for _ in rows] for _ in range(count)]
        for word, vectors in weights():
            owed += SIDE * self.bits // 8 * _columns_of_word(code)
            for _ in range(owed // _LINE):
                code.pointer(self.ahead.get(), torch.uint8).prefetch()
                self.ahead.set(self.ahead.get() + self.pace)
            owed %= _LINE
            for token, own in enumerate(sums):
                repeated = (tokens + word + token * stride).load().spread()
                for each, vector in zip(own, vectors, strict=True):
                    each.set(_multiply_add(each.get(), vector, repeated))
        totals = self.totals + first * SIDE
        for token, own in enumerate(sums):
            for row, each in zip(rows, own, strict=True):
                part, total = each.get(), totals + (token * SIDE + row)
                if self.scales is not None:
                    part = part * (self.scales[0] + row).load(LANES) * self.scales[1][first + token]
                total.store(total.load(LANES) + part)

    def multiply_up_to(self, weights: Weights, first: Value, count: Value, most: int) -> None:
        for each in range(1, most + 1):
            with count.code.when(count.equals(each)):
                self.multiply(weights, first, each)

    def multiply_all(self, weights: Weights, count: Value) -> None:
        rest = count % _TOKENS
        for first in count.code.range(0, count - rest, _TOKENS):
            self.multiply(weights, first, _TOKENS)
        self.multiply_up_to(weights, count - rest, rest, _TOKENS - 1)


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
    (words, scales), rows, fmt = block, _vectors(code), packing.format
    buffer = code.array(CHUNK // _columns_of_word(code) * rows.stop, torch.int32)
    # The next chunk is fetched evenly over all passes, so that memory and arithmetic overlap.
    passes = (count + (_TOKENS - 1)) // _TOKENS * (SIDE // rows.stop)
    pace = (passes + (_LINE - 1)) // passes
    for at in code.range(0, count * SIDE, LANES):
        (totals + at).store(code.real(0, LANES))
    for start in code.range(0, depth, CHUNK):
        columns, own = (depth - start).at_most(CHUNK), words + start * (SIDE * fmt.bits // 32)
        tokens = tile[0] + start * count // _columns_of_word(code)
        ahead = Variable(own.address + CHUNK * SIDE * fmt.bits // 8)
        factors = None if scales is None else scales + start // fmt.block * SIDE
        if factors is not None:
            size = CHUNK // fmt.block * SIDE
            for line in range(0, size, _LINE // factors.dtype.itemsize):
                (factors + (2 * size + line)).prefetch()
        for row in code.range(0, SIDE, rows.stop):
            early = late = None  # the scales apply to weights, or to sums
            if factors is not None and fmt.scale == "float32":
                late = factors + row, tile[1] + start // CHUNK * count
            elif factors is not None:
                early = factors + row
            chunk = _Chunk(tokens, totals + row, late, fmt.bits, ahead, pace)
            stored = partial(_stored, own + row, early, columns, packing)
            if code.machine.pairs and not fmt.quantized:
                chunk.multiply_all(partial(_buffered, own, columns), count)
                continue
            chunk.multiply_up_to(stored, code.integer(0), count, _FEW)
            with code.when(count > _FEW):
                for word, vectors in stored():
                    for first, vector in zip(rows, vectors, strict=True):
                        (buffer + word * rows.stop + first).store(vector)
                chunk.multiply_all(partial(_buffered, buffer, columns), count)
