"""The sizes of a layer, and the scratch memory that one call of its experts needs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from epmoe.formats import Family, Rows
from epmoe.formats.tensors import Allocator
from epmoe.kernels.plan import Plan


@dataclass(frozen=True)
class LayerShape:
    family: Family
    hidden: int
    intermediate: int
    top_k: int
    local_experts: int
    calibrated: bool


class Workspace(NamedTuple):
    """Rows are bf16. Where the GEMM takes a narrower format, that is laid over them."""

    plan: Plan
    tokens: Rows | None  # what FC1 reads, unless that is the rows as they came
    middle: Rows  # FC1's output, a row for each place

    @classmethod
    def allocate(
        cls, shape: LayerShape, rows: int, converts: bool, empty: Allocator
    ) -> "Workspace":
        """For the worst case, in which every route of every row leads here."""

        def operand(count: int, width: int, scaled: bool) -> Rows:
            count = max(count, 2)  # kernels are compiled for a stride, which fewer rows do not show
            row_scales = empty((count,), torch.float32) if scaled else None
            data = empty((count, max(width, 32)), torch.bfloat16)  # a woven row has 64 bytes
            return Rows(data[:, :width], None, row_scales)

        routes, family = rows * shape.top_k, shape.family
        return cls(
            Plan.allocate(routes, shape.local_experts, empty),
            operand(rows, shape.hidden, family.tokens.tensor_scaled) if converts else None,
            operand(
                routes,
                shape.intermediate,
                family.intermediate.tensor_scaled and not shape.calibrated,
            ),
        )


def allocator(device: torch.device) -> Allocator:
    """Memory for one call, from torch's caching allocator."""
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)
