"""The end of a step for CPU tensors, in torch. `finalize.py` describes these functions."""

import torch
from torch import Tensor

from epmoe.formats import Norm
from epmoe.kernels.routes import INVALID, NOWHERE, Routes


def _slots(routes: Routes, bad_id: Tensor | None) -> Tensor:
    slots = routes.slots()
    invalid = slots == INVALID.value
    if bad_id is not None and invalid.any():
        bad_id[0] = routes.ids[invalid][0]
    return slots


def _unpadded(routes: Routes) -> Tensor:
    """bool [T, 1]"""
    if routes.padding is None:
        return torch.ones_like(routes.ids[:, :1], dtype=torch.bool)
    return ~routes.padding[:, None]


def finalize(
    rows: Tensor,
    routes: Routes,
    weights: Tensor,
    shared: Tensor | None,
    bad_id: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    indexed: bool,
) -> None:
    slots = _slots(routes, bad_id)
    numbers = slots if indexed else torch.arange(slots.numel(), device="cpu").view_as(slots)
    total = torch.zeros_like(out, dtype=torch.float32)
    for k in range(slots.shape[1]):
        live = slots[:, k] >= 0
        row = rows[numbers[live, k]].float()
        if norm is not None:
            row = row * (norm.weight.float() + norm.center)
            row = row * (row.square().mean(1, keepdim=True) + norm.eps).sqrt().reciprocal()
        total[live] += weights[live, k, None].float() * row
    if shared is not None:
        total += shared.where(_unpadded(routes), 0)
    spoiled = (slots == INVALID.value).any(1, keepdim=True)
    out.copy_(total.masked_fill(spoiled | ~total.isfinite(), torch.nan))


def hand_over(
    rows: Tensor,
    routes: Routes,
    weights: Tensor,
    shared: Tensor | None,
    bad_id: Tensor | None,
    out: Tensor,
    out_weights: Tensor,
    out_index: Tensor,
) -> None:
    slots = _slots(routes, bad_id)
    top_k, hidden = slots.shape[1], rows.shape[1]
    kept = out.view(*out_index.shape, hidden)
    kept[:, :top_k] = rows[: slots.numel()].view(*slots.shape, hidden)
    out_weights[:, :top_k] = weights
    if shared is not None:
        kept[:, top_k], out_weights[:, top_k] = shared, 1
        slots = torch.cat([slots, torch.where(_unpadded(routes), 0, NOWHERE.value)], 1)
    kept[slots == NOWHERE.value], kept[slots == INVALID.value] = 0, torch.nan
    numbers = torch.arange(slots.numel(), device="cpu").view_as(slots)
    out_index.copy_(numbers.masked_fill(slots == NOWHERE.value, NOWHERE.value))
