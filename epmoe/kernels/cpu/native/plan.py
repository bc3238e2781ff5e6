"""Routes, sorted by expert and cut into tiles."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.kernels.cpu.native.ir import Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel
from epmoe.kernels.routes import INVALID, NOWHERE, Routes

# Rows of a tile. Each tile decodes its expert's weights anew, but its rows must stay in the cache.
WIDEST = 192
TILE = 3  # integers: an expert, its first place, and the number of places
_TILES, _PLACES, _LARGEST, _COUNTS = range(4)


class Plan(NamedTuple):
    routes: Tensor  # int64 [rows * K]: the route at each place, as row * K + k
    tiles: Tensor  # int64, TILE for each
    tile_count: int
    places: int
    widest: int


def with_sizes(routes: Routes) -> tuple[Any, ...]:
    """What `load_slot` takes."""
    return *routes, routes.ids.shape[1], None if routes.table is None else routes.table.shape


def load_slot(routes: tuple[Any, ...], row: Value, k: Value) -> Value:
    """One of `Routes.slots`."""
    ids, padding, table, experts, top_k, table_shape = routes
    id = ids[row * top_k + k]
    if padding is not None:
        id = id.where(padding[row].equals(0), -1)
    slot, valid = id, (id >= 0) & (id < experts)
    if table is not None:
        choices, width = table_shape
        slot = table[row % choices * width + id.where(valid, 0)]
    return slot.where(valid, id.like(NOWHERE.value).where(id.equals(-1), INVALID.value))


@Kernel
def _fill(
    code: Code,
    routes: tuple[Any, ...],
    sizes: tuple[Value, Value, Value],
    load: Pointer | None,
    order: Pointer,
    tiles: Pointer,
    counts: Pointer,
) -> None:
    """`counts` gets the numbers that `Plan` ends with. After those it holds one for each expert."""
    (rows, top_k, experts), ends = sizes, counts + _COUNTS

    def each_route() -> Iterator[tuple[Value, Value]]:
        for row in code.range(0, rows):
            for k in code.range(0, top_k):
                slot = load_slot(routes, row, k)
                with code.when((slot >= 0) & (slot < experts)):
                    yield row * top_k + k, slot

    for at in code.range(0, experts + _COUNTS):
        counts[at] = 0
    for _, slot in each_route():
        ends[slot] += 1
    for expert in code.range(0, experts):
        left, ends[expert] = Variable(ends[expert]), counts[_PLACES]
        if load is not None:
            load[expert] += left.get()
        with code.repeat(lambda: left.get() > 0):  # noqa: B023
            size = left.get() // ((left.get() + (WIDEST - 1)) // WIDEST)
            for field, value in enumerate((expert, counts[_PLACES], size)):
                tiles[counts[_TILES] * TILE + field] = value
            counts[_TILES] += 1
            counts[_PLACES] += size
            counts[_LARGEST] = counts[_LARGEST].at_least(size)
            left.set(left.get() - size)
    for route, slot in each_route():
        order[ends[slot]] = route
        ends[slot] += 1


def make_plan(routes: Routes, experts: int, load: Tensor | None) -> Plan:
    rows, top_k = routes.ids.shape
    most = rows * top_k
    order, tiles, counts = (
        torch.empty(size, dtype=torch.int64, device="cpu")
        for size in (most, TILE * (experts + most // WIDEST), _COUNTS + experts)
    )
    _fill(1, with_sizes(routes), (rows, top_k, experts), load, order, tiles, counts)
    return Plan(order, tiles, *counts.tolist()[:_COUNTS])
