"""A chunk's products in vector registers. A sum takes its columns in order, whatever the tile.

A few tokens are multiplied as the weights are decoded. For more, the chunk is decoded once, into
the first-level cache.
"""

import torch

from epmoe.kernels.cpu.native.chunk import CHUNK, LINE, Chunk, Weights, columns_of_word
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.packing import SIDE

_TOKENS = 6  # whose sums are in registers together
_FEW = 3  # tokens that leave enough registers for decoding


def multiply(chunk: Chunk) -> None:
    code, fmt = chunk.count.code, chunk.packing.format
    if code.machine.pairs and not fmt.quantized:
        return _all_tokens(chunk, chunk.words)
    for count in range(1, _FEW + 1):
        with code.when(chunk.count.equals(count)):
            for part in chunk.parts(size := _rows(code, count, fmt.bits)):
                weights = part.prefetching(part.stored(), LINE * size // SIDE)
                _some_tokens(part, weights, code.integer(0), count)
    with code.when(chunk.count > _FEW):
        for part in chunk.parts(size := _rows(code, _TOKENS, fmt.bits)):
            buffer = code.array(CHUNK // columns_of_word(code) * size, torch.int32)
            part.fill(buffer, part.stored())
            _all_tokens(part, buffer)


def _rows(code: Code, tokens: int, bits: int) -> int:
    """Those whose sums are in registers together.

    In AVX2 one token would wait for its only vector of sums. With wider weights, it waits for
    memory or decoding anyway.
    """
    if code.machine.wide:
        return SIDE
    return 2 * LANES if (tokens, bits) == (1, 4) else LANES


def _all_tokens(chunk: Chunk, buffer: Pointer) -> None:
    code, rest = buffer.code, chunk.count % _TOKENS
    # The next chunk is fetched evenly over all passes, so that memory and arithmetic overlap.
    passes = (chunk.count + (_TOKENS - 1)) // _TOKENS * (SIDE // chunk.rows.stop)
    pace = (passes + (LINE - 1)) // passes

    def one_pass(first: Value, count: int) -> None:
        _some_tokens(chunk, chunk.prefetching(chunk.buffered(buffer), pace), first, count)

    for first in code.range(0, chunk.count - rest, _TOKENS):
        one_pass(first, _TOKENS)
    for count in range(1, _TOKENS):
        with code.when(rest.equals(count)):
            one_pass(chunk.count - rest, count)


def _some_tokens(chunk: Chunk, weights: Weights, first: Value, count: int) -> None:
    zero, tokens = first.code.real(0, LANES), [chunk.token(first + at) for at in range(count)]
    sums = [{row: Variable(zero) for row in chunk.rows} for _ in tokens]
    for word, vectors in weights:
        for token, own in zip(tokens, sums, strict=True):
            repeated = (token + word).load().spread()
            for row, vector in vectors.items():
                own[row].set(_multiply_add(own[row].get(), vector, repeated))
    for at, own in enumerate(sums):
        for row, each in own.items():
            chunk.add(first + at, row, each.get())


def _multiply_add(sums: Value, weights: Value, token: Value) -> Value:
    code = sums.code
    if not code.machine.pairs:
        return weights.view("float").fma(token.view("float"), sums)
    return code.intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, weights, token)
