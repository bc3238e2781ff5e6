"""Records that keep quantized values together with their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.formats import codec
from epmoe.formats.families import Format

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]
Biases = tuple[Tensor | None, Tensor | None, Tensor | None]  # of gate, up and down


@dataclass(frozen=True)
class Weight:
    """One projection, logically [..., N, K], laid out as in checkpoints. Scales multiply.

    `data` is E4M3 [..., N, K], or E2M1 pairs [..., N, K/2] with the even code in the low nibble.
    `scale` is row-major, not swizzled: E4M3 [..., N, K/16] for NVFP4, E8M0 [..., N, K/32] for MX,
    floats [..., N/128, K/128] for block FP8, and floats [...] or [..., N, 1] for FP8.
    `global_scale` is [...]; only NVFP4 needs one. `input_scale` [...] is the calibrated tensor
    scale of the projection's input. A dense matrix has only `data`. Anything of one byte may come
    as uint8.
    """

    data: Tensor
    scale: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    def select(self, expert: int) -> "Weight":
        """One expert's matrix, without its input scale."""
        parts = (None if part is None else part[expert] for part in (self.scale, self.global_scale))
        return Weight(self.data[expert], *parts)


@dataclass(frozen=True)
class Expert:
    """One expert before packing: gate and up are [I, H], down is [H, I]."""

    gate: Weight | None
    up: Weight
    down: Weight
    biases: Biases | None  # [I], [I], [H]
    weight_format: str


class Matrix(NamedTuple):
    """One projection of one expert, in the one form that every packing takes and gives."""

    format: Format
    codes: Tensor  # uint8 or bf16 [N, K]
    scales: Tensor | None  # [N, blocks of a row]; E8M0 scales are at most 1
    factor: Tensor  # float32: one number, or [N, 1]

    def products(self) -> Tensor:
        """Float32 [N, K], still without `factor`."""
        return codec.decode(self.codes, self.scales, self.format)

    def lifted(self) -> "Matrix":
        """The same values, with each row's E4M3 scales doubled as often as they all can be."""
        assert self.scales is not None
        scales = self.scales.view(torch.float8_e4m3fn).float()
        largest = scales.amax(1, keepdim=True).clamp(min=codec.SMALLEST_E4M3)
        room = codec.LARGEST_E4M3 / largest * (1 + 2**-10)  # the quotient may fall just short
        power = (room.view(torch.int32) & 0x7F800000).view(torch.float32)
        lifted = (scales * power).to(torch.float8_e4m3fn).view(torch.uint8)
        return self._replace(scales=lifted, factor=self.factor / power)

    def narrowed(self) -> Tensor:
        """`products` of a lifted matrix, rounded as FP8 tensor cores get them."""
        rounded = (self.products() * codec.NARROWING_GAIN).to(torch.float8_e4m3fn)
        return rounded.float() / codec.NARROWING_GAIN

    def rows(self, rows: slice) -> "Matrix":
        scales = None if self.scales is None else self.scales[rows]
        factor = self.factor[rows] if self.factor.dim() else self.factor
        return Matrix(self.format, self.codes[rows], scales, factor)

    def columns(self, columns: slice) -> "Matrix":
        """They start at a block's edge."""
        (start, stop, _), scales = columns.indices(self.codes.shape[1]), self.scales
        if scales is not None:
            scales = scales[:, self.format.row_blocks(start) : self.format.row_blocks(stop)]
        return Matrix(self.format, self.codes[:, columns], scales, self.factor)


class Norm(NamedTuple):
    """An RMS norm with the gain `weight + center`, as a kernel's argument."""

    weight: Tensor  # [H], contiguous
    eps: float
    center: float


class Staging(NamedTuple):
    """What is done to a layer's input on the way to its token format."""

    scale: float | None = None  # the tensor scale. None: each row's own, or 1 if it is quantized
    norm: Norm | None = None  # y = x / sqrt(mean(x^2) + eps) * gain, for floats only


class Rows(NamedTuple):
    """Activations, a row each: floats, or bytes with their scales. Row strides are free."""

    data: Tensor  # float [rows, H], or uint8 [rows, H * bits / 8]
    scales: Tensor | None = None  # [rows, blocks of a row], if `data` is bytes that have them
    row_scales: Tensor | None = None  # float32 [rows]

    @classmethod
    def allocate(cls, count: int, width: int, fmt: Format, empty: Allocator) -> "Rows":
        """Rows in `fmt`, as they travel between ranks."""
        if not fmt.quantized:
            return cls(empty((count, width), torch.bfloat16))
        return cls(
            empty((count, fmt.row_bytes(width)), torch.uint8),
            empty((count, fmt.row_blocks(width)), fmt.scale_storage) if fmt.block else None,
            empty((count,), torch.float32) if fmt.tensor_scaled else None,
        )

    @property
    def packed(self) -> bool:
        return self.data.dtype == torch.uint8

    def width(self, fmt: Format) -> int:
        return self.data.shape[1] * (8 // fmt.bits if self.packed else 1)

    def overlaid(self, fmt: Format) -> "Rows":
        """Rows in `fmt` that lie within these bf16 rows: each one's codes, then its scales."""
        if not fmt.quantized:
            return self
        memory, width = self.data.view(torch.uint8), self.data.shape[1]
        data, rest = memory.split([fmt.row_bytes(width), 2 * width - fmt.row_bytes(width)], 1)
        scales = rest.view(fmt.scale_storage)[:, : fmt.row_blocks(width)] if fmt.block else None
        return Rows(data, scales, self.row_scales)

    def select(self, rows: slice | Tensor) -> "Rows":
        data, scales, row_scales = (None if part is None else part[rows] for part in self)
        assert data is not None
        return Rows(data, scales, row_scales)
