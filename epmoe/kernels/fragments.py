"""Weights laid out so that threads decode them to bf16 in their own registers.

A block of 64 x 64 is stored as the 128 threads of a warpgroup hold the left operand of four
tensor-core instructions, so a thread reads 16 bytes at a time and decoding moves nothing between
threads. With

    row = 16 warp + 8 row_half + quad        column = 16 part + 8 column_half + 2 lane + element

thread (warp, quad, lane) holds the value in half `element` of the part's register
`row_half + 2 column_half`. A code's bits, moved to a bf16's sign and to the low end of its
exponent, stand for a tiny multiple of its value. One product with the scale then finishes it.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import BF16, MXFP4, MXFP8, NVFP4, Format, codec
from epmoe.kernels import ptx
from epmoe.kernels.packing import SIDE, Packing

# For each code in half a word: where its bits lie, lowest first. The first lies in place.
_CODE_BITS = {
    4: ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)),
    8: ((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)),
}
_E2M1_IN_PLACE = tl.constexpr(0x81C081C0 - 2**32)  # the value times 2^-126
_E4M3_IN_PLACE = tl.constexpr(0x87F087F0 - 2**32)  # the value times 2^-120

# An E4M3 scale is stored as bits 4 to 11 of the bf16 of scale * 2^116, whose others never vary.
_E4M3_EXPONENT = 116
_E4M3_HIGH_BITS = tl.constexpr(0x7000)
# An E8M0 scale of at most 1 is stored as the exponent of the bf16 that undoes the tiny multiple.
_E8M0_OFFSET = {4: 126, 8: 120}


@dataclass(frozen=True)
class Fragments:
    """Scales are int16 [warp, quad, blocks of a step]: a byte for each row half."""

    format: Format
    decode: Any  # words [vectors, 32, 4, 4] and scales [1, 32, 1, part], to bf16 [64, 64]
    gain: float = 1.0
    operand = BF16

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fragments":
        return self  # it is a constant, and a Triton function cannot be copied

    def pack(self, codes: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        assert scales is not None
        if self.format.scale == "e8m0":
            stored = scales + _E8M0_OFFSET[self.format.bits]
        else:  # the stored scale cannot be zero, so such a block gets zero codes instead
            codes = codes * (scales != 0).repeat_interleave(self.format.block, 1)
            values = scales.view(torch.float8_e4m3fn).float().clamp(min=codec.SMALLEST_E4M3)
            stored = ((values * 2.0**_E4M3_EXPONENT).bfloat16().view(torch.int16) >> 4).byte()
        blocks, steps = len(codes) // SIDE, codes.shape[1] // SIDE
        by_thread = stored.reshape(blocks, 4, 2, 8, steps, -1).permute(0, 4, 1, 3, 5, 2)

        split = codes.reshape(blocks, 4, 2, 8, steps, 4, 2, 4, 2)
        slots = 16 // self.format.bits  # the codes in half a word
        ordered = split.permute(0, 4, *self._order()).movedim(-1, -1 - slots // 2)
        in_a_row = codec.to_bytes(ordered.reshape(blocks, steps, -1), self.format)
        halves = _placed(self.format.bits, codes.device)[in_a_row.view(torch.int16).int()]
        words = halves.view(torch.int32)
        return words, by_thread.flatten(2).contiguous().view(torch.int16)

    def unpack(self, words: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        assert scales is not None
        blocks, steps, _ = words.shape
        if self.format.bits == 4:
            last = (words >> 10 & 0x001B001B) * 0x4108
            bits = torch.stack([words, words << 3, words << 6, last], -1).view(torch.int16)
            codes = (bits >> 6 & 7 | bits >> 12 & 8).byte()
        else:
            last = words << 4 & ~0x07000700 | words >> 4 & 0x07000700
            bits = torch.stack([words, last], -1).view(torch.int16)
            codes = (bits >> 4 & 0x7F | bits >> 8 & 0x80).byte()
        order = (0, 4, *self._order())
        sides = (blocks, 4, 2, 8, steps, 4, 2, 4, 2)
        split = codes.view([sides[axis] for axis in order]).permute(*map(order.index, range(9)))

        by_thread = scales.view(torch.uint8).view(blocks, steps, 4, 8, -1, 2)
        stored = by_thread.permute(0, 2, 5, 3, 1, 4).reshape(blocks * SIDE, -1)
        if self.format.scale == "e8m0":
            stored = stored - _E8M0_OFFSET[self.format.bits]
        else:
            biased = (stored.to(torch.int16) << 4 | _E4M3_HIGH_BITS.value).view(torch.bfloat16)
            stored = (biased * 2.0**-_E4M3_EXPONENT).to(torch.float8_e4m3fn).view(torch.uint8)
        return split.reshape(blocks * SIDE, steps * SIDE), stored

    def _order(self) -> tuple[int, ...]:
        """(warp, quad, lane, part, column_half, row_half, element); each column half of 8-bit
        codes is a vector of its own."""
        return (1, 3, 7, 5, 6, 2, 8) if self.format.bits == 4 else (6, 1, 3, 7, 5, 2, 8)


@cache
def _placed(bits: int, device: torch.device) -> Tensor:
    """For any 16 bits of codes that lie in a row, the half word that holds them."""
    index = torch.arange(2**16, device="cpu")
    places = [to for place in _CODE_BITS[bits] for to in place]
    moved = torch.stack([(index >> bit & 1) << to for bit, to in enumerate(places)])
    return moved.sum(0).to(device, torch.int16)


@triton.jit
def _block(values: tl.tensor) -> tl.tensor:
    """From the order (warp, quad, lane, part, column_half, row_half, element). It only renames."""
    values = tl.reshape(values, (4, 8, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 5, 1, 3, 4, 2, 6)), (64, 64))


@triton.jit
def _decode_e2m1(words: tl.tensor, factors: tl.tensor) -> tl.tensor:
    upper, lower = ptx.halves(factors)
    # One product makes three shifts at once; none of its terms overlap.
    last = (words >> 10 & 0x001B001B) * 0x4108
    left = tl.join(
        ptx.scale_pair(words & _E2M1_IN_PLACE, upper),
        ptx.scale_pair(words << 3 & _E2M1_IN_PLACE, lower),
    )
    right = tl.join(
        ptx.scale_pair(words << 6 & _E2M1_IN_PLACE, upper),
        ptx.scale_pair(last & _E2M1_IN_PLACE, lower),
    )
    return _block(tl.permute(tl.join(left, right), (0, 1, 2, 3, 6, 5, 4)))


@triton.jit
def _decode_nvfp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_e2m1(words, ptx.spread_bytes(scales) * 16 + _E4M3_HIGH_BITS * 0x10001)


@triton.jit
def _decode_mxfp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return _decode_e2m1(words, ptx.spread_bytes(scales) * 128)


@triton.jit
def _decode_mxfp8(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    upper, lower = ptx.halves(ptx.spread_bytes(scales) * 128)
    last = (words << 4 & (_E4M3_IN_PLACE ^ 0x07000700)) | (words >> 4 & 0x07000700)
    both = tl.join(ptx.scale_pair(words & _E4M3_IN_PLACE, upper), ptx.scale_pair(last, lower))
    return _block(tl.permute(both, (1, 2, 3, 0, 5, 4)))


@triton.jit
def for_each_part(scales: tl.tensor) -> tl.tensor:
    """A step's scales as they are stored, to those that `decode` takes."""
    if scales.numel == 256:  # each thread has its own
        return tl.permute(tl.reshape(scales, (32, 4, 2, 1)), (2, 0, 1, 3))
    else:
        if scales.numel == 64:
            scales = tl.join(scales, scales)
        return tl.reshape(scales, (1, 32, 1, 4))


DECODED: dict[Format, Packing] = {
    NVFP4: Fragments(NVFP4, _decode_nvfp4, 2.0 ** (_E4M3_EXPONENT - 126)),
    MXFP4: Fragments(MXFP4, _decode_mxfp4),
    MXFP8: Fragments(MXFP8, _decode_mxfp8),
}
