"""Grouping routes by expert: a counting sort whose counts never leave the device.

A place is a route's position in the sorted order. The order within an expert varies from run to
run, which is harmless, since a row's result does not depend on its neighbours.
"""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats.tensors import Allocator
from epmoe.kernels import ptx
from epmoe.kernels.launch import Kernel, is_compiling
from epmoe.kernels.routes import NOWHERE, Segments, count_rows, find_row, load_slots

if TYPE_CHECKING:
    from epmoe.kernels.inbox import Inbox

GRANULE = 16  # every tile but an expert's last is a multiple of this
_GRANULE = tl.constexpr(GRANULE)
_BLOCK = 1024  # routes that a program handles at a time
_FEW = 64  # up to here one warp is quicker, since it needs no barriers
_MAX_PROGRAMS = 64


class Plan(NamedTuple):
    """`tiles` opens with (0, places, tiles), and a row of zeros in which the GEMMs count off their
    jobs. Then each tile has (expert, first place, places).
    """

    tiles: Tensor  # int32 [2 + most tiles, 4]
    sources: Tensor  # int32 [places]: the row that a place reads
    targets: Tensor  # int64 [places]: where its result goes, in elements from the returns
    counts: Tensor  # int32 [2, programs, bins]: each program's histogram, and its cursors

    @classmethod
    def allocate(cls, routes: int, experts: int, empty: Allocator) -> "Plan":
        return cls(
            empty((2 + routes // GRANULE + experts, 4), torch.int32),
            empty((routes,), torch.int32),
            empty((routes,), torch.int64),
            empty((2, count_programs(routes), _bins(experts)), torch.int32),
        )

    @property
    def places(self) -> Segments:
        return Segments(self.tiles, 0, tl.constexpr(1))


def count_programs(routes: int) -> int:
    return min(max(1, -(-routes // _BLOCK)), _MAX_PROGRAMS)


def _bins(experts: int) -> int:
    return max(32, 1 << (experts - 1).bit_length())


@triton.jit
def _share(
    segments: Segments, rows: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first route of this program, and the end of all routes."""
    return tl.program_id(0) * BLOCK, count_rows(segments, rows) * TOP_K


@triton.jit
def _read(
    routes: tl.tuple,
    segments: Segments,
    first: tl.tensor,
    end: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block of routes: their slots, rows and sources, and their numbers at the source."""
    route = first + tl.arange(0, BLOCK)
    source, token, row = find_row(segments, route // TOP_K)
    if segments is not None and segments.are_experts:
        return tl.where(route < end, source, NOWHERE), row, source, row
    else:
        slot = load_slots(*routes, row, route % TOP_K, route < end, TOP_K)
        return slot, row, source, token * TOP_K + route % TOP_K


@triton.jit
def _histogram(
    routes: tl.tuple,
    segments: Segments,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    start, end = _share(segments, rows, TOP_K, BLOCK)
    for first in range(start, end, tl.num_programs(0) * BLOCK):
        slot = _read(routes, segments, first, end, TOP_K, BLOCK)[0]
        counts += tl.histogram(tl.maximum(slot, 0), BINS, slot >= 0)
    return counts


@triton.jit(do_not_specialize=["ids", "padding", "experts", "rows"])
def _count_kernel(
    ids: tl.tensor,
    padding: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    segments: Segments,
    rows: tl.tensor,
    histograms: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    ptx.follow_previous_kernel()
    counts = _histogram((ids, padding, table, experts), segments, rows, TOP_K, BLOCK, BINS)
    tl.store(histograms + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _write_tiles(tiles: tl.tensor, counts: tl.tensor, starts: tl.tensor, widest: tl.tensor) -> None:
    """Split each expert's places evenly over as few tiles as hold them.

    Tiles cut to the GEMM's widths pad less, but on an H100 took 5 to 20% longer for many tokens.
    """
    expert = tl.arange(0, counts.shape[0])
    number = tl.cdiv(counts, widest)
    records = tiles + 4 * (2 + tl.cumsum(number, 0) - number)
    granules = tl.cdiv(counts, _GRANULE)
    each, extra = granules // tl.maximum(number, 1), granules % tl.maximum(number, 1)
    for j in range(tl.program_id(0), tl.max(number), tl.num_programs(0)):
        first = _GRANULE * (j * each + tl.minimum(j, extra))
        size = tl.minimum(_GRANULE * (each + (j < extra)), counts - first)
        tl.store(records + 4 * j, expert, j < number)
        tl.store(records + 4 * j + 1, starts + first, j < number)
        tl.store(records + 4 * j + 2, size, j < number)
    if tl.program_id(0) == 0:
        cell = tl.arange(0, 8)
        places = tl.where(cell == 1, tl.sum(counts), 0)
        tl.store(tiles + cell, tl.where(cell == 2, tl.sum(number), places))


@triton.jit(do_not_specialize=["ids", "padding", "experts", "rows", "stride", "widest"])
def _place_kernel(
    ids: tl.tensor,
    padding: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    segments: Segments,
    rows: tl.tensor,
    plan: Plan,
    peers: tl.tensor,
    load: tl.tensor,
    stride: tl.tensor,
    widest: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    ALONE: tl.constexpr,
) -> None:
    """All is latency here, so the grid's second row writes the tiles while its first places."""
    ptx.follow_previous_kernel()
    program, programs, expert = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    before = tl.zeros((BINS,), tl.int32)
    if ALONE:
        counts = _histogram((ids, padding, table, experts), segments, rows, TOP_K, BLOCK, BINS)
    else:
        AT_ONCE: tl.constexpr = min(64, 8192 // BINS)
        counts = before
        for first in range(0, programs, AT_ONCE):
            other = first + tl.arange(0, AT_ONCE)[:, None]
            theirs = tl.load(plan.counts + other * BINS + expert[None, :], other < programs, 0)
            counts += tl.sum(theirs, 0)
            before += tl.sum(tl.where(other < program, theirs, 0), 0)
    starts = tl.cumsum(counts, 0) - counts
    if tl.program_id(1) == 1:
        _write_tiles(plan.tiles, counts, starts, widest)
        if load is not None:  # lanes may count at the same time
            wanted = (counts > 0) & (program == 0)
            tl.atomic_add(load + expert, counts.to(tl.int64), wanted, "relaxed")
        return
    cursors = plan.counts + (programs + program) * BINS
    tl.store(cursors + expert, starts + before)
    tl.debug_barrier()  # every thread's cursors are stored before any thread advances one

    start, end = _share(segments, rows, TOP_K, BLOCK)
    for first in range(start, end, programs * BLOCK):
        slot, row, source, number = _read(
            (ids, padding, table, experts), segments, first, end, TOP_K, BLOCK
        )
        place = tl.atomic_add(cursors + slot, 1, slot >= 0, sem="relaxed", scope="cta")
        target = number.to(tl.int64) * stride
        if peers is not None:
            target += tl.load(peers + source, slot >= 0, 0) // 2
        tl.store(plan.sources + place, row, slot >= 0)
        tl.store(plan.targets + place, target, slot >= 0)


@cache
def _kernels(top_k: int, bins: int) -> tuple[Kernel, Kernel, Kernel, Kernel]:
    shared = {"TOP_K": top_k, "BINS": bins, "BLOCK": _BLOCK, "num_warps": 8}
    return (
        Kernel(
            _place_kernel, ALONE=True, **shared | {"BLOCK": _FEW, "num_warps": max(1, bins // 256)}
        ),
        Kernel(_place_kernel, ALONE=True, **shared),
        Kernel(_count_kernel, **shared),
        Kernel(_place_kernel, ALONE=False, **shared),
    )


def fill(inbox: "Inbox", widest: int) -> None:
    """`widest`, the most places in a tile, is a multiple of `GRANULE`."""
    routes, segments, expected = inbox.routes, inbox.segments, inbox.expected
    plan, (rows, top_k) = inbox.workspace.plan, routes.ids.shape
    _, most, bins = plan.counts.shape
    few, alone, count, place = _kernels(top_k, bins)
    stride = inbox.returns.stride(0)
    arguments = (*routes, segments, rows, plan, inbox.peers, inbox.load, stride, widest)
    programs, every = min(count_programs(expected), most), is_compiling()
    surely_few = segments is None and rows * top_k <= _FEW
    if surely_few:
        few((1, 2), *arguments)
    if every or (programs == 1 and not surely_few):
        alone((1, 2), *arguments)
    if every or programs > 1:
        count((programs,), *routes, segments, rows, plan.counts)
        place((programs, 2), *arguments)
