"""Where a layer's buffers lie in a rank's heap and scratch. All ranks carve them alike.

Token t of rank r has the fixed row `r * capacity + t` in every inbox, and its k-th result the
row `t * K + k` of r's returns. So no counts are exchanged before the rows, and any skew fits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.comm.arena import Arena
from epmoe.comm.barrier import Control
from epmoe.comm.fabric import Layout
from epmoe.comm.inputs import Inputs
from epmoe.formats import NVFP4, Rows
from epmoe.kernels.fragments import DECODED
from epmoe.kernels.workspace import LayerShape, Workspace


class Buffers(NamedTuple):
    rows: Rows
    slots: Tensor  # int32 [R * capacity, K]
    outgoing_slots: Tensor  # the same, for remote ranks, if any rank has those
    returns: Tensor  # bf16 [capacity * K, parts * H]
    outgoing_results: Tensor  # bf16 [slabs, capacity * K, parts * H]: `parts` remote ranks a slab
    own: Inputs | None
    workspace: Workspace


class Regions(NamedTuple):
    """One lane's memory. Layers overlap within a region, but never across two: a fast peer fills
    the inbox for the next layer while this rank still sums its returns, or puts its results."""

    inbox: Arena
    returns: Arena
    outbox: Arena
    scratch: Arena  # not in the heap


def carve(shape: LayerShape, layout: Layout, regions: Regions) -> Buffers:
    capacity, parts, fmt = layout.capacity, layout.teams.parts, shape.family.tokens
    count, results = layout.size * capacity, (capacity * shape.top_k, parts * shape.hidden)
    rows = Rows.allocate(count, shape.hidden, fmt, regions.inbox)
    own = rows.select(slice(layout.rank * capacity, (layout.rank + 1) * capacity))
    return Buffers(
        rows,
        regions.inbox((count, shape.top_k), torch.int32),
        regions.inbox((count if layout.most_remote else 0, shape.top_k), torch.int32),
        regions.returns(results, torch.bfloat16),
        regions.outbox((-(-layout.most_remote // parts), *results), torch.bfloat16),
        Inputs.around(own, shape.top_k, regions.returns) if fmt == NVFP4 else None,
        Workspace.allocate(shape, count, fmt in DECODED or shape.family.narrows, regions.scratch),
    )


def region_bytes(shapes: Sequence[LayerShape], layout: Layout) -> list[int]:
    """The size of each region that holds any one of these layers."""
    sizes = []
    for shape in shapes:
        regions = Regions(Arena(), Arena(), Arena(), Arena())
        carve(shape, layout, regions)
        sizes.append([region.used for region in regions])
    return [max(column) for column in zip(*sizes, strict=True)]


class Memory(NamedTuple):
    """Bytes on each rank."""

    heap: int
    scratch: int

    @classmethod
    def of(cls, sizes: Sequence[int], layout: Layout) -> "Memory":
        """For regions of these sizes, on every lane."""
        Control.allocate(layout.size, layout.lanes, words := Arena())
        *shared, scratch = sizes
        return cls(words.used + layout.lanes * sum(shared), layout.lanes * scratch)
