"""NVFP4 in torch: a value is an E2M1 code, times an E4M3 scale per 16, times a tensor scale."""

import torch
from torch import Tensor

BLOCK = 16
LARGEST_CODE = 6.0
LARGEST_SCALE = 448.0
SMALLEST_SCALE = 2.0**-9
LARGEST = LARGEST_CODE * LARGEST_SCALE
SMALLEST_TENSOR_SCALE = 2.0**-110  # keeps the reciprocal of every divisor finite
NAN_SCALE = 0x7F


def tensor_scale(amax: Tensor) -> Tensor:
    """The scale that maps `amax` to the largest NVFP4 value."""
    # On a GPU, torch multiplies by the reciprocal of a divisor that is a Python number.
    return (amax / torch.full_like(amax, LARGEST)).clamp(min=SMALLEST_TENSOR_SCALE)


def encode(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 [..., K] and a tensor scale that broadcasts to [..., 1], to codes and scale bytes."""
    blocks = values.unflatten(-1, (values.shape[-1] // BLOCK, BLOCK))
    amax = blocks.abs().amax(-1)
    wanted = amax * (LARGEST_CODE * scale).reciprocal()
    block_scales = wanted.clamp(SMALLEST_SCALE, LARGEST_SCALE).to(torch.float8_e4m3fn)
    scaled = (blocks / (block_scales.float() * scale)[..., None]).flatten(-2)
    # The codes count in steps of 1/2 up to 2, of 1 up to 4, then of 2; round() ties to even.
    size = scaled.abs().nan_to_num(0).clamp(max=LARGEST_CODE)
    low, middle, high = (2 * size).round(), size.round() + 2, (size / 2).round() + 4
    codes = torch.where(size < 2, low, torch.where(size < 4, middle, high)).to(torch.uint8)
    codes |= ((scaled < 0) & (codes > 0)).to(torch.uint8) << 3
    scale_bytes = block_scales.view(torch.uint8).masked_fill(~amax.isfinite(), NAN_SCALE)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale_bytes


def split_codes(data: Tensor) -> Tensor:
    """uint8 [..., K/2] to one code a byte, [..., K]."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def decode(data: Tensor, scale_bytes: Tensor) -> Tensor:
    """Codes times block scales, as float32. Every such product is exact in bf16."""
    codes = split_codes(data).to(torch.int16)
    # E2M1's bits, in the low end of fp16's exponent, stand for the value times 2^-14.
    values = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float()
    scales = scale_bytes.view(torch.float8_e4m3fn).float() * 2.0**14
    return (values.unflatten(-1, (scales.shape[-1], BLOCK)) * scales[..., None]).flatten(-2)
