"""Quantized formats on the device, bit for bit as `epmoe.formats.codec`. Blocks are the last axis.

It needs no FP4 or FP8 type, so it runs on every GPU and in the interpreter.
"""

import triton
import triton.language as tl

from epmoe.formats import Format, codec
from epmoe.kernels import ptx

_LARGEST_E4M3 = tl.constexpr(codec.LARGEST_E4M3)
_SMALLEST_E4M3 = tl.constexpr(codec.SMALLEST_E4M3)
_NAN_E4M3 = tl.constexpr(codec.NAN_E4M3)
_NAN_E8M0 = tl.constexpr(codec.NAN_E8M0)
_SMALLEST_SCALE = tl.constexpr(codec.SMALLEST_SCALE)
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.uint32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def tensor_scale(amax: tl.tensor, F: Format) -> tl.tensor:
    scale = tl.div_rn(amax, F.largest * (_LARGEST_E4M3 if F.scale == "e4m3" else 1.0))
    return tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


@triton.jit
def _round(value: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """To E2M1's or E4M3's grid, ties to even: add a number whose last bit is worth one step.

    A result of zero is always +0.
    """
    power = tl.maximum(_float(_bits(value) & _EXPONENT), 1.0 if BITS == 4 else 2.0**-6)
    LIFT: tl.constexpr = 1.5 * 2.0 ** (22 if BITS == 4 else 20)
    return tl.fma(power, -LIFT, tl.fma(power, LIFT, value))


@triton.jit
def _block_scales(amax: tl.tensor, scale: tl.tensor, F: Format) -> tl.tensor:
    if F.scale == "float32":
        scales = tensor_scale(amax, F)
    elif F.scale == "e4m3":
        wanted = amax * tl.div_rn(1.0, scale * F.largest)
        scales = _round(tl.minimum(tl.maximum(wanted, _SMALLEST_E4M3), _LARGEST_E4M3), 8)
    else:  # 448 is 1.75 * 2^8, and a larger mantissa than that carries into the exponent
        tl.static_assert(F.largest == _LARGEST_E4M3)
        power = _float((_bits(amax) + 0x1FFFFF & _EXPONENT) - (8 << 23))
        scales = tl.where(amax == 0, 1.0, tl.maximum(power, _SMALLEST_SCALE))
    return tl.fma(amax, 0.0, scales)


@triton.jit
def quantize(
    blocks: tl.tensor, amax: tl.tensor, scale: tl.tensor, F: Format
) -> tuple[tl.tensor, tl.tensor]:
    """Codes that are yet to be rounded, and block scales, both as float32.

    What is not finite makes its block's scale NaN, or its own code where there are no blocks.
    """
    if F.block:
        scales = _block_scales(amax, scale, F)
    else:
        scales = tl.where(amax == amax, 1.0, 1.0)
    divisor = tl.expand_dims(scales * scale, -1)
    clamped = ptx.clamp(blocks, divisor * F.largest) if F.tensor_scaled else blocks
    if not F.block:
        clamped = tl.fma(blocks, 0.0, clamped)
    return ptx.divide(clamped, divisor), scales


@triton.jit
def products(codes: tl.tensor, scales: tl.tensor, F: Format) -> tl.tensor:
    """What `quantize` gives, to the float32 values that it stands for."""
    return _round(codes, F.bits) * tl.expand_dims(scales, -1)


@triton.jit
def _e4m3_magnitude(value: tl.tensor) -> tl.tensor:
    """The low seven bits of a value that lies on the grid and is not negative."""
    return tl.minimum(_bits(value * 2.0**-120) >> 20, _NAN_E4M3)


@triton.jit
def e4m3_bits(value: tl.tensor) -> tl.tensor:
    """Float32 that is not negative, rounded to E4M3 without the type, as uint32."""
    return _e4m3_magnitude(_round(value, 8))


@triton.jit
def to_bytes(codes: tl.tensor, scales: tl.tensor, F: Format) -> tuple[tl.tensor, tl.tensor]:
    """What `quantize` gives, as it is stored."""
    if F.bits == 4:
        pairs = tl.reshape(_round(codes, 4), codes.shape[:-1] + [F.block // 2, 2])
        data = ptx.e2m1_pair(*tl.split(pairs))
    elif ptx.has_e4m3():
        data = ptx.e4m3_bytes(codes)
    else:
        data = (e4m3_bits(tl.abs(codes)) | _bits(codes) >> 24 & 0x80).to(tl.uint8)
    if F.scale == "e4m3":
        scales = _e4m3_magnitude(scales).to(tl.uint8)
    elif F.scale == "e8m0":
        scales = (_bits(scales) >> 23).to(tl.uint8)
    return data, scales


@triton.jit
def from_bytes(data: tl.tensor, scales: tl.tensor, F: Format) -> tl.tensor:
    """What `to_bytes` gives, to the float32 values that it stands for."""
    if F.bits == 4:
        wide = data.to(tl.uint32)
        nibbles = tl.reshape(tl.join(wide, wide >> 4), data.shape[:-1] + [F.block])
        values = _float((nibbles & 7) << 22 | (nibbles & 8) << 28) * 2.0**126
    else:
        values = ptx.from_e4m3(data).to(tl.float32)
    if F.scale == "e4m3":
        scales = ptx.from_e4m3(scales).to(tl.float32)
    elif F.scale == "e8m0":  # byte 0 is the one subnormal
        power = _float(tl.maximum(scales.to(tl.uint32) << 23, 1 << 22))
        scales = tl.where(scales == _NAN_E8M0, float("nan"), power)
    if F.block:
        values *= tl.expand_dims(scales, -1)
    return values
