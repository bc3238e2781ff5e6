"""Which rank holds which expert, and in which of its slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.errors import check_integer, check_tensor
from epmoe.kernels.routes import ID_DTYPES, NOWHERE
from epmoe.limits import MAX_EXPERTS


def even_share(num_experts: int, rank: int, size: int) -> range:
    """Consecutive ranges, the first `num_experts mod size` of them one longer."""
    each, extra = divmod(num_experts, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def held_experts(
    count: int, num_experts: int, offset: int | None, expert_map: Tensor | None
) -> tuple[int, ...]:
    """The global id in each local slot, from a range's start or from a map of ids to slots."""
    if expert_map is None:
        if count > num_experts:
            raise ValueError(f"got {count} experts but num_experts is {num_experts}; raise it")
        assert offset is not None
        offset = check_integer(
            f"local_expert_offset, for {count} experts,", offset, 0, num_experts - count
        )
        return tuple(range(offset, offset + count))
    if offset is not None:
        raise ValueError("got both local_expert_offset and expert_map; pass one of them")
    check_tensor("expert_map", expert_map, (num_experts,), ID_DTYPES)
    pairs = sorted((slot, id) for id, slot in enumerate(expert_map.tolist()) if slot != -1)
    if [slot for slot, _ in pairs] != list(range(count)):
        raise ValueError(
            f"expert_map names the slots {[slot for slot, _ in pairs]}; name each of the "
            f"{count} local experts once, and give every other id -1"
        )
    return tuple(id for _, id in pairs)


@dataclass(frozen=True)
class Placement:
    num_experts: int
    held: Sequence[Sequence[int]]  # for each rank, the id in each of its slots

    def table(self, device: torch.device) -> Tensor | None:
        """int32 [E]: rank * MAX_EXPERTS + slot, or NOWHERE. None if that is each id itself."""
        entries = [NOWHERE.value] * self.num_experts
        for rank, ids in enumerate(self.held):
            for slot, id in enumerate(ids):
                entries[id] = rank * MAX_EXPERTS + slot
        if entries == list(range(self.num_experts)):
            return None
        return torch.tensor(entries, dtype=torch.int32, device=device)

    def check_complete(self) -> None:
        owners: list[list[int]] = [[] for _ in range(self.num_experts)]
        for rank, ids in enumerate(self.held):
            for id in ids:
                owners[id].append(rank)
        for id, ranks in enumerate(owners):
            if len(ranks) != 1:
                raise ValueError(
                    f"expert {id} is held by {f'the ranks {ranks}' if ranks else 'no rank'}; give "
                    "each expert to exactly one, as group.local_experts(num_experts) does"
                )
