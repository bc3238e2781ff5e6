"""Converting rows within one rank: to what travels, or to what the GEMM multiplies."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import BF16, Format, Norm, Rows, Staging
from epmoe.kernels import cpu, ptx
from epmoe.kernels.launch import Kernel, processors, uses_triton
from epmoe.kernels.routes import Segments, count_rows, find_row
from epmoe.staging import row as one_row
from epmoe.staging.row import RowShape, Strided


class Live(NamedTuple):
    """Only rows that `segments` count, and that have a slot in `slots` [rows, K], are touched."""

    segments: Segments | None = None
    slots: Tensor | None = None
    expected: int = 0  # about so many; a hint


_ALL = Live()


class Order(IntEnum):
    """How the kernel overlaps its neighbours. The last two need one of ours on each side."""

    FOLLOW = 0
    EARLY = 1  # lets the next start before the previous has ended
    BESIDE = 2  # and runs beside the previous, with which it shares nothing that either writes


_FOLLOW, _EARLY, _BESIDE = (tl.constexpr(int(order)) for order in Order)


@triton.jit
def _convert_kernel(
    source: Strided,
    sink: Strided,
    segments: Segments,
    slots: tl.tensor,
    scale: tl.tensor,
    norm: Norm,
    TOP_K: tl.constexpr,
    ORDER: tl.constexpr,
    ROW: RowShape,
) -> None:
    if ORDER == _FOLLOW:
        ptx.wait_for_previous_kernel()
    ptx.release_next_kernel()
    if ORDER == _EARLY:
        ptx.wait_for_previous_kernel()
    # Without segments there is a program for each row. Saying so spares the loop's registers.
    first, stride = tl.program_id(0), tl.num_programs(0)
    for turn in range(1 if segments is None else tl.cdiv(count_rows(segments, 0) - first, stride)):
        index = first + turn * stride
        row = find_row(segments, index)[2]
        wanted = True
        if slots is not None:
            k = tl.arange(0, 32)
            wanted = tl.max(tl.load(slots + row * TOP_K + k, k < TOP_K, -1)) >= 0
        if wanted:
            payload = one_row.read(source, row, scale, norm, sink, ROW)
            if sink.data.dtype != source.data.dtype:
                tl.debug_barrier()  # in place, a thread's bytes lie on what another has read
            one_row.write(sink, row, 0, payload, ROW)
    if ORDER == _BESIDE and first == 0:  # so that this kernel ends after the previous one
        ptx.wait_for_previous_kernel()


@cache
def _kernel(fmt: Format, top_k: int, width: int, normalizes: bool, order: Order) -> Kernel:
    options = one_row.row_options(width, fmt)
    if normalizes and options["num_warps"] <= 16:
        options["maxnreg"] = 128  # ptxas would take 141, which costs a fourth program on each SM
    return Kernel(_convert_kernel, TOP_K=top_k, ORDER=int(order), **options)


def convert(
    source: Rows,
    sink: Rows,
    fmt: Format,
    staging: Staging,
    live: Live = _ALL,
    order: Order = Order.FOLLOW,
) -> None:
    """Write `source` to `sink`, rounded to `fmt`. A row of `sink` may lie within its source.

    A bf16 sink gets products of codes and block scales, and of the row's scale too unless it has
    a place for that.
    """
    if not uses_triton(sink.data):
        return cpu.back_end().convert(source, sink, fmt, staging)
    segments, slots, expected = live
    programs, sms = len(source.data), processors(sink.data.device)
    if segments is not None:  # programs without a row cost their launch
        programs = min(programs, max(expected, 4 * sms), 32 * sms)
    top_k = 0 if slots is None else slots.shape[1]
    kernel = _kernel(fmt, top_k, source.width(fmt), staging.norm is not None, order)
    kernel((programs,), Strided.of(source), Strided.of(sink), segments, slots, *staging)


def as_floats(tokens: Rows, fmt: Format, staging: Staging) -> Tensor:
    """[T, H] for a router or a shared expert: normalized, or decoded from `fmt`, to bf16."""
    if not tokens.packed and staging.norm is None:
        return tokens.data
    data = tokens.data.new_empty(len(tokens.data), tokens.width(fmt), dtype=torch.bfloat16)
    convert(tokens, Rows(data), fmt if tokens.packed else BF16, staging)
    return data
