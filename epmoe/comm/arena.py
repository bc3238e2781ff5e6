"""Carving tensors out of one run of bytes, the same way on every rank."""

import math

import torch
from torch import Tensor

ALIGNMENT = 256


class Arena:
    """An `Allocator` that hands out consecutive pieces of `memory`, or only counts without it."""

    def __init__(self, memory: Tensor | None = None) -> None:
        self.memory, self.used = memory, 0

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += -(-size // ALIGNMENT) * ALIGNMENT
        if self.memory is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return self.memory[start : start + size].view(dtype).view(shape)
