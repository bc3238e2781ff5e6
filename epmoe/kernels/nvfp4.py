"""NVFP4 on the device, bit for bit as `epmoe.formats.nvfp4`. Blocks are the last axis.

It needs no FP4 or FP8 type, so it runs on every GPU and in the interpreter.
"""

import triton
import triton.language as tl

from epmoe.formats import nvfp4
from epmoe.kernels import ptx

_LARGEST = tl.constexpr(nvfp4.LARGEST)
_LARGEST_CODE = tl.constexpr(nvfp4.LARGEST_CODE)
_LARGEST_SCALE = tl.constexpr(nvfp4.LARGEST_SCALE)
_SMALLEST_SCALE = tl.constexpr(nvfp4.SMALLEST_SCALE)
_SMALLEST_TENSOR_SCALE = tl.constexpr(nvfp4.SMALLEST_TENSOR_SCALE)
_NAN_SCALE = tl.constexpr(nvfp4.NAN_SCALE)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.uint32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def tensor_scale(largest: tl.tensor) -> tl.tensor:
    scale = tl.div_rn(largest, _LARGEST)
    return tl.where(scale < _SMALLEST_TENSOR_SCALE, _SMALLEST_TENSOR_SCALE, scale)


@triton.jit
def _round(
    value: tl.tensor, MANTISSA_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr
) -> tl.tensor:
    """To a narrow float's grid, ties to even: add a number whose last bit is worth one step.

    A result of zero is always +0.
    """
    power = tl.maximum(_float(_bits(value) & 0x7F800000), SMALLEST_NORMAL)
    LIFT: tl.constexpr = 1.5 * 2.0 ** (23 - MANTISSA_BITS)
    return tl.fma(power, -LIFT, tl.fma(power, LIFT, value))


@triton.jit
def quantize(
    blocks: tl.tensor, largest: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """E2M1 values and E4M3 block scales, both as float32. A non-finite block's scale is NaN."""
    wanted = largest * tl.div_rn(1.0, _LARGEST_CODE * scale)
    clamped = tl.minimum(tl.maximum(wanted, _SMALLEST_SCALE), _LARGEST_SCALE)
    block_scales = tl.fma(largest, 0.0, _round(clamped, 3, 2.0**-6))
    divisor = tl.expand_dims(block_scales * scale, -1)
    scaled = ptx.divide(ptx.clamp(blocks, _LARGEST_CODE * divisor), divisor)
    return _round(scaled, 1, 1.0), block_scales


@triton.jit
def round_trip(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Float32 [rows, n], quantized, as the bf16 products of codes and block scales."""
    blocks = tl.reshape(values, (values.shape[0], values.shape[1] // 16, 16))
    codes, block_scales = quantize(blocks, ptx.amax(blocks), scale)
    return ptx.narrow(tl.reshape(codes * block_scales[:, :, None], values.shape), tl.bfloat16)


@triton.jit
def to_bytes(codes: tl.tensor, block_scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What `quantize` gives for [blocks, 16], to uint8 [blocks, 8] and [blocks]."""
    even, odd = tl.split(tl.reshape(codes, (codes.shape[0], 8, 2)))
    scale_bytes = tl.minimum(_bits(block_scales * 2.0**-120) >> 20, _NAN_SCALE)
    return ptx.e2m1_pair(even, odd), scale_bytes.to(tl.uint8)


@triton.jit
def from_bytes(data: tl.tensor, scale_bytes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `to_bytes`."""
    wide, scales = data.to(tl.uint32), scale_bytes.to(tl.uint32)
    nibbles = tl.reshape(tl.join(wide, wide >> 4), (data.shape[0], 16))
    codes = _float((nibbles & 7) << 22 | (nibbles & 8) << 28) * 2.0**126
    block_scales = _float((scales & 0x7F) << 20 | (scales & 0x80) << 24) * 2.0**120
    return codes, tl.where((scales & 0x7F) == _NAN_SCALE, float("nan"), block_scales)
