"""The collective transport with slabs of one fixed size, so that it can be captured.

All layers use the slabs of the largest, so ranks in different layers still meet, and notice.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from epmoe.comm.collective import Arrival, CollectiveFabric, TwoExchanges, verdict
from epmoe.comm.fabric import Agreement, Layout
from epmoe.comm.messages import as_bytes, from_bytes, message_bytes, opened, payloads
from epmoe.comm.ranks import Ranks
from epmoe.comm.transport import Returns, Transport
from epmoe.formats import Rows, Staging
from epmoe.kernels import launch
from epmoe.kernels.inbox import Inbox
from epmoe.kernels.routes import Routes
from epmoe.kernels.workspace import LayerShape
from epmoe.limits import MAX_EXPERTS

_HEADER = 16  # bytes: a refusal, and the layer's number
_NOWHERE = 0xFF  # every byte of a slot that leads nowhere


def slab_bytes(shape: LayerShape, capacity: int) -> tuple[int, int]:
    """What a rank sends to each rank: tokens with their routes, and results."""
    return _HEADER + capacity * message_bytes(shape), capacity * shape.top_k * shape.hidden * 2


class PaddedFabric(CollectiveFabric):
    def __init__(
        self,
        ranks: Ranks,
        layers: Sequence[Agreement],
        layout: Layout,
        device: torch.device,
        describe: Callable[[int], str],
    ) -> None:
        super().__init__(ranks, layout, device, describe)
        sizes = [slab_bytes(layer.shape, layout.capacity) for layer in layers]
        self.slabs = [max(column) for column in zip(*sizes, strict=True)]
        self.word = torch.zeros(1, dtype=torch.int64, device=device)  # the failure
        self._host_word = launch.host_word(device)

    def connect(self, layer: Agreement) -> Sequence[Transport]:
        needed = slab_bytes(layer.shape, self.layout.capacity)
        layer.check_fits(("tokens' slab", "results' slab"), needed, self.slabs)
        return [PaddedTransport(layer, self)] * self.layout.lanes

    def failure(self, synchronize: bool) -> int:
        if synchronize:
            launch.synchronize(self.device)
        return self._failure or int(self._host_word)

    def record(self, failure: Tensor) -> None:
        self.word.copy_(self.word.where(self.word != 0, failure))
        self._host_word.copy_(self.word, non_blocking=True)

    def _refuse(self, failure: int) -> None:
        """A whole step, since the peers go on to its end."""
        if self.layout.lanes > 1:  # which slab they send next cannot be known
            return
        header = as_bytes(torch.full((self.ranks.size, 2), failure, device=self.device))
        for size in self.slabs:
            self.swap(pad(header, (0, size - _HEADER)))()


class PaddedTransport:
    def __init__(self, layer: Agreement, fabric: PaddedFabric) -> None:
        self._layer, self._fabric = layer, fabric

    def dispatch(self, tokens: Rows, routes: Routes, staging: Staging) -> "PaddedTrip":
        payload = payloads(self._layer.shape, tokens, staging)
        return PaddedTrip(self._layer, self._fabric, payload, routes.slots())


class PaddedTrip(TwoExchanges):
    _fabric: PaddedFabric

    def __init__(
        self, layer: Agreement, fabric: PaddedFabric, payload: Tensor, entries: Tensor
    ) -> None:
        self._layer, self._capacity, self._entries = layer, fabric.layout.capacity, entries
        (count, width), size = payload.shape, fabric.ranks.size
        slabs = payload.new_full((size, fabric.slabs[0]), _NOWHERE)
        header = torch.cat([fabric.word, torch.full_like(fabric.word, layer.number)])
        slabs[:, :_HEADER] = header.view(torch.uint8)
        messages, slots = self._messages(slabs)[:, :count], fabric.directory.slots(entries)
        messages[..., :width] = payload
        messages[..., width:] = as_bytes(slots.flatten(0, 1)).unflatten(0, (size, count))
        super().__init__(fabric)
        self._tokens = fabric.swap(slabs)

    def _messages(self, slabs: Tensor) -> Tensor:
        shape = (self._capacity, message_bytes(self._layer.shape))
        return slabs[:, _HEADER : _HEADER + shape[0] * shape[1]].unflatten(1, shape)

    def _open_tokens(self, slabs: Tensor) -> Inbox:
        layer, fabric = self._layer, self._fabric
        headers = from_bytes(slabs[:, :_HEADER], fabric.word.expand(1, 2))
        fabric.record(verdict(headers, layer.number))
        messages = self._messages(slabs).masked_fill(fabric.word != 0, _NOWHERE)
        expected = layer.expected(fabric.layout, len(self._entries))
        return opened(layer.shape, messages.flatten(0, 1), expected)

    def _send_results(self, inbox: Inbox) -> Arrival:
        fabric = self._fabric
        slabs = as_bytes(inbox.returns.view(fabric.ranks.size, -1))
        if spare := fabric.slabs[1] - slabs.shape[1]:
            slabs = pad(slabs, (0, spare))
        return fabric.swap(slabs)

    def _open_results(self, arrived: Tensor) -> Returns:
        fabric, count, hidden = self._fabric, self._entries.numel(), self._layer.shape.hidden
        slabs = arrived[:, : count * hidden]
        servers = fabric.directory.members[self._entries.flatten().clamp(min=0) // MAX_EXPERTS]
        route = torch.arange(count, device=fabric.device)[:, None]
        return Returns(slabs.unflatten(1, (count, hidden))[servers, route].flatten(1), fabric.word)
