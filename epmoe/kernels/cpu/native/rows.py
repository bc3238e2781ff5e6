"""`staging.convert` as a kernel. It writes the same bytes as `formats.codec`."""

from typing import Any, NamedTuple

import torch

from epmoe.formats import Format, Rows, Staging
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel, jobs, thread_number, threads_for


class Strided(NamedTuple):
    """`Rows` with their strides: tensors and integers, which a kernel gets as its own kinds."""

    data: Any
    scales: Any
    row_scales: Any
    data_stride: Any
    scales_stride: Any

    @classmethod
    def of(cls, rows: Rows) -> "Strided":
        data, scales, _ = rows
        return cls(*rows, data.stride(0), None if scales is None else scales.stride(0))

    def row(self, row: Value) -> tuple[Pointer, Pointer | None]:
        """In a kernel: its data and its block scales."""
        scales = None if self.scales is None else self.scales + row * self.scales_stride
        return self.data + row * self.data_stride, scales


def gains(norm: Any, column: Value) -> Value:
    return codec.load_floats(norm.weight + column) + norm.center


def inverse_rms(row: Pointer, width: Value, norm: Any, gain_first: bool) -> Value:
    code = row.code
    squares = Variable(code.real(0, LANES))
    for column in code.range(0, width, LANES):
        values = codec.load_floats(row + column)
        values = values * gains(norm, column) if gain_first else values
        squares.set(squares.get() + values * values)
    mean = squares.get().reduce("fadd", code.real(0)) / code.emit(
        f"sitofp {width} to float", "float"
    )
    return 1 / (mean + norm.eps).intrinsic("sqrt")


def _normalize(row: Pointer, width: Value, norm: Any, out: Pointer) -> Pointer:
    factor = inverse_rms(row, width, norm, gain_first=False)
    for column in row.code.range(0, width, LANES):
        (out + column).store(codec.load_floats(row + column) * factor * gains(norm, column))
    return out


def _write(source: Pointer, scales: Pointer | None, scale: Value, into: Any) -> None:
    sink, row, width, fmt = into
    (out, out_scales), code = sink.row(row), source.code
    if not fmt.quantized:
        for column in code.range(0, width, LANES):
            codec.store_floats(out + column, codec.load_floats(source + column))
        return
    if source.dtype == torch.uint8:
        vectors = codec.decode(source, scales, width, fmt)
    else:
        vectors = codec.encode(source, width, fmt, scale)
    for column, values, own in vectors:
        if out_scales is None:
            values = values * own
        else:
            codec.store_scale(out_scales + column // fmt.block, own, fmt)
        if out.dtype == torch.uint8:
            codec.store_codes(out, column, values, fmt)
        else:
            codec.store_floats(out + column, values * scale if sink.row_scales is None else values)


@Kernel
def _convert(
    code: Code,
    source: Strided,
    sink: Strided,
    fmt: Format,
    staging: Any,
    sizes: tuple[Value, Value, Value],
    scratch: Pointer | None,
) -> None:
    count, width, threads = sizes
    if scratch is not None:
        scratch += thread_number(code) * width
    for row in jobs(code, count, threads):
        data, scales = source.row(row)
        if scratch is not None:
            data = _normalize(data, width, staging.norm, scratch)
        scale = code.real(1) if staging.scale is None else staging.scale
        if fmt.tensor_scaled and staging.scale is None and data.dtype != torch.uint8:
            scale = codec.tensor_scale(codec.amax(data, 0, width), fmt)
        elif source.row_scales is not None:
            scale = source.row_scales[row]
        _write(data, scales, scale, (sink, row, width, fmt))
        if sink.row_scales is not None:
            sink.row_scales[row] = scale


def convert(source: Rows, sink: Rows, fmt: Format, staging: Staging) -> None:
    """A sink of floats that has a place for block scales gets the bare codes."""
    count, width = source.data.shape[0], source.width(fmt)
    threads, scratch = threads_for(count * width), None
    if staging.norm is not None and not source.packed:
        scratch = source.data.new_empty(threads * width, dtype=torch.float32)
    if count:
        rows, sizes = (Strided.of(source), Strided.of(sink)), (count, width, threads)
        _convert(threads, *rows, fmt, staging, sizes, scratch)
