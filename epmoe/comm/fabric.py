"""What a group's layers share: the memory and the failure state behind their transports."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from epmoe.comm.placement import Placement
from epmoe.comm.teams import Teams
from epmoe.comm.transport import Transport
from epmoe.kernels.workspace import LayerShape


@dataclass(frozen=True)
class Layout:
    """All that sizes a rank's buffers, besides its layers."""

    teams: Teams
    rank: int
    capacity: int  # the most tokens that one rank sends
    lanes: int = 1
    remote: tuple[int, ...] = ()  # the ranks that this one reaches by puts
    most_remote: int = 0  # how many of those any rank has
    shares_gpus: bool = False

    @property
    def has_gpu_to_itself(self) -> bool:
        """Whether no other rank or lane needs this GPU while a step waits."""
        return self.lanes == 1 and not self.shares_gpus

    @property
    def size(self) -> int:
        return len(self.teams.places)

    @property
    def part(self) -> int:
        return self.teams.places[self.rank][1]


@dataclass(frozen=True)
class Agreement:
    """One layer, as all ranks have confirmed it."""

    number: int
    shape: LayerShape
    largest: LayerShape  # with the most experts and the widest part of any rank
    placement: Placement
    token_scale: float | None
    fallen_back: int | None = None  # the first rank whose kernels are broken

    def expected(self, layout: Layout, tokens: int) -> int:
        """How many routes will lead here, if peers have as many tokens. An idle rank fears most."""
        sent = layout.size * (tokens or layout.capacity) * self.shape.top_k
        return sent * self.shape.local_experts // self._slots

    @cached_property
    def _slots(self) -> int:
        return sum(map(len, self.placement.held))

    def check_fits(self, names: Sequence[str], needed: Sequence[int], held: Sequence[int]) -> None:
        for name, wanted, size in zip(names, needed, held, strict=True):
            if wanted > size:
                raise ValueError(
                    f"layer {self.number} needs {wanted} bytes of {name} but the group has "
                    f"allocated {size}; build all layers before the first call or warmup()"
                )


class Fabric(Protocol):
    def connect(self, layer: Agreement) -> Sequence[Transport]:
        """One for each lane."""

    def failure(self, synchronize: bool) -> int:
        """The failure word, or 0. Unless it may synchronize, it can be some calls behind."""

    def abort(self, failure: int) -> None:
        """In place of this rank's next step, end every rank's."""

    def close(self, healthy: bool) -> None: ...
