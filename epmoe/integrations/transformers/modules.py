"""Modules that stand in for transformers' own, and are called as those are."""

from typing import Any

import torch
from torch import Tensor, nn

from epmoe import MoE


class StandIn(nn.Module):
    """Calls its layer once in each forward pass."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe


class RoutedExperts(StandIn):
    """For a block's `experts`. The block keeps its router and its shared expert."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.moe(hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights)


class FusedForward:
    """For the `forward` of a block whose layer can route as `gate` does, in far fewer launches.

    A hook may change what the router or the experts get or give, so with one the block runs as is.
    """

    def __init__(self, block: Any, gate: Any) -> None:
        self._block, self._gate, self._moe = block, gate, block.experts.moe
        self._experts, self._router = block.experts, self._moe.router

    def __call__(self, hidden_states: Tensor) -> Tensor:
        gate, experts = self._gate, self._experts
        if experts._forward_hooks or experts._forward_pre_hooks or gate._forward_pre_hooks:
            return type(self._block).forward(self._block, hidden_states)
        if gate._forward_hooks:
            if not all(map(_only_records, gate._forward_hooks.values())):
                return type(self._block).forward(self._block, hidden_states)
            gate(hidden_states.flatten(0, -2))
        if not torch.compiler.is_compiling():
            weight = gate._parameters["weight"]
            if weight.data_ptr() != self._router._buffers["weight"].data_ptr():  # cast or replaced
                self._router.weight = weight.detach().contiguous()
            if torch.is_grad_enabled() and weight.requires_grad:  # so that backward is refused
                hidden_states = hidden_states.detach().requires_grad_()
        return self._moe(hidden_states)


def _only_records(hook: object) -> bool:
    """transformers adds such hooks for `output_router_logits` and the like, and leaves them."""
    return getattr(hook, "__name__", None) == "output_capturing_hook"


class Llama4Block(StandIn):
    """For Llama 4's block, which weights an expert's input. So each route is a token to `moe`."""

    def __init__(self, moe: MoE, block: Any) -> None:
        super().__init__(moe)
        self.router, self.shared_expert, self.top_k = block.router, block.shared_expert, block.top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = (part[..., None] for part in scores.topk(self.top_k))  # [T, K, 1]
        routed = self.moe(x[:, None] * weights, topk_ids=ids, topk_weights=torch.ones_like(weights))
        return self.shared_expert(x) + routed.sum(1), logits


class WholeBlock(StandIn):
    """For a block with its router and its shared expert."""

    # These return the router's output too, which their decoder layers drop.
    _PAIRS = ("GptOssMLP", "Llama4TextMoe")

    def __init__(self, moe: MoE, block: nn.Module) -> None:
        super().__init__(moe)
        self._returns_pair = type(block).__name__ in self._PAIRS

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None
    ) -> Tensor | tuple[Tensor, None]:
        """DeepSeek-V4 passes `input_ids`, for hash routing. Layers that need them are refused."""
        y = self.moe(hidden_states)
        return (y, None) if self._returns_pair else y
