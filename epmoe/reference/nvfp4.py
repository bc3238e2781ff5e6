"""NVFP4: value = E2M1 code * E4M3 scale of its 16 * tensor scale."""

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def scale_for(amax: Tensor) -> Tensor:
    return (amax / torch.full_like(amax, 6 * 448)).clamp(min=2.0**-110)


def quantize(x: Tensor, scale: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """[..., K] to codes from 0 to 15, [..., K], and E4M3 block scales [..., K/16].

    `scale` is the tensor scale, a number or [..., 1]. Rounding is to nearest, ties to even.
    """
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    blocks = x.float().reshape(*x.shape[:-1], x.shape[-1] // 16, 16)
    amax = blocks.abs().amax(-1)
    wanted = (amax * (1 / (6 * scale))).clamp(2.0**-9, 448)
    block_scales = torch.where(amax.isfinite(), wanted, torch.nan).to(torch.float8_e4m3fn)
    size = (blocks / (block_scales.float() * scale)[..., None]).abs()
    codes = torch.zeros_like(size, dtype=torch.uint8)
    for code in range(1, 8):
        middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += size >= middle if code % 2 == 0 else size > middle
    codes[(blocks < 0) & (codes > 0)] += 8
    return codes.reshape(x.shape), block_scales


def fake_quantize(x: Tensor, scale: Tensor | float | None = None) -> Tensor:
    """The float32 values that NVFP4 keeps of [..., K]. With no scale, each row gets its own."""
    if scale is None:
        scale = scale_for(x.float().abs().amax(-1, keepdim=True))
    codes, block_scales = quantize(x, scale)
    table = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], device=x.device)
    return table[codes.long()] * block_scales.float().repeat_interleave(16, -1) * scale
