"""Where each format rounds. NVFP4: value = E2M1 code * E4M3 scale of its 16 * tensor scale."""

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGNED = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], dtype=torch.float32, device="cpu")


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
    codes = _e2m1_codes(blocks / (block_scales.float() * scale)[..., None])
    return codes.reshape(x.shape), block_scales


def _e2m1_codes(x: Tensor) -> Tensor:
    size = x.abs()
    codes = torch.zeros_like(size, dtype=torch.uint8)
    for code in range(1, 8):
        middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += size >= middle if code % 2 == 0 else size > middle
    codes[(x < 0) & (codes > 0)] += 8
    return codes


def fake_quantize(x: Tensor, scale: Tensor | float | None = None) -> Tensor:
    """The float32 values that NVFP4 keeps of [..., K]. With no scale, each row gets its own."""
    if scale is None:
        scale = scale_for(x.float().abs().amax(-1, keepdim=True))
    codes, block_scales = quantize(x, scale)
    values = _SIGNED.to(x.device)[codes.long()]
    return values * block_scales.float().repeat_interleave(16, -1) * scale


def _e4m3(x: Tensor) -> Tensor:
    return (x.clamp(-448, 448) + 0 * x).to(torch.float8_e4m3fn).float()


def _e2m1(x: Tensor) -> Tensor:
    return _SIGNED.to(x.device)[_e2m1_codes(x).long()] + 0 * x


def _amax(x: Tensor, block: int) -> Tensor:
    """For each value, the largest magnitude in its block along the last dimension."""
    parts = x.abs().split(block, -1)
    return torch.cat([part.amax(-1, keepdim=True).expand_as(part) for part in parts], -1)


def _fp8(x: Tensor, amax: Tensor, scale: Tensor | float | None = None) -> Tensor:
    if scale is None:
        scale = (amax / torch.full_like(amax, 448)).clamp(min=2.0**-110)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return _e4m3(x / scale) * scale


def _mx(x: Tensor, bits: int) -> Tensor:
    """Each 32 values share the smallest power of two under which none is clipped."""
    exponent = (_amax(x, 32).double() / (448 if bits == 8 else 6)).log2()
    scale = ((exponent - 1e-12).ceil().clamp(min=-110).exp2()).float()
    return (_e4m3 if bits == 8 else _e2m1)(x / scale) * scale


def round_rows(x: Tensor, fmt: str, scale: Tensor | float | None = None) -> Tensor:
    """The float32 values that a format keeps of activations [T, K], with a calibrated `scale`."""
    x = x.float()
    match fmt if x.numel() else "bf16":
        case "bf16":
            return x.bfloat16().float()
        case "nvfp4":
            return fake_quantize(x, scale)
        case "fp8":
            return _fp8(x, x.abs().amax(-1, keepdim=True), scale)
        case "fp8_block":
            return _fp8(x, _amax(x, 128))
        case "mxfp8" | "mxfp4":
            return _mx(x, int(fmt[-1]))
    raise ValueError(f"unknown format {fmt!r}")


def narrow_weights(codes: Tensor, block_scales: Tensor) -> Tensor:
    """Codes [..., K] times block scales [..., K/16], as `nvfp4_a8` rounds them to E4M3.

    A row is first scaled by the power of two that puts its largest block scale in (28, 56].
    """
    scales = block_scales.float().repeat_interleave(16, -1)
    largest = scales.amax(-1, keepdim=True).clamp(min=2.0**-9).double()
    power = ((56 / largest).log2() + 1e-12).floor().exp2().float()
    return _e4m3(_SIGNED.to(codes.device)[codes.long()] * scales * power) / power


def round_weights(w: Tensor, fmt: str) -> Tensor:
    """The float32 values that `Experts.from_dense` keeps of [E, N, K].

    "nvfp4_a8" stands for NVFP4 as that family multiplies it.
    """
    w = w.float()
    if fmt in ("nvfp4", "nvfp4_a8"):
        scale = scale_for(w.abs().amax((1, 2), keepdim=True))
        if fmt == "nvfp4":
            return fake_quantize(w, scale)
        return narrow_weights(*quantize(w, scale)) * scale
    return _fp8(w, _amax(_amax(w, 128).mT, 128).mT) if fmt == "fp8_block" else round_rows(w, fmt)
