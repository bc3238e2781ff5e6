"""The router's projection, with a summation order that does not depend on the batch.

H is cut into four slices, one for each warp, which shortens the chain of dependent matrix
instructions that a single token waits for. A warp adds up its slice from left to right, and the
four sums are added in a fixed order. The product is a batched `tl.dot`, for which Triton emits
`mma.sync` at every tile size, so the tile can follow T without changing a bit.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from epmoe.kernels import ptx
from epmoe.kernels.launch import Kernel, aligned, is_compiling, row_stride

_SLICES = tl.constexpr(4)


class Tile(NamedTuple):
    tokens: int
    experts: int
    depth: int  # columns of each slice in one step
    stages: int


# Smallest first. Each fits the 99 KiB of shared memory of the smallest GPUs.
_TILES = (Tile(16, 8, 128, 5), Tile(32, 32, 64, 4), Tile(64, 64, 32, 4))
# A TF32 product rounds its sum once in a step, so these must all have one depth.
_TF32_TILES = (Tile(16, 8, 32, 8), Tile(32, 32, 32, 4))
_WAVE = 128  # programs that a large GPU runs with an SM each


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    logits_ptr: tl.tensor,
    tokens: tl.int64,
    stride: tl.int64,
    scale: tl.float32,
    E: tl.constexpr,
    H: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    ptx.follow_previous_kernel()
    SLICE: tl.constexpr = (H + 16 * _SLICES - 1) // (16 * _SLICES) * 16
    # Neighbouring programs share their tokens, so x leaves device memory once.
    ACROSS: tl.constexpr = (E + EXPERTS - 1) // EXPERTS
    token = (tl.program_id(0) // ACROSS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    expert = tl.program_id(0) % ACROSS * EXPERTS + tl.arange(0, EXPERTS)
    x_rows = x_ptr + token[None, :, None] * stride
    weight_rows = weight_ptr + expert[None, :, None].to(tl.int64) * H

    sums = tl.zeros((_SLICES, TOKENS, EXPERTS), tl.float32)
    for start in range(0, SLICE, DEPTH):
        offset = start + tl.arange(0, DEPTH)[None, None, :]
        column = tl.arange(0, _SLICES)[:, None, None] * SLICE + offset
        live = (offset < SLICE) & (column < H)
        x = tl.load(x_rows + column, mask=live & (token < tokens)[None, :, None], other=0.0)
        weight = tl.load(weight_rows + column, mask=live & (expert < E)[None, :, None], other=0.0)
        weight = tl.permute(weight, 0, 2, 1)
        if TF32:
            sums = tl.dot(ptx.widen(x), ptx.widen(weight), sums, input_precision="tf32x3")
        else:
            sums = ptx.dot(x, weight, sums)

    # The order of a `tl.sum` is the compiler's choice, and could differ between tiles.
    even, odd = tl.split(tl.reshape(tl.permute(sums, 1, 2, 0), TOKENS, EXPERTS, 2, 2))
    low, high = tl.split(even + odd)
    logits = (low + high) * scale
    if bias_ptr is not None:
        logits += ptx.widen(tl.load(bias_ptr + expert, mask=expert < E, other=0.0))[None, :]
    wanted = (token < tokens)[:, None] & (expert < E)[None, :]
    tl.store(logits_ptr + token[:, None] * E + expert[None, :], logits, mask=wanted)


@cache
def _kernel(experts: int, hidden: int, tile: Tile, tf32: bool) -> Kernel:
    return Kernel(
        _project,
        E=experts,
        H=hidden,
        TOKENS=tile.tokens,
        EXPERTS=tile.experts,
        DEPTH=tile.depth,
        TF32=tf32,
        num_warps=_SLICES.value,
        num_stages=tile.stages,
    )


def project(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """scale * x @ weight.T + bias, from x [T, H] and a contiguous weight [E, H]: float32 [T, E]."""
    tokens, (experts, hidden) = len(x), weight.shape
    x = aligned(x)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)

    def programs(tile: Tile) -> int:
        return triton.cdiv(tokens, tile.tokens) * triton.cdiv(experts, tile.experts)

    # Products of one 16-bit type are exact. Anything else takes three TF32 products.
    tf32 = x.dtype != weight.dtype or x.dtype == torch.float32
    tiles = _TF32_TILES if tf32 else _TILES
    best = next((tile for tile in tiles if programs(tile) <= _WAVE), tiles[-1])
    for tile in tiles if is_compiling() else (best,):
        _kernel(experts, hidden, tile, tf32)(
            (programs(tile),), x, weight, bias, logits, tokens, row_stride(x), scale
        )
    return logits
