"""The layout of weights in memory, and its decoding in registers.

A matrix is cut into blocks of 64 x 64, padded with zeros. A block is stored as the 128 threads
of a warpgroup hold the left operand of four tensor-core steps, so a thread reads 16 bytes at a
time and decoding moves nothing between threads. With

    row = 16 warp + 8 row_half + quad        column = 16 step + 8 column_half + 2 lane + element

thread (warp, quad, lane) holds the value in half `element` of the step's register
`row_half + 2 column_half`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import BF16, NVFP4, Weight, nvfp4
from epmoe.kernels import ptx

SIDE = 64
VECTOR_WORDS = tl.constexpr(512)  # int32 words in 16 bytes of each of 128 threads
BLOCK_SCALES = tl.constexpr(128)  # int16 words: the two scale bytes of each (warp, quad, step)


@dataclass(frozen=True)
class Packing:
    """How one weight format is stored. `pack` and `unpack` work on one padded matrix."""

    vectors: int  # 16-byte vectors that a thread holds of a block
    pack: Callable[[Weight], tuple[Tensor, Tensor | None]]  # words and scales, block by block
    unpack: Callable[[Tensor, Any], Tensor]  # float32, equal to what `decode` gives
    decode: Any  # words [vectors, 32, 4, 4] and scales [1, 32, 1, 4], to bf16 [64, 64]
    gain: float = 1.0  # decoded values are this many times the stored ones


def _fragments(matrix: Tensor) -> Tensor:
    """[N, K] to [N/64, K/64, warp, quad, lane, step, column_half, row_half, element]."""
    rows, columns = matrix.shape
    split = matrix.reshape(rows // SIDE, 4, 2, 8, columns // SIDE, 4, 2, 4, 2)
    return split.permute(0, 4, 1, 3, 7, 5, 6, 2, 8)


def _matrix(fragments: Tensor) -> Tensor:
    rows, columns = fragments.shape[:2]
    return fragments.permute(0, 2, 7, 3, 1, 5, 6, 4, 8).reshape(rows * SIDE, columns * SIDE)


@triton.jit
def _block(values: tl.tensor) -> tl.tensor:
    """The device's `_matrix` for one block. It only renames registers."""
    values = tl.reshape(values, (4, 8, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 5, 1, 3, 4, 2, 6)), (64, 64))


# bf16: vector `step` of a thread is that step's four registers.


def _pack_bf16(weight: Weight) -> tuple[Tensor, None]:
    by_step = _fragments(weight.data.bfloat16()).movedim(5, 2)
    return by_step.flatten(2).view(torch.int32), None


def _unpack_bf16(words: Tensor, scales: None) -> Tensor:
    by_step = words.view(torch.bfloat16).unflatten(2, (4, 4, 8, 4, 2, 2, 2))
    return _matrix(by_step.movedim(2, 5)).float()


@triton.jit
def _decode_bf16(words: tl.tensor, scales: None = None) -> tl.tensor:
    low, high = ptx.halves(words)
    return _block(tl.permute(tl.join(low, high), (1, 2, 0, 3, 4)))


# NVFP4: a word holds the eight codes of a step. A code's bits, moved to a bf16's sign and to bits
# 6 to 8, stand for its value times 2^-126. Three of the four registers get there by one shift.
# A scale is stored as bits 4 to 11 of the bf16 of scale * 2^116, whose other bits never vary.
_CODE_BITS = (  # for each register: where its code's bits 0 to 3 lie in each half of the word
    (6, 7, 8, 15),
    (3, 4, 5, 12),
    (0, 1, 2, 9),
    (13, 14, 10, 11),
)
_SCALE_EXPONENT = 116
_SCALE_HIGH_BITS = tl.constexpr(0x7000)
_IN_PLACE = tl.constexpr(0x81C081C0 - 2**32)


def _pack_nvfp4(weight: Weight) -> tuple[Tensor, Tensor]:
    assert weight.scale is not None
    scales = weight.scale.view(torch.float8_e4m3fn).float()
    # The stored scale cannot be zero, so such a block gets zero codes instead.
    data = weight.data * (scales != 0).repeat_interleave(nvfp4.BLOCK // 2, 1)
    codes = _fragments(nvfp4.split_codes(data)).flatten(6, 7).int()
    spread = torch.tensor(
        [[sum((c >> i & 1) << at for i, at in enumerate(bits)) for c in range(16)]
         for bits in _CODE_BITS],
        dtype=torch.int32,
        device=data.device,
    )  # fmt: skip
    halves = sum(spread[register][codes[..., register, :]] for register in range(4))
    assert isinstance(halves, Tensor)
    biased = scales.clamp(min=nvfp4.SMALLEST_SCALE) * 2.0**_SCALE_EXPONENT
    scale_bytes = (biased.bfloat16().view(torch.int16) >> 4).to(torch.uint8)
    by_thread = scale_bytes.view(len(data) // SIDE, 4, 2, 8, -1, 4).permute(0, 4, 1, 3, 5, 2)
    words = halves.to(torch.int16).flatten(2).contiguous().view(torch.int32)
    return words, by_thread.flatten(2).view(torch.int16)


def _unpack_nvfp4(words: Tensor, scales: Tensor) -> Tensor:
    last = (words >> 10 & 0x001B001B) * 0x4108
    registers = torch.stack([words, words << 3, words << 6, last], -1) & _IN_PLACE.value
    # Through fp16, where the codes are not subnormal in float32: CPUs multiply those slowly.
    bits = registers.view(torch.int16)
    values = (bits & -0x8000 | bits << 3 & 0x0E00).view(torch.float16)
    factors = scales.view(torch.uint8).to(torch.int16) << 4 | _SCALE_HIGH_BITS.value
    factors = factors.view(torch.bfloat16).float() * 2.0 ** (14 - 126)
    shape = words.shape[:2]
    return _matrix(
        values.view(*shape, 4, 8, 4, 4, 2, 2, 2) * factors.view(*shape, 4, 8, 1, 4, 1, 2, 1)
    )


@triton.jit
def _decode_nvfp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    upper, lower = ptx.halves(ptx.spread_bytes(scales) * 16 + _SCALE_HIGH_BITS * 0x10001)
    # One product makes three shifts at once; none of its terms overlap.
    last = (words >> 10 & 0x001B001B) * 0x4108
    left = tl.join(
        ptx.scale_pair(words & _IN_PLACE, upper), ptx.scale_pair(words << 3 & _IN_PLACE, lower)
    )
    right = tl.join(
        ptx.scale_pair(words << 6 & _IN_PLACE, upper), ptx.scale_pair(last & _IN_PLACE, lower)
    )
    return _block(tl.permute(tl.join(left, right), (0, 1, 2, 3, 6, 5, 4)))


PACKINGS = {
    BF16: Packing(4, _pack_bf16, _unpack_bf16, _decode_bf16),
    NVFP4: Packing(1, _pack_nvfp4, _unpack_nvfp4, _decode_nvfp4, 2.0 ** (_SCALE_EXPONENT - 126)),
}
