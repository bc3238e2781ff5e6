"""What a group's layers share: the memory and the failure state behind their transports."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from epmoe.comm.placement import Placement
from epmoe.comm.transport import Transport
from epmoe.formats import NVFP4, Rows
from epmoe.formats.tensors import Allocator
from epmoe.kernels.workspace import LayerShape, allocator


class Inputs(NamedTuple):
    """Tokens that the caller staged, as `prepare_megamoe_nvfp4_inputs` writes them."""

    x_packed: Tensor  # uint8 [T, H/2]
    x_sf: Tensor  # uint8 [T, H/16]
    topk_idx: Tensor  # int64 [T, K]
    topk_weights: Tensor  # float32 [T, K]

    @classmethod
    def around(cls, rows: Rows, top_k: int, empty: Allocator) -> "Inputs":
        assert rows.scales is not None
        shape = (len(rows.data), top_k)
        return cls(rows.data, rows.scales, empty(shape, torch.int64), empty(shape, torch.float32))


@dataclass(frozen=True)
class Agreement:
    """One layer, as all ranks have confirmed it."""

    number: int
    shape: LayerShape
    largest: LayerShape  # `shape` on the rank with the most experts
    placement: Placement
    token_scale: float | None


class Fabric(Protocol):
    def connect(self, layer: Agreement) -> Transport: ...

    def inputs(self, layer: Agreement) -> Inputs:
        """Buffers of `max_tokens` rows."""

    def failure(self, synchronize: bool) -> int:
        """The failure word, or 0. Unless it may synchronize, it can be some calls behind."""

    def abort(self, failure: int) -> None:
        """In place of this rank's next step, end every rank's."""

    def close(self, healthy: bool) -> None: ...


class PrivateInputs:
    """`inputs` for fabrics without a heap: plain tensors, one set for each H and K."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self._max_tokens, self._empty = max_tokens, allocator(device)
        self._inputs: dict[tuple[int, int], Inputs] = {}

    def inputs(self, layer: Agreement) -> Inputs:
        hidden, top_k = key = layer.shape.hidden, layer.shape.top_k
        if key not in self._inputs:
            rows = Rows.allocate(self._max_tokens, hidden, NVFP4, self._empty)
            self._inputs[key] = Inputs.around(rows, top_k, self._empty)
        return self._inputs[key]

    def close(self, healthy: bool) -> None:
        self._inputs.clear()
