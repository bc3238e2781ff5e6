"""What ranks tell each other at warm-up, and what they all conclude from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from epmoe.comm.fabric import Agreement
from epmoe.comm.placement import Placement
from epmoe.comm.teams import Teams
from epmoe.kernels.workspace import LayerShape


@dataclass(frozen=True)
class LayerOffer:
    """One rank's part of a layer."""

    shape: LayerShape
    num_experts: int
    description: dict[str, Any]  # all else that shapes the output
    held: tuple[int, ...]
    token_scale: float | None
    dependent: bool = True  # whether its launches are; ranks may differ in this
    has_fallen_back: bool = False  # to the portable kernels; then all ranks do

    def settings(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        return {
            "family": self.shape.family.name,
            "hidden size": self.shape.hidden,
            "top_k": self.shape.top_k,
            "num_experts": self.num_experts,
            **self.description,
        }


def check_equal(
    subject: str, settings: Sequence[dict[str, Any]], among: Sequence[int] | None = None
) -> None:
    """`settings` are those of all ranks."""
    ranks = range(len(settings)) if among is None else among
    for rank in ranks:
        for name in settings[ranks[0]] | settings[rank]:
            first, theirs = settings[ranks[0]].get(name), settings[rank].get(name)
            if theirs != first:
                raise ValueError(
                    f"{subject} has {name} {first!r} on rank {ranks[0]} but {theirs!r} on rank "
                    f"{rank}; build it alike on these ranks"
                )


def agree(number: int, offers: Sequence[LayerOffer], rank: int, teams: Teams) -> Agreement:
    """Every rank reaches the same verdict from the same offers, so all raise or none does."""
    subject, widths = f"layer {number}", [offer.shape.intermediate for offer in offers]
    check_equal(subject, [offer.settings() for offer in offers])
    for same_part in zip(*teams.members, strict=True):
        check_equal(subject, [{"expert width": width} for width in widths], same_part)
    held = [{"the experts": offer.held} for offer in offers]
    for team in teams.members:
        check_equal(subject, held, team)
    placement = Placement(offers[0].num_experts, [offers[team[0]].held for team in teams.members])
    placement.check_complete()
    scales = [offer.token_scale for offer in offers if offer.held]
    calibrated = [scale for scale in scales if scale is not None]
    if calibrated and len(calibrated) != len(scales):
        raise ValueError(
            f"layer {number} has input scales on some ranks only; give all ranks theirs"
        )
    shape = replace(offers[rank].shape, calibrated=bool(calibrated))
    most = max(len(offer.held) for offer in offers)
    largest = replace(shape, local_experts=most, intermediate=max(widths))
    fallen = next((at for at, offer in enumerate(offers) if offer.has_fallen_back), None)
    # A token is quantized once, for all experts, so its scale must cover the largest of theirs.
    return Agreement(number, shape, largest, placement, max(calibrated, default=None), fallen)
