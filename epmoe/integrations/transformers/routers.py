"""Finds the blocks that are only a softmax router and its experts, by what they compute."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from epmoe import Router

_TOKENS = 16


def plain_router(block: Any, top_k: int) -> tuple[nn.Module, Router] | None:
    """The block's router module, and a `Router` on its weight with which `MoE` is the block."""
    others = {name: module for name, module in block.named_children() if name != "experts"}
    # A forward that was set on a module is bound to it, so the probe's copies would not use it.
    if len(others) != 1 or any("forward" in vars(each) for each in (block, *others.values())):
        return None
    ((name, gate),) = others.items()
    held = [key for key in block.state_dict() if not key.startswith("experts.")]
    if held != [f"{name}.weight"] or "weight" not in gate._parameters or gate.weight.dim() != 2:
        return None

    generator = torch.Generator().manual_seed(0)
    count, hidden = gate.weight.shape
    weight, x = (
        torch.randn(rows, hidden, generator=generator, dtype=torch.float32, device="cpu")
        for rows in (count, _TOKENS)
    )
    weight *= 2 * hidden**-0.5
    got = _routes(block, name, weight, x)
    for renormalize in (True, False) if got is not None else ():
        scores = (x @ weight.T).softmax(-1)
        weights, ids = scores.topk(top_k)
        weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
        if torch.allclose(got, _by_id(ids, weights, count), rtol=1e-4, atol=0):  # type: ignore[arg-type]
            return gate, Router(gate.weight, renormalize=renormalize)
    return None


def _by_id(ids: Tensor, weights: Tensor, count: int) -> Tensor:
    return weights.new_zeros(len(ids), count).scatter_add(1, ids, weights)


@torch.no_grad()
def _routes(block: Any, name: str, weight: Tensor, x: Tensor) -> Tensor | None:
    """[T, E]: how the block weights experts, if it passes them x and returns what they give."""
    routes = []

    def experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routes.append(_by_id(top_k_index, top_k_weights, len(weight)))
        return hidden_states * 3

    # Copies, so that the model is not touched and none of its hooks sees the probe.
    twin, gate = copy(block), copy(block.get_submodule(name))
    gate._parameters = {"weight": weight}
    twin._modules = {name: gate.forward, "experts": experts}
    try:
        y = twin.forward(x[None].clone())
    except Exception:  # it is called in another way, and stays as it is
        return None
    is_plain = isinstance(y, Tensor) and len(routes) == 1 and torch.equal(y, 3 * x[None])
    return routes[0] if is_plain else None
