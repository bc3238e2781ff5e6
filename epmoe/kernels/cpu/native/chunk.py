"""What every main loop works on: 128 columns of one block of weights, and of one tile of tokens."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from epmoe.kernels.cpu.native.decoding import Decoder, decoders, gain
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.packing import SIDE

CHUNK = 128
LINE = 64  # bytes

# A loop over a chunk. It gives the number of a token's 32-bit word, and the vectors to multiply
# with it, by their first row: pairs of bf16, or float32.
Weights = Iterator[tuple[Value, dict[int, Value]]]


def columns_of_word(code: Code) -> int:
    return 2 if code.machine.pairs else 1


@dataclass(frozen=True)
class Chunk:
    packing: Lanes
    columns: Value
    words: Pointer
    scales: Pointer | None  # as bytes they apply to weights, and as float32 to sums
    tokens: Pointer  # int32 words
    token_scales: Pointer
    count: Value  # of tokens
    totals: Pointer
    ahead: Variable  # the address to prefetch next
    rows: range = range(0, SIDE, LANES)  # the first of each vector

    def parts(self, size: int) -> Iterator["Chunk"]:
        """A loop over its rows, so many at a time."""
        for row in self.count.code.range(0, SIDE, size):
            scales = None if self.scales is None else self.scales + row
            words, totals, rows = self.words + row, self.totals + row, range(0, size, LANES)
            yield replace(self, words=words, scales=scales, totals=totals, rows=rows)

    def token(self, number: Value | int) -> Pointer:
        return self.tokens + number * (CHUNK // columns_of_word(self.count.code))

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

    def fill(self, buffer: Pointer, weights: Weights) -> None:
        for word, vectors in weights:
            for row, vector in vectors.items():
                (buffer + word * self.rows.stop + row).store(vector)

    def buffered(self, buffer: Pointer) -> Weights:
        code, rows = buffer.code, self.rows
        for first in code.range(0, self.columns // columns_of_word(code), 2):
            for word in (first, first + 1):
                yield word, {row: (buffer + word * rows.stop + row).load(LANES) for row in rows}

    def prefetch(self, lines: int, pace: Value | int = LINE) -> None:
        for _ in range(lines):
            self.count.code.pointer(self.ahead.get(), torch.uint8).prefetch()
            self.ahead.set(self.ahead.get() + pace)

    def prefetching(self, weights: Weights, pace: Value | int = LINE) -> Weights:
        """`ahead` moves by `pace` for each line that the whole block holds those columns in."""
        owed, each = 0, SIDE * self.packing.format.bits // 8 * columns_of_word(self.count.code)
        for word, vectors in weights:
            lines, owed = divmod(owed + each * (0 in vectors), LINE)
            self.prefetch(lines, pace)
            yield word, vectors

    def add(self, token: Value, row: int, sums: Value) -> None:
        """To the totals of one vector of rows."""
        fmt, total = self.packing.format, self.totals + token * SIDE + row
        if self.scales is not None and fmt.scale == "float32":
            sums = sums * (self.scales + row).load(LANES) * self.token_scales[token]
        total.store(sums.fma(1 / gain(sums.code, fmt), total.load(LANES)))


def _decoded(words: Pointer, column: Value, chosen: dict[int, Decoder], pairs: int) -> Weights:
    """The columns that one word of each row holds."""
    loaded = {row: (words + row).load(LANES) for row in chosen}
    first, numbers = column // columns_of_word(words.code), itertools.count()
    for pair in range(pairs):
        decoded = [decode(loaded[row], pair) for row, decode in chosen.items()]
        for vectors in zip(*decoded, strict=True):
            yield first + next(numbers), dict(zip(chosen, vectors, strict=True))
