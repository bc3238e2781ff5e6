"""The collective transport: `all_to_all_single` with exact sizes, on NCCL or gloo.

It reads the sizes on the host, once in a step, so it cannot be captured. Its deadlines are the
process group's. Every step opens with a header from each rank, which also carries refusals.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from epmoe.comm import failure as failures
from epmoe.comm.fabric import Agreement, Layout
from epmoe.comm.messages import Directory, as_bytes, opened, payloads
from epmoe.comm.ranks import Ranks
from epmoe.comm.transport import Returns, Transport
from epmoe.errors import GroupError
from epmoe.formats import Rows, Staging
from epmoe.kernels.inbox import Inbox
from epmoe.kernels.launch import is_capturing, is_compiling
from epmoe.kernels.routes import Routes

Arrival = Callable[[], Tensor]  # waits for an exchange, and gives its rows


class CollectiveFabric:
    def __init__(
        self, ranks: Ranks, layout: Layout, device: torch.device, describe: Callable[[int], str]
    ) -> None:
        self.ranks, self.layout, self.device, self._describe = ranks, layout, device, describe
        self.directory = Directory.of(layout.teams, device)
        self._failure, self.open_steps = 0, 0

    def connect(self, layer: Agreement) -> Sequence[Transport]:
        return [CollectiveTransport(layer, self)] * self.layout.lanes

    def failure(self, synchronize: bool) -> int:
        return self._failure

    def abort(self, failure: int) -> None:
        self._failure = failure
        # Within a step the peers expect rows, and would take a header for them. They are left to
        # the process group's deadline.
        if not self.open_steps and not is_capturing(self.device):
            with suppress(GroupError):  # the caller has an error of its own to raise
                self._refuse(failure)

    def _refuse(self, failure: int) -> None:
        self.swap(torch.full((self.ranks.size, 4), failure, device=self.device))()

    def close(self, healthy: bool) -> None:
        """It holds nothing."""

    def fail(self, failure: int) -> GroupError:
        self._failure = self._failure or failure
        return GroupError(self._describe(self._failure))

    def swap(self, rows: Tensor) -> Arrival:
        """One row for each rank, and one from each."""
        return self.exchange(rows, [1] * len(rows), [1] * len(rows))

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Arrival:
        if is_compiling():
            return lambda: rows
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self._watching():
            wait = self.ranks.exchange(result, rows, received, sent)

        def arrival() -> Tensor:
            with self._watching():
                wait()
            return result

        return arrival

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self.fail(failures.encode(failures.Cause.CUT_OFF, self.ranks.rank)) from error


def verdict(headers: Tensor, own_layer: int) -> Tensor:
    """The failure word [1], or 0, from each rank's header, which opens with these two words."""
    refusals, layers = headers[:, 0], headers[:, 1]
    culprits = torch.arange(len(layers), device=layers.device)
    strays = failures.word.fn(int(failures.Cause.OUT_OF_STEP), 0, culprits, layers)
    refusal = refusals.amax(0, keepdim=True)
    return refusal.where(refusal != 0, (strays * (layers != own_layer)).max())


def _first(mask: Tensor, count: int) -> Tensor:
    """Where a flat mask with `count` set elements is set. Unlike `nonzero`, it does not wait."""
    return (~mask.flatten()).argsort(stable=True)[:count]


class TwoExchanges(ABC):
    """A trip as an exchange of tokens and one of results. Between them, its step is open."""

    _tokens: Arrival  # set by each kind, once the step is open

    def __init__(self, fabric: CollectiveFabric) -> None:
        """Called once the peers would no longer understand a refusal."""
        self._fabric = fabric
        fabric.open_steps += not is_compiling()
        self._inbox: Inbox | None = None
        self._results: Arrival | None = None

    def receive(self) -> Inbox:
        self._inbox = self._open_tokens(self._tokens())
        return self._inbox

    def send(self) -> None:
        if self._inbox is not None and self._results is None:
            self._results = self._send_results(self._inbox)
            self._fabric.open_steps -= not is_compiling()

    def combine(self) -> Returns:
        self.send()
        assert self._results is not None
        return self._open_results(self._results().view(torch.bfloat16))

    @abstractmethod
    def _open_tokens(self, arrived: Tensor) -> Inbox: ...

    @abstractmethod
    def _send_results(self, inbox: Inbox) -> Arrival: ...

    @abstractmethod
    def _open_results(self, arrived: Tensor) -> Returns: ...


class CollectiveTransport:
    def __init__(self, layer: Agreement, fabric: CollectiveFabric) -> None:
        self._layer, self._fabric = layer, fabric

    def dispatch(self, tokens: Rows, routes: Routes, staging: Staging) -> "CollectiveTrip":
        if is_capturing(self._fabric.device):
            raise RuntimeError(
                "the collective transport reads sizes on the host, so it cannot be captured; "
                "call the layer eagerly, or use transport='peer' or 'padded'"
            )
        slots = self._fabric.directory.slots(routes.slots())
        payload = payloads(self._layer.shape, tokens, staging)
        return CollectiveTrip(self._layer, self._fabric, payload, slots)


class CollectiveTrip(TwoExchanges):
    def __init__(
        self, layer: Agreement, fabric: CollectiveFabric, payload: Tensor, slots: Tensor
    ) -> None:
        """`slots` is [R, T, K]."""
        self._shape, self._live = layer.shape, slots >= 0
        wanted = self._live.any(2)
        copies, number = wanted.sum(1), torch.full_like(fabric.directory.teams, layer.number)
        mine = torch.stack([0 * number, number, copies, self._live.sum((1, 2))], 1)
        mine, theirs = torch.stack([mine, fabric.swap(mine)()]).cpu()
        if failure := int(verdict(theirs, layer.number)):
            raise fabric.fail(failure)
        sent, self._due = mine[:, 2:].T.tolist()
        received, self._back = theirs[:, 2:].T.tolist()

        super().__init__(fabric)
        pairs = _first(wanted, sum(sent))  # rank * T + token, for each copy
        parts = [payload[pairs % max(len(payload), 1)], as_bytes(slots.flatten(0, 1)[pairs])]
        self._tokens = fabric.exchange(torch.cat(parts, 1), sent, received)

    def _open_tokens(self, arrived: Tensor) -> Inbox:
        return opened(self._shape, arrived, sum(self._back))

    def _send_results(self, inbox: Inbox) -> Arrival:
        results = inbox.returns[_first(inbox.routes.ids >= 0, sum(self._back))]
        return self._fabric.exchange(as_bytes(results), self._back, self._due)

    def _open_results(self, arrived: Tensor) -> Returns:
        """They come back in the order in which their routes went out."""
        directory = self._fabric.directory
        count, found = self._live[0].numel(), _first(self._live, sum(self._due))
        rows = arrived.new_empty(count, directory.members.shape[1], self._shape.hidden)
        if count:
            rows[found % count, directory.parts[found // count]] = arrived
        return Returns(rows.flatten(1))
