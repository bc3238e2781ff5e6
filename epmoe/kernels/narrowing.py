"""NVFP4 weights laid out so that threads round them to E4M3 in their own registers.

A thread makes a table of the eight magnitudes that a block's codes stand for, and looks up four
codes at a time. That pays only if it holds whole blocks, while a tensor-core instruction gives it
four neighbours out of every sixteen. So the tokens are woven to match: see `Format.woven`. With

    row = 16 warp + 8 row_half + quad        column = 64 vector + 16 lane + 4 part + element

word `part` of thread (warp, quad, lane) has the magnitude in nibble `4 row_half + element`, and
the sign in that of `2 element + row_half`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import FP8, NVFP4, codec
from epmoe.kernels import codec as device_codec
from epmoe.kernels import ptx
from epmoe.kernels.packing import SIDE

_GAIN = tl.constexpr(codec.NARROWING_GAIN)
_SIGNS = tl.constexpr(0x80808080 - 2**32)

# From (block, warp, row_half, quad, step, vector, lane), to the threads' order.
_SCALE_ORDER = (0, 4, 1, 3, 6, 5, 2)
_CODE_ORDER = (0, 4, 5, 1, 3, 6, 7, 2, 8)  # here (part, element) follow


@triton.jit
def _four_bytes(scale: tl.tensor, MAGNITUDES: tl.constexpr) -> tl.tensor:
    word = tl.zeros(scale.shape, tl.uint32)
    for i in tl.static_range(4):
        word |= device_codec.e4m3_bits(scale.to(tl.float32) * (_GAIN * MAGNITUDES[i])) << 8 * i
    return word.to(tl.int32)


@triton.jit
def _tables(scales: tl.tensor) -> tl.tuple:
    """For each row half, E4M3(magnitude * scale * gain) of codes 0 to 3, and of 4 to 7."""
    tables: tl.tuple = ()
    for half in tl.static_range(2):
        if ptx.has_e4m3():
            tl.static_assert(_GAIN == 0.125)
            tables += (ptx.e2m1_table(ptx.from_e4m3_pair(scales)[half]),)
        else:
            scale = ptx.from_e4m3((scales >> 8 * half).to(tl.uint8))
            tables += ((_four_bytes(scale, (0, 0.5, 1, 1.5)), _four_bytes(scale, (2, 3, 4, 6))),)
    return tables


@triton.jit
def _decode(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """words [2, 32, 4, 4] and scales [2, 32, 4, 1], to woven rows as int32 [64, 32]."""
    upper, lower = _tables(scales)
    magnitudes = words & 0x77777777
    both = tl.join(
        ptx.pick_bytes(*upper, magnitudes) | words << 4 & _SIGNS,
        ptx.pick_bytes(*lower, magnitudes >> 16) | words & _SIGNS,
    )
    return tl.reshape(
        tl.permute(tl.reshape(both, (2, 4, 8, 4, 4, 2)), (1, 5, 2, 0, 4, 3)), (64, 32)
    )


def _restored(by_thread: Tensor, sides: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    split = by_thread.reshape([sides[axis] for axis in order])
    return split.permute(*map(order.index, range(len(order)))).reshape(sides[0] * SIDE, -1)


@dataclass(frozen=True)
class Narrowed:
    """Scales are int16 [warp, quad, lane, vector]: an E4M3 byte for each row half."""

    format = NVFP4
    operand = FP8._replace(woven=True)
    gain = codec.NARROWING_GAIN

    @property
    def decode(self) -> Any:
        return _decode

    def pack(self, codes: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        assert scales is not None
        sides = (len(codes) // SIDE, 4, 2, 8, -1, 2, 4)
        by_word = codes.reshape(*sides, 4, 4).permute(_CODE_ORDER)
        nibbles = (by_word & 7).flatten(-2) | (by_word & 8).mT.flatten(-2)
        words = codec.to_bytes(nibbles.flatten(2), NVFP4).view(torch.int32)
        return words, scales.reshape(sides).permute(_SCALE_ORDER).flatten(2).view(torch.int16)

    def unpack(self, words: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        assert scales is not None
        sides = (len(words), 4, 2, 8, words.shape[1], 2, 4)
        nibbles = codec.from_bytes(words.view(torch.uint8), NVFP4)
        by_word = (nibbles & 7).view(-1, 2, 4) | (nibbles & 8).view(-1, 4, 2).mT
        codes = _restored(by_word, (*sides, 4, 4), _CODE_ORDER)
        return codes, _restored(scales.view(torch.uint8), sides, _SCALE_ORDER)
