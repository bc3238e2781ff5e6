"""What a rank's experts are given to do in one step."""

from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.formats import Rows, Staging
from epmoe.kernels.launch import uses_triton
from epmoe.kernels.routes import Routes, Segments
from epmoe.kernels.workspace import LayerShape, Workspace, allocator


class Inbox(NamedTuple):
    """The tokens that this rank's experts are to work on."""

    rows: Rows
    routes: Routes  # to local slots
    returns: Tensor  # bf16 [rows * K, H], any row stride: FC2 leaves a route's result here...
    scratch: Workspace | None  # the CPU back end takes what it needs, once it has counted
    expected: int  # routes; only a hint
    segments: Segments | None = None  # None: every row is live
    peers: Tensor | None = None  # ...or this many bytes away, in its source's returns
    sparse: bool = False  # many rows have no route, and `routes.ids` are int32 slots already
    staging: Staging = Staging()  # for rows that are not in the token format yet
    load: Tensor | None = None  # int64 [E_local]: gets the number of routes to each slot added

    @property
    def workspace(self) -> Workspace:
        assert self.scratch is not None
        return self.scratch

    def poison(self) -> None:
        """Fill what no kernel may read before it writes with bytes that are NaN, or -1."""
        plan, tokens, middle = self.scratch or ((), None, ())
        # Peers that are ahead have written into returns that they share.
        for part in (*plan, *(tokens or ()), *middle, self.returns if self.peers is None else None):
            if part is not None:
                part.view(torch.uint8).fill_(0xFF)


def local_inbox(shape: LayerShape, rows: Rows, routes: Routes, staging: Staging) -> Inbox:
    """For rows that are all live and whose results stay on this rank."""
    count, empty = len(rows.data), allocator(rows.data.device)
    converts = shape.family.tokens.quantized or rows.data.dtype != torch.bfloat16
    converts |= staging.norm is not None
    returns = empty((count * shape.top_k, shape.hidden), torch.bfloat16)
    workspace = Workspace.allocate(shape, count, converts, empty) if uses_triton(returns) else None
    expected = count * shape.top_k * shape.local_experts // max(routes.experts, 1)
    return Inbox(rows, routes, returns, workspace, expected, staging=staging)
