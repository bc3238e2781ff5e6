"""What every transport does, and the one that sends nothing."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from epmoe.formats import Rows
from epmoe.kernels.routes import Routes, Segments
from epmoe.kernels.workspace import LayerShape, Workspace, allocator


class Inbox(NamedTuple):
    """The tokens that this rank's experts are to work on."""

    rows: Rows
    routes: Routes  # to local slots
    returns: Tensor  # bf16 [rows * K, H]: FC2 leaves the result of a route here...
    workspace: Workspace
    expected: int  # routes; only a hint
    segments: Segments | None = None  # None: every row is live
    peers: Tensor | None = None  # ...or this many bytes away, in its source's returns


class Returns(NamedTuple):
    rows: Tensor  # bf16 [T * K, H], unweighted; undefined for a route that leads nowhere
    failure: Tensor | None = None  # a device word, set if the rows cannot be trusted


class Transport(Protocol):
    """One layer's way to its experts. Every `dispatch` is followed by its `combine`."""

    token_scale: float | None  # the calibrated scale that all ranks agreed on
    table: Tensor | None  # for the `Routes` that `dispatch` takes

    def dispatch(self, tokens: Rows, routes: Routes) -> Inbox: ...

    def combine(self, inbox: Inbox) -> Returns: ...


def local_inbox(shape: LayerShape, rows: Rows, routes: Routes) -> Inbox:
    """For rows that are all live and whose results stay on this rank."""
    count, empty = len(rows.data), allocator(rows.data.device)
    converts = shape.family.tokens.scaled or rows.data.dtype != torch.bfloat16
    returns = empty((count * shape.top_k, shape.hidden), torch.bfloat16)
    workspace = Workspace.allocate(shape, count, converts, empty)
    expected = count * shape.top_k * shape.local_experts // max(routes.experts, 1)
    return Inbox(rows, routes, returns, workspace, expected)


class LocalTransport:
    """The experts are here, so tokens are read where they lie."""

    def __init__(self, shape: LayerShape, token_scale: float | None, table: Tensor | None) -> None:
        self.shape, self.token_scale, self.table = shape, token_scale, table

    def dispatch(self, tokens: Rows, routes: Routes) -> Inbox:
        return local_inbox(self.shape, tokens, routes)

    def combine(self, inbox: Inbox) -> Returns:
        return Returns(inbox.returns)
