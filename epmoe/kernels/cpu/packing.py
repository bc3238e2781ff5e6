"""Weights laid out for a CPU's vectors: each of a block's 64 rows has a lane of 32 bits.

A block is a sequence of 64 words, one for each row, which hold that row's next 2, 4 or 8 columns:
the even ones in the word's low half and the odd ones in its high half, the first lowest. So a
kernel reads a block from start to end, and never sums across lanes. Scales lie in the same way,
64 for each block of columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.formats import BF16, Format, codec
from epmoe.kernels.packing import SIDE, step_columns

# An E4M3 scale is stored as the bits of its bf16, less these and over 16, so none is subnormal.
SMALLEST_SCALE_BITS = 0x3B00


@dataclass(frozen=True)
class Lanes:
    format: Format
    narrows: bool = False  # as `Family.narrows`
    decode = None
    gain = 1.0

    @property
    def operand(self) -> Format:
        """Codes times float32 scales do not fit bf16, so those scales are applied to sums."""
        return self.format if self.format.scale == "float32" else BF16

    def pack(self, codes: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        steps = codes.shape[1] // step_columns(self)

        def cut(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, SIDE)).mT.reshape(len(rows) // SIDE, steps, -1)

        if scales is not None and self.format.scale == "e4m3":  # zero is stored as zero codes
            codes = codes * (scales != 0).repeat_interleave(self.format.block, 1)
            bits = scales.clamp(min=1).view(torch.float8_e4m3fn).bfloat16().view(torch.int16)
            scales = (bits - SMALLEST_SCALE_BITS >> 4).byte()
        halves = codes.unflatten(1, (-1, 16 // self.format.bits, 2)).mT.flatten(1).contiguous()
        words = codec.to_bytes(halves, self.format).view(torch.int32)
        return cut(words), None if scales is None else cut(scales)

    def unpack(self, words: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        def joined(blocks: Tensor) -> Tensor:
            return blocks.reshape(len(blocks), -1, SIDE).mT.contiguous().flatten(0, 1)

        if scales is not None and self.format.scale == "e4m3":
            bits = (scales.short() << 4) + SMALLEST_SCALE_BITS
            scales = bits.view(torch.bfloat16).to(torch.float8_e4m3fn).view(torch.uint8)
        halves = codec.from_bytes(joined(words).view(torch.uint8), self.format)
        codes = halves.unflatten(1, (-1, 2, 16 // self.format.bits)).mT.flatten(1)
        return codes, None if scales is None else joined(scales)
