"""Every quantized format in torch. Codes are a byte each here, and scales as they are stored."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from epmoe.formats.families import Format

LARGEST_E4M3 = 448.0
SMALLEST_E4M3 = 2.0**-9
NAN_E4M3 = 0x7F
NAN_E8M0 = 0xFF
SMALLEST_SCALE = 2.0**-110  # keeps the reciprocal of every divisor finite
NARROWING_GAIN = 0.125  # brings 6 times any E4M3 scale within E4M3's range
# Values that are converted at once, with about 30 bytes of temporaries each. On a CPU, larger
# temporaries than these would fragment the heap; on a GPU, smaller ones would wait for launches.
PIECE = {"cpu": 2**21, "cuda": 2**23}


def pieces(shape: Sequence[int], device: torch.device) -> list[slice]:
    """Runs of rows, of about `PIECE` values, that cut through no tile of any format."""
    size = PIECE.get(device.type, PIECE["cuda"])
    step = max(1, size // max(1, math.prod(shape[1:])) // 128) * 128
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def tensor_scale(amax: Tensor, fmt: Format) -> Tensor:
    """The float32 scale that maps `amax` to the largest value that it multiplies."""
    largest = fmt.largest * (LARGEST_E4M3 if fmt.scale == "e4m3" else 1)
    # On a GPU, torch multiplies by the reciprocal of a divisor that is a Python number.
    return (amax / torch.full_like(amax, largest)).clamp(min=SMALLEST_SCALE)


def block_amax(values: Tensor, fmt: Format) -> Tensor:
    blocks = fmt.row_blocks(values.shape[-1])
    sizes = values.abs()
    if missing := blocks * fmt.block - values.shape[-1]:
        sizes = pad(sizes, (0, missing))
    return sizes.unflatten(-1, (blocks, fmt.block)).amax(-1)


def tile_amax(values: Tensor, fmt: Format) -> Tensor:
    """The same for a matrix whose blocks are square."""
    return block_amax(block_amax(values, fmt).T, fmt).T


def block_scales(amax: Tensor, fmt: Format, scale: Tensor) -> Tensor:
    """For blocks with these maxima, under the tensor scale `scale`. NaN unless they are finite."""
    if fmt.scale == "float32":
        return tensor_scale(amax, fmt) + 0 * amax
    if fmt.scale == "e4m3":
        wanted = (amax * (fmt.largest * scale).reciprocal()).clamp(SMALLEST_E4M3, LARGEST_E4M3)
        return wanted.to(torch.float8_e4m3fn).view(torch.uint8).where(amax < math.inf, NAN_E4M3)
    # The smallest power of two under which nothing is clipped.
    (mantissa, exponent), (top, shift) = amax.frexp(), math.frexp(fmt.largest)
    exponent = (exponent - shift + (mantissa > top)).clamp(min=int(math.log2(SMALLEST_SCALE)))
    stored = (exponent * (amax > 0) + 127).to(torch.uint8)
    return stored.where(amax < math.inf, NAN_E8M0)


def encode(
    values: Tensor, fmt: Format, scale: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Float32 [..., K] and a tensor scale that broadcasts to [..., 1], to codes and block scales.

    The blocks get scales of their own, unless these are given.
    """
    if fmt.block:
        scales = block_scales(block_amax(values, fmt), fmt, scale) if scales is None else scales
        scale = _spread(scales, fmt, values.shape[-1]) * scale
    scaled = (values / scale).clamp(-fmt.largest, fmt.largest)
    if fmt.bits == 8:
        return (scaled + 0 * values).to(torch.float8_e4m3fn).view(torch.uint8), scales
    # The codes count in steps of 1/2 up to 2, of 1 up to 4, then of 2; round() ties to even.
    # Of these three counts, the least is the one that applies.
    size = scaled.abs().nan_to_num_(0)
    count = (2 * size).round_().clamp_(max=size.round().add_(2))
    codes = count.clamp_(max=size.mul_(0.5).round_().add_(4)).to(torch.uint8)
    return codes.add_(scaled < -0.25, alpha=8), scales  # what rounds to zero has no sign


def decode(codes: Tensor, scales: Tensor | None, fmt: Format) -> Tensor:
    """Codes times block scales, as float32. With scales of one byte, that is exact in bf16."""
    if fmt.bits == 4:
        # E2M1's bits, in the low end of fp16's exponent, stand for the value times 2^-14.
        wide = codes.to(torch.int16)
        values = (((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16) * 2.0**14).float()
    else:
        values = (codes.view(torch.float8_e4m3fn) if fmt.quantized else codes).float()
    return values if scales is None else values * _spread(scales, fmt, values.shape[-1])


def _spread(scales: Tensor, fmt: Format, width: int) -> Tensor:
    """Each value's block scale, as float32."""
    return scales.view(fmt.scale_dtype).float().repeat_interleave(fmt.block, -1)[..., :width]


def to_bytes(codes: Tensor, fmt: Format) -> Tensor:
    """Codes of four bits share a byte, the even one in its low half."""
    return codes[..., 0::2] | codes[..., 1::2] << 4 if fmt.bits == 4 else codes.view(torch.uint8)


def from_bytes(data: Tensor, fmt: Format) -> Tensor:
    if fmt.bits == 4:
        return torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return data if fmt.quantized else data.view(torch.bfloat16)
