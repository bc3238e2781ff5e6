"""The ranks that share a set of layers, and the memory that those layers share."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol, Self

import torch

from epmoe.comm import failure as failures
from epmoe.comm.agreement import LayerOffer, agree, check_equal
from epmoe.comm.barrier import MAX_LAYERS
from epmoe.comm.choice import HEAPS, TRANSPORTS, Reach, choose
from epmoe.comm.collective import CollectiveFabric
from epmoe.comm.fabric import Agreement, Fabric, Layout
from epmoe.comm.heaps import HeapProvider
from epmoe.comm.inputs import Inputs, Lender
from epmoe.comm.padded import PaddedFabric
from epmoe.comm.peer import PeerFabric, PeerTransport
from epmoe.comm.placement import Placement, Slots, even_share
from epmoe.comm.ranks import AnyGroup, Ranks
from epmoe.comm.solo import SoloFabric
from epmoe.comm.teams import form_teams, own_columns, sent_at_most
from epmoe.comm.transport import Connection
from epmoe.errors import GroupError, check_integer, check_width, lookup
from epmoe.formats import FAMILIES
from epmoe.kernels.launch import dependent_launches, is_capturing, resolve_device
from epmoe.limits import MAX_EXPERTS, MAX_LANES, MAX_RANKS, MAX_ROUTES, MAX_TOP_K

_log = logging.getLogger("epmoe")


class Member(Protocol):
    """What a group needs of its layers."""

    def fall_back_with(self, rank: int) -> None: ...

    def compile_kernels(self) -> None: ...

    def check_ids(self) -> None: ...

    def forget_buffers(self) -> None: ...


@dataclass
class Seat:
    """A layer's place in a group. Warm-up fills in the last two."""

    offer: LayerOffer
    member: weakref.ref[Member]  # the group keeps no weights alive
    agreement: Agreement | None = None
    connection: Connection | None = None


def _compile(seats: list[Seat]) -> None:
    for seat in seats:
        if (member := seat.member()) is not None:
            if seat.agreement is not None and (rank := seat.agreement.fallen_back) is not None:
                member.fall_back_with(rank)
            member.compile_kernels()


class ExpertGroup:
    """Owns the symmetric heap and the scratch memory of all layers built on it.

    Every rank builds the same layers in the same order, and calls them in the same order, each
    lane on one stream at a time. A rank without tokens calls them with none.

    Args:
        process_group: or a one-dimensional `DeviceMesh`. None means all ranks.
        max_tokens: the most tokens that one rank passes to one call.
        transport: "peer" stores into the other GPUs' memory; "nvshmem" adds puts between nodes;
            "collective" and "padded" call `all_to_all_single`; "auto" takes the best that runs.
        heap: where the peer transport's memory comes from: "torch" or "nvshmem".
        timeout: seconds that the first two wait for a rank before they abort the group.
        device: of this rank's layers. By default that of the first layer built, and for layers
            that are loaded, the current GPU if there is one.
        lanes: how many steps may be in flight. Each has buffers of its own.
        replicated_over: ranks that pass the same tokens. Each computes a share, and all get y.
        split_over: ranks that hold the same experts, each a part of I. They join the group.
        placement: the ids that each rank, or with `split_over` each team, loads. Ids may repeat.
        node_size: take each run of this many ranks for a node. 1 forces puts to all others.
    """

    def __init__(
        self,
        process_group: AnyGroup | None = None,
        max_tokens: int = 4096,
        *,
        transport: str = "auto",
        heap: str | HeapProvider = "torch",
        timeout: float = 60.0,
        device: torch.device | str | None = None,
        lanes: int = 1,
        replicated_over: AnyGroup | None = None,
        split_over: AnyGroup | None = None,
        placement: Slots | None = None,
        node_size: int | None = None,
    ) -> None:
        split = None if split_over is None else Ranks.of(split_over)
        self.device = None if device is None else resolve_device(device)
        with self.on_device():
            self.ranks, self.teams = form_teams(Ranks.of(process_group), split)
        self.rank, self.size = self.ranks.rank, self.ranks.size
        self.team, self.part = self.teams.places[self.rank]
        check_integer("the number of ranks", self.size, 1, MAX_RANKS)
        self.max_tokens = check_integer(
            "max_tokens", max_tokens, 1, MAX_ROUTES // (self.size * MAX_TOP_K)
        )
        if not isinstance(timeout, int | float) or not 0 < timeout <= 1e6:
            raise ValueError(f"timeout is {timeout!r}; pass seconds, above 0 and up to 1e6")
        self.timeout = float(timeout)
        #: After warm-up, the transport in use, which is "local" for one rank, and why it is.
        self.transport = lookup("transport", transport, {name: name for name in TRANSPORTS})
        self.reason: str | None = None
        self.lanes = check_integer("lanes", lanes, 1, MAX_LANES)
        replicas = None if replicated_over is None else Ranks.of(replicated_over)
        self.replicas = replicas if replicas and replicas.size > 1 else None
        self.capacity = sent_at_most(self.max_tokens, replicas.size if replicas else 1)
        self.node_size = node_size
        if node_size is not None:
            self.node_size = check_integer("node_size", node_size, 1, MAX_RANKS)
        self._placement = placement
        self._provider = heap if callable(heap) else lookup("heap", heap, HEAPS)
        self._seats: list[Seat] = []
        self._fabric: Fabric | None = None
        self._lender = Lender(self.max_tokens)
        self.busy_lanes: set[int] = set()
        self._failure, self.closed = 0, False

    def local_experts(self, num_experts: int) -> Sequence[int]:
        """The ids of the experts that this rank loads: a range, unless there is a placement."""
        num_experts = check_integer("num_experts", num_experts, 1, MAX_EXPERTS)
        teams = len(self.teams.members)
        if self._placement is None:
            return even_share(num_experts, self.team, teams)
        return list(Placement.checked(self._placement, num_experts, teams).held[self.team])

    def local_columns(self, intermediate: int, family: str = "nvfp4") -> slice:
        """The part of the expert width I that this rank loads, in whole scale blocks."""
        check_width("the expert width I", intermediate)
        formats = lookup("family", family, FAMILIES)
        return own_columns(intermediate, formats, self.part, self.teams.parts)

    def join(self, offer: LayerOffer, device: torch.device, member: Member) -> Seat:
        """Called by each new layer."""
        self.raise_if_failed()
        self.device = self.device or device
        if device != self.device:
            raise ValueError(f"the experts are on {device}; move them to the group's {self.device}")
        check_integer("the number of layers in a group", len(self._seats) + 1, 1, MAX_LAYERS)
        self._seats.append(Seat(offer, weakref.ref(member)))
        return self._seats[-1]

    def ready(self, seat: Seat) -> None:
        """Called by a layer before each step."""
        self.raise_if_failed()
        if seat.connection is None:
            self.warmup()
            if seat.connection is None:
                raise GroupError("this layer was refused at warm-up; build it again")

    @torch.inference_mode(False)  # the buffers outlive the caller's mode
    def warmup(self) -> None:
        """Compare the ranks' layers, allocate for the largest, and compile.

        Collective, and implied by the first call of a layer. No deadline runs until all ranks
        have left it. Layers built later get a warm-up of their own, and must fit.
        """
        self.raise_if_failed()
        new = [seat for seat in self._seats if seat.connection is None]
        if not new or self.device is None:
            return
        if is_capturing(self.device):
            raise RuntimeError("the group is not warmed up; call group.warmup() before capturing")
        try:
            with self.meeting():
                self._connect(new, self.device)
                if self.replicas is not None:  # NCCL connects on first use, never in a capture
                    words = torch.zeros(self.replicas.size + 1, device=self.device)
                    self.gather_replicated(words[1:], words[:1])
                self.ranks.together(lambda: _compile(new))
        except BaseException:
            # All ranks refuse the new layers alike, and the older ones go on working.
            del self._seats[-len(new) :]
            for seat in new:
                seat.connection = None
            raise

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """For collectives between the hosts. A rank that knows of a failure does not come to
        them, so each first learns all that its device knows."""
        self.raise_if_failed(synchronize=True)
        with self.on_device():
            yield

    def on_device(self) -> AbstractContextManager[None]:
        """torch sends objects between ranks through the current GPU."""
        device = self.device
        return torch.cuda.device(device.index if device and device.type == "cuda" else -1)

    def gather_replicated(self, result: torch.Tensor, rows: torch.Tensor) -> None:
        """The rows of all ranks in `replicated_over`. It has that process group's deadline."""
        assert self.replicas is not None
        self.raise_if_failed()
        try:
            self.replicas.concatenate(result, rows)
        except RuntimeError as error:
            self._end(failures.encode(failures.Cause.CUT_OFF, self.rank))
            raise GroupError(self._describe(self._failure)) from error

    def _connect(self, new: list[Seat], device: torch.device) -> None:
        settings = {
            "max_tokens": self.max_tokens,
            "transport": self.transport,
            "heap": self._provider.__name__,
            "lanes": self.lanes,
            "node_size": self.node_size,
            "replicated_over of size": self.replicas.size if self.replicas else 1,
            "teams": self.teams.members,
            "device type": device.type,
            "a layer count of": len(self._seats),
        }
        mine = (settings, Reach.of(self.ranks.identity, device), [seat.offer for seat in new])
        all_settings, reaches, offers = zip(*self.ranks.gather(mine), strict=True)
        check_equal("the group", all_settings)
        numbered = enumerate(zip(*offers, strict=True), len(self._seats) - len(new))
        layers = [agree(number, theirs, self.rank, self.teams) for number, theirs in numbered]
        if self._fabric is None:
            self._fabric = self._build_fabric(layers, reaches, device)
        for seat, layer in zip(new, layers, strict=True):
            table = layer.placement.table(self.rank).to(device)
            load = torch.zeros(layer.shape.local_experts, dtype=torch.int64, device=device)
            lanes = self._fabric.connect(layer)
            seat.agreement = layer
            seat.connection = Connection(lanes, layer.token_scale, table, load)

    def _build_fabric(
        self, layers: list[Agreement], reaches: Sequence[Reach], device: torch.device
    ) -> Fabric:
        choice = choose(self.ranks, reaches, self.transport, self._provider, self.node_size)
        self.transport, self.reason = choice[:2]
        _log.info("transport %s: %s", self.transport, self.reason)
        remote = (choice.remote[self.rank], max(map(len, choice.remote)), choice.shares_gpus)
        layout = Layout(self.teams, self.rank, self.capacity, self.lanes, *remote)
        if self.transport == "local":
            return SoloFabric(layout)
        if self.transport == "collective":
            return CollectiveFabric(self.ranks, layout, device, self._describe)
        if self.transport == "padded":
            return PaddedFabric(self.ranks, layers, layout, device, self._describe)
        return PeerFabric(self.ranks, layers, layout, self.timeout, device, choice.heap)

    @torch.inference_mode(False)
    def inputs(self, tokens: int, layer: int | None = None, lane: int = 0) -> Inputs:
        """Views of this rank's buffers for `tokens` tokens, to stage into and pass to a layer.

        Fill them just before that call: any other call on the lane may overwrite them. If the
        layers differ in H or K, `layer` says which one, counted in the order they were built.
        """
        self.warmup()
        tokens = check_integer("the number of tokens", tokens, 0, 2**31)
        try:
            self.check_lane(lane)
            self.check_tokens(tokens)
        except ValueError:
            self.abort(tokens)
            raise
        seats = self._seats
        if layer is not None:
            seats = [seats[check_integer("layer", layer, 0, len(seats) - 1)]]
        seats = [seat for seat in seats if seat.offer.shape.family.tokens.name == "nvfp4"]
        sizes = sorted({(seat.offer.shape.hidden, seat.offer.shape.top_k) for seat in seats})
        if not sizes:
            raise ValueError("no such layer takes NVFP4 tokens; build one of family 'nvfp4' first")
        if len(sizes) > 1:
            raise ValueError(f"the group's layers have (H, K) of {sizes}; say which with layer=")
        assert seats[0].connection is not None and self.device is not None
        transport = seats[0].connection.lanes[lane]
        # The heap has room for a share of replicated tokens only.
        own = (
            transport.inputs if isinstance(transport, PeerTransport) and not self.replicas else None
        )
        return self._lender.lend(own, (*sizes[0], lane), self.device, tokens)

    def has_lent(self, tokens: torch.Tensor) -> bool:
        """Whether these are a view of the memory that `inputs` hands out."""
        return self._lender.has_lent(tokens)

    def check_lane(self, lane: int) -> None:
        check_integer(f"lane, in a group with lanes={self.lanes},", lane, 0, self.lanes - 1)
        if lane in self.busy_lanes:
            raise ValueError(f"lane {lane} has a step in flight; combine it first, or take another")

    def check_tokens(self, tokens: int) -> None:
        if tokens > self.max_tokens:
            raise ValueError(
                f"got {tokens} tokens but max_tokens is {self.max_tokens}; build the group again "
                "with a larger max_tokens, or split the batch"
            )

    def abort(self, tokens: int = 0) -> None:
        """Called by a layer that refuses a call of `tokens` tokens, so that no peer waits."""
        too_many = tokens > self.max_tokens
        cause = failures.Cause.TOO_MANY_TOKENS if too_many else failures.Cause.REFUSED
        self._end(failures.encode(cause, self.rank, tokens))

    def _end(self, failure: int) -> None:
        if self._fabric is None or self._failure:
            return
        self._failure = (earlier := self._fabric.failure(False)) or failure
        if not earlier:
            with self._as_layers_launch():
                self._fabric.abort(failure)

    def _as_layers_launch(self) -> AbstractContextManager[None]:
        """For the group's own barriers, so that they use a kernel which warm-up has compiled."""
        warm = [seat for seat in self._seats if seat.agreement is not None]
        return dependent_launches(all(seat.offer.dependent for seat in warm))

    def raise_if_failed(self, synchronize: bool = False) -> None:
        if self.closed:
            raise GroupError("the group is closed; build a new one, and new layers on it")
        if self._fabric is not None:
            self._failure = self._failure or self._fabric.failure(synchronize)
        if self._failure:
            raise GroupError(self._describe(self._failure))

    def check(self) -> None:
        """Wait for the device, and raise what it recorded. For use after graph replays."""
        self.raise_if_failed(synchronize=True)
        for seat in self._seats:
            if (member := seat.member()) is not None:
                member.check_ids()

    def _describe(self, failure: int) -> str:
        return failures.describe(failure, self.max_tokens, self.timeout)

    def close(self) -> None:
        """Free the heap and the scratch. Every rank calls it; graphs must not be replayed after."""
        if self.busy_lanes and isinstance(self._fabric, PeerFabric):
            self.abort()
        fabric, self._fabric, self.closed = self._fabric, None, True
        self._lender = Lender(self.max_tokens)
        for seat in self._seats:
            seat.connection = None
            if (member := seat.member()) is not None:
                member.forget_buffers()
        if fabric is not None:
            with self._as_layers_launch():
                fabric.close(healthy=not self._failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and isinstance(self._fabric, PeerFabric):
            self.abort()  # the collective transport could only tell ranks that make another call
        self.close()
