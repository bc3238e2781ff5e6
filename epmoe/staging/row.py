"""The row quantizer: read one row, bring it to a format, write it. Every staging kernel is this.

A program holds its row in registers as [BLOCKS, values of a block], so a scale or a norm that
needs the whole row costs no second read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import Format, Norm, Rows
from epmoe.kernels import codec, ptx
from epmoe.kernels.launch import as_constants, row_stride


class Strided(NamedTuple):
    """`Rows` with their strides, as a kernel's argument."""

    data: Tensor
    scales: Tensor | None
    row_scales: Tensor | None
    data_stride: int
    scales_stride: int

    @classmethod
    def of(cls, rows: Rows) -> "Strided":
        scales_stride = 0 if rows.scales is None else row_stride(rows.scales)
        return cls(*rows, row_stride(rows.data), scales_stride)


class RowShape(NamedTuple):
    format: Format
    width: int
    each: int  # values of a block
    blocks: int  # a power of two


def row_options(width: int, fmt: Format) -> dict[str, Any]:
    """A kernel's constants for rows of this width.

    A thread holds 32 values, and 64 of a long row: on an H100 that takes a scale per row from
    79% to 94% of the copy bandwidth at H = 7168.
    """
    each = fmt.block or 16
    padded = max(each, 64, triton.next_power_of_2(width))
    warps = min(padded // 1024, max(4, padded // 2048))
    shape = RowShape(fmt, width, each, padded // each)
    return {"ROW": as_constants(shape), "num_warps": min(max(warps, 1), 32)}


@triton.jit
def _cells(ROW: RowShape, EACH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Offsets [blocks, EACH] into a row with EACH elements to a block, and which of them exist."""
    block = tl.arange(0, ROW.blocks)[:, None]
    cells = block * EACH + tl.arange(0, EACH)[None, :]
    if ROW.width % ROW.each:
        return cells, cells < ROW.width * EACH // ROW.each
    else:
        return cells, block < ROW.width // ROW.each


@triton.jit
def _scales_of(rows: Strided, row: tl.tensor, ROW: RowShape) -> tuple[tl.tensor, tl.tensor]:
    block = tl.arange(0, ROW.blocks)
    at = rows.scales + row.to(tl.int64) * rows.scales_stride + block
    return at, block < (ROW.width + ROW.each - 1) // ROW.each


@triton.jit
def _as_bf16(values: tl.tensor, row_scale: tl.tensor, sink: Strided) -> tl.tuple:
    if sink.row_scales is None:
        values *= row_scale
    return ptx.narrow(values, tl.bfloat16), 0, row_scale


@triton.jit
def read(
    source: Strided, row: tl.tensor, scale: tl.tensor, norm: Norm, sink: Strided, ROW: RowShape
) -> tl.tuple:
    """A row as `write` takes it: values, block scales and a row scale, of which `sink` has some.

    Floats are quantized with the tensor scale `scale`, or with their own if that is None.
    A packed source is quantized already.
    """
    PACKS: tl.constexpr = ptx.holds_bytes(sink.data.dtype)
    start = source.data + row.to(tl.int64) * source.data_stride
    row_scale = 1.0 if scale is None else scale
    if ptx.holds_bytes(source.data.dtype):
        cells, inside = _cells(ROW, ROW.each * ROW.format.bits // 8)
        data = tl.load(start + cells, inside, 0)
        scales = 0 if source.scales is None else tl.load(*_scales_of(source, row, ROW), 0)
        if source.row_scales is not None:
            row_scale = tl.load(source.row_scales + row)
        if PACKS:
            return data, scales, row_scale
        else:
            return _as_bf16(codec.from_bytes(data, scales, ROW.format), row_scale, sink)
    else:
        cells, inside = _cells(ROW, ROW.each)
        # The `where` lets the compiler drop the arithmetic of blocks that no thread has.
        values = tl.where(inside, ptx.widen_row(tl.load(start + cells, inside)), 0.0)
        if norm is not None:
            mean = tl.sum(tl.sum(values * values, 1), 0) * (1.0 / ROW.width)
            gains = ptx.widen_row(tl.load(norm.weight + cells, inside)) + norm.center
            values = values * tl.div_rn(1.0, tl.sqrt_rn(mean + norm.eps)) * gains
            values = tl.where(inside, values, 0.0)
        if ROW.format.bits == 16:
            return _as_bf16(values, 1.0, sink)
        else:
            amax = ptx.amax(values)
            if ROW.format.tensor_scaled and scale is None:
                row_scale = codec.tensor_scale(ptx.amax(amax), ROW.format)
            codes, scales = codec.quantize(values, amax, row_scale, ROW.format)
            if PACKS:
                return codec.to_bytes(codes, scales, ROW.format) + (row_scale,)
            else:
                return _as_bf16(codec.products(codes, scales, ROW.format), row_scale, sink)


@triton.jit
def moved(pointer: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The same place in a heap that lies `distance` bytes (a multiple of 128) away."""
    SIZE: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
    return pointer + distance // 128 * (128 // SIZE)


@triton.jit
def write(
    sink: Strided, row: tl.tensor, distance: tl.tensor, payload: tl.tuple, ROW: RowShape
) -> None:
    if ROW.format.woven:  # `read` gives zeros past the row's end
        runs = tl.permute(tl.reshape(payload[0], (ROW.blocks // 4, 4, 4, 4)), (0, 2, 1, 3))
        values, cells = tl.reshape(runs, (16 * ROW.blocks,)), tl.arange(0, 16 * ROW.blocks)
        inside = cells < (ROW.width + 63) // 64 * 64
    else:
        values = payload[0]
        cells, inside = _cells(ROW, values.shape[1])
    data = moved(sink.data, distance) + row.to(tl.int64) * sink.data_stride
    tl.store(data + cells, values, inside)
    if sink.scales is not None:
        scales, inside_row = _scales_of(sink, row, ROW)
        tl.store(moved(scales, distance), payload[1], inside_row)
    if sink.row_scales is not None:
        tl.store(moved(sink.row_scales, distance) + row, payload[2])
