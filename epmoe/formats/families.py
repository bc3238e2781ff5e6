"""A family says where a layer rounds: its weights, the tokens it sends, and FC1's output."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

_SCALE_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "float32": torch.float32,
}


class Format(NamedTuple):
    """A value is its code, times its block's scale, times a tensor scale. Kernels get this too."""

    name: str
    bits: int  # of a code: bf16, E4M3 or E2M1
    largest: float = 0.0  # code
    block: int = 0  # values along a row that share a scale; a row's last block may be shorter
    scale: str = ""  # the type of that scale
    tensor_scaled: bool = False  # by a float32 for a row or for a matrix
    block_rows: int = 1  # rows of a weight that share their block scales
    # Rows are padded to a multiple of 64 codes, and each 64, as 4 x 4 runs of four, are
    # transposed. Only scratch memory holds such rows.
    woven: bool = False

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    @property
    def code_dtype(self) -> torch.dtype:
        """Of a quantized format's bytes."""
        return torch.float8_e4m3fn if self.bits == 8 else torch.float4_e2m1fn_x2

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES[self.scale]

    @property
    def scale_storage(self) -> torch.dtype:
        """Scales of one byte are held as their bytes."""
        return torch.float32 if self.scale == "float32" else torch.uint8

    def row_bytes(self, width: int) -> int:
        return width * self.bits // 8

    def row_blocks(self, width: int) -> int:
        return -(-width // self.block)


BF16 = Format("bf16", 16)
NVFP4 = Format("nvfp4", 4, 6.0, 16, "e4m3", tensor_scaled=True)
MXFP4 = Format("mxfp4", 4, 6.0, 32, "e8m0")
FP8 = Format("fp8", 8, 448.0, tensor_scaled=True)
FP8_BLOCK = Format("fp8_block", 8, 448.0, 128, "float32", block_rows=128)
MXFP8 = Format("mxfp8", 8, 448.0, 32, "e8m0")
FORMATS = {fmt.name: fmt for fmt in (BF16, NVFP4, MXFP4, FP8, FP8_BLOCK, MXFP8)}


@dataclass(frozen=True)
class Family:
    name: str
    weights: Format
    tokens: Format
    intermediate: Format
    # Whether calibrated activation scales are used, given any. Otherwise each row has its own.
    calibrated: bool = False

    @property
    def narrows(self) -> bool:
        """Whether weights are rounded once more as they are multiplied: see `Matrix.narrowed`."""
        return self.weights == NVFP4 and self.tokens == FP8

    def takes_scales_of(self, weight_format: str) -> bool:
        """Input scales that come with weights were calibrated for tokens of the weights' format."""
        return self.calibrated and self.tokens.name == weight_format

    def rounds_twice(self, calibrated: bool) -> bool:
        """Whether FC1's output passes through bf16, as its scale needs more than a tile of it."""
        fmt = self.intermediate
        return fmt.block > 32 or (fmt.tensor_scaled and not calibrated)


FAMILIES = {
    family.name: family
    for family in (
        Family("nvfp4", NVFP4, NVFP4, NVFP4, calibrated=True),
        Family("nvfp4_bf16tok", NVFP4, NVFP4, NVFP4),
        Family("nvfp4_a16", NVFP4, BF16, BF16),
        Family("nvfp4_a8", NVFP4, FP8, FP8),
        Family("bf16", BF16, BF16, BF16),
        Family("fp8", FP8, FP8, FP8, calibrated=True),
        Family("fp8_block", FP8_BLOCK, FP8_BLOCK, FP8_BLOCK),
        Family("mxfp8", MXFP8, MXFP8, MXFP8),
        Family("mxfp4", MXFP4, BF16, BF16),
    )
}
