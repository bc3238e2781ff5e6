"""The host's view of a group of ranks: all that epmoe asks of torch.distributed."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")


class Ranks:
    def __init__(self, group: dist.ProcessGroup | DeviceMesh | None) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f"the mesh has {group.ndim} dimensions; pass one of them, as in mesh['ep']"
                )
            group = group.get_group()
        elif group is None:
            if not dist.is_initialized():
                raise ValueError(
                    "there is no process group; call torch.distributed.init_process_group() "
                    "first, or build the layer without a group"
                )
            group = dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"got {group!r}; pass a process group that this rank is a member of")
        self.process_group = group
        self.rank, self.size = group.rank(), group.size()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. Collective."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return values

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank its run of `rows`, and return theirs in rank order. Collective."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, self.process_group)
        return result
