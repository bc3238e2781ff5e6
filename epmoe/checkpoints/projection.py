"""Where one expert's matrix lies: in tensors of its own, or in a slice of stacked ones."""

from dataclasses import dataclass

import torch

from epmoe.checkpoints.files import Tensors
from epmoe.checkpoints.shard import Shape


@dataclass(frozen=True)
class Projection:
    """Logically [rows, columns]. Its tensors are called `name` plus a suffix."""

    tensors: Tensors
    name: str
    rows: int
    columns: int
    stack: Shape  # (E,) if the tensors hold all experts, else ()
    index: int | None  # into that stack
    transposed: bool
    half: int | None = None  # if it is gate and up together: whose scalars are meant

    def stored_shape(self, *sides: int) -> Shape:
        return (*self.stack, *(reversed(sides) if self.transposed else sides))

    def read(self, suffix: str, *sides: int, floats: bool = False) -> torch.Tensor:
        """This expert's part of a tensor, as a view of shape `sides` whatever the orientation."""
        read = self.tensors.read_weights if floats else self.tensors.read
        part = read(self.name + suffix, self.stored_shape(*sides), self.index)
        return part.t() if self.transposed else part

    def has_scalar(self, suffix: str) -> bool:
        return self.tensors.shape(self.name + suffix) in ((), (1,), self.stack)

    def scalar(self, suffix: str) -> torch.Tensor:
        """Float32 []. A stack has one number for each expert, or one for all.

        Gate and up together may also have one each.
        """
        name, pairs = self.name + suffix, (*self.stack, 2)
        if self.half is not None and self.tensors.shape(name) == pairs:
            return self.tensors.read_floats(name, pairs, self.index).float()[self.half]
        shape = self.tensors.shape(name) if self.has_scalar(suffix) else self.stack
        index = self.index if shape == self.stack else None
        return self.tensors.read_floats(name, shape, index).float().reshape(())
