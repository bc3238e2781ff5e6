"""A chunk's products in AMX's matrix registers, for 16 tokens at a time.

Pairs of bf16, a row to a lane, are the layout that its instruction takes. That sums in another
order than vectors do, so a single token takes it too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from epmoe.kernels.cpu.native.chunk import CHUNK, LINE, Chunk
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value
from epmoe.kernels.packing import SIDE

_LINES = 16  # the most that a register holds, of 64 bytes each
_SUMS, _TOKENS, _WEIGHTS = (0, 1, 2, 3), (4, 5), (6, 7)  # a load waits for its register's readers
_STEP = 64  # columns of both registers of tokens; stored weights are padded to whole steps
_STRIDE = 4 * SIDE  # bytes between lines: of weights, of sums, and of a chunk's tokens


@contextmanager
def configured(code: Code, count: Value) -> Iterator[None]:
    """This thread's registers, for a tile of `count` tokens. Afterwards they are free again."""
    layout = code.array(LINE, torch.uint8)
    layout.store(code.constant([1, *[0] * 15, *[LINE, 0] * 8, *[0] * 32], "i8"))  # palette, widths
    for register in range(8):
        layout[48 + register] = _LINES if register in _WEIGHTS else count.at_most(_LINES)
    code.perform("x86.ldtilecfg", layout)
    yield
    code.perform("x86.tilerelease")


def multiply(chunk: Chunk) -> None:
    code, count, weights = chunk.count.code, chunk.count, chunk.words
    chunk = _padded(chunk)
    if chunk.packing.format.quantized:
        weights = code.array(CHUNK // 2 * SIDE, torch.int32)
        chunk.fill(weights, chunk.prefetching(chunk.stored()))
    sums = code.array(_LINES * SIDE, torch.float32)
    for wanted in code.range(0, count, _LINES):
        first = wanted.at_most(count - _LINES).at_least(0)  # the last tokens overlap, not overhang
        for register in _SUMS:
            code.perform("x86.tilezero", register)
        for word in code.range(0, chunk.columns // 2, _STEP // 2):
            if not chunk.packing.format.quantized:
                with code.when(wanted.equals(0)):
                    chunk.prefetch(_STEP // 2 * _STRIDE // LINE)
            _step(chunk.token(first) + word, weights + word * SIDE)
        for register, row in zip(_SUMS, chunk.rows, strict=True):
            code.perform("x86.tilestored64", register, sums + row, code.integer(_STRIDE))
        for token in code.range(wanted, (first + _LINES).at_most(count)):
            for row in chunk.rows:
                chunk.add(token, row, (sums + (token - first) * SIDE + row).load(LANES))


def _padded(chunk: Chunk) -> Chunk:
    """To whole steps. What lies behind a token might be NaN, so it becomes zero."""
    code, columns = chunk.count.code, chunk.columns + (_STEP - 1) & -_STEP
    for column in code.range(chunk.columns, columns, LANES):
        for token in code.range(0, chunk.count):
            (chunk.token(token) + column // 2).store(code.constant([0] * (LANES // 2), "i32"))
    return replace(chunk, columns=columns)


def _step(tokens: Pointer, weights: Pointer) -> None:
    code, stride = tokens.code, tokens.code.integer(_STRIDE)
    for half, of_tokens in enumerate(_TOKENS):
        code.perform("x86.tileloadd64", of_tokens, tokens + half * _LINES, stride)
        for at, of_sums in enumerate(_SUMS):
            of_weights, start = _WEIGHTS[at % 2], half * _LINES * SIDE + at * LANES
            code.perform("x86.tileloadd64", of_weights, weights + start, stride)
            code.perform("x86.tdpbf16ps", of_sums, of_tokens, of_weights)
