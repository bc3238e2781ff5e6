"""The layer as callers see it: what it is built from, and the ways to call it."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from epmoe import ops, upkeep
from epmoe.call import Arguments, Result, Tokens, check_call
from epmoe.comm.agreement import LayerOffer
from epmoe.comm.balance import balance
from epmoe.comm.group import ExpertGroup
from epmoe.comm.placement import Slots, check_ids, held_experts
from epmoe.errors import check_integer, check_type
from epmoe.experts import Experts
from epmoe.formats import Norm
from epmoe.gradients import refusing_backward
from epmoe.handle import Handle
from epmoe.kernels.launch import uses_triton
from epmoe.limits import MAX_EXPERTS, MAX_LANES, MAX_TOP_K
from epmoe.loading import load_layer
from epmoe.norm import RMSNorm, check_norm, public_norm
from epmoe.options import Options
from epmoe.pipeline import Pipeline
from epmoe.prepared import Prepared
from epmoe.router import Router
from epmoe.share import Share

Outcome = TypeVar("Outcome")


class MoE(Pipeline):
    """A Mixture-of-Experts layer for inference. Ids are global.

    Args:
        experts: those that this rank holds.
        num_experts, top_k: E and K of the whole layer.
        group: the ranks that hold the others.
        router: how logits choose experts. With a weight, it also makes the logits.
        shared: one expert that every token passes through. `shared_gate` [1, H] multiplies its
            output by sigmoid(x @ shared_gate.T).
        local_expert_offset, expert_map: which ids the experts have: a range's start, or int [E]
            from id to local slot or -1. In a group the default is `group.local_experts(E)`.
            Without one, the output is the partial sum over these experts, with no shared expert.
        input_norm: the whole layer runs on the normalized tokens.
        expert_norm: applied to each routed expert's output, gain first, before it is weighted.
        main_loop: "hopper", "blackwell" or "portable", in place of the one that suits the GPU.
        plan: the most tokens in a GEMM tile, in place of the choice by token count.
        reserved_sms: the GEMMs leave this many SMs to other streams. Implies `enable_pdl=False`.
        enable_pdl: with False, none of the layer's kernels is a dependent launch.
        poison: fill the scratch memory with 0xFF before each call, for debugging.
    """

    shared: "MoE | None"

    def __init__(
        self,
        experts: Experts,
        num_experts: int,
        top_k: int,
        *,
        group: ExpertGroup | None = None,
        router: Router | None = None,
        shared: Experts | None = None,
        shared_gate: Tensor | None = None,
        local_expert_offset: int | None = None,
        expert_map: Tensor | None = None,
        input_norm: RMSNorm | None = None,
        expert_norm: RMSNorm | None = None,
        main_loop: str | None = None,
        plan: int | None = None,
        reserved_sms: int = 0,
        enable_pdl: bool = True,
        poison: bool = False,
    ) -> None:
        super().__init__()
        check_type("experts", experts, Experts)
        check_type("group", group, ExpertGroup, optional=True)
        check_type("router", router, Router, optional=True)
        check_type("shared", shared, Experts, optional=True)
        self.num_experts = num_experts = check_integer("num_experts", num_experts, 1, MAX_EXPERTS)
        self.top_k = top_k = check_integer("top_k", top_k, 1, MAX_TOP_K)
        self.group = group
        if router is not None:
            router.validate(num_experts, top_k, experts.hidden)
            if router.apply_router_weight_on_input and top_k != 1:
                raise ValueError(f"apply_router_weight_on_input needs top_k=1, not {top_k}")
        self.router = Router() if router is None else router
        self._options = Options(main_loop, plan, reserved_sms, enable_pdl, poison)
        before = check_norm("input_norm", input_norm, experts.hidden, experts.device)
        after = check_norm("expert_norm", expert_norm, experts.hidden, experts.device)

        placed = local_expert_offset is not None or expert_map is not None
        self.held = _held(experts, num_experts, group, local_expert_offset, expert_map)
        self.shared = _shared_layer(shared, shared_gate, experts, self._options)
        if placed and group is None:
            self.shared = None
        self._shape = experts.layer_shape(top_k)
        self._bind(experts.as_part(group.part if group else 0), before, after)
        if group is not None:
            description = {
                "activation": experts.activation.name,
                "routing": self.router.rule,
                "a shared expert": self.shared is not None,
                "an input_norm with (eps, gain_center)": before and before[1:],
                "an expert_norm with (eps, gain_center)": after and after[1:],
            }
            has_fallen_back = self.fallback_reason is not None
            own = (self.held, experts.token_scale, self._options.dependent, has_fallen_back)
            offer = LayerOffer(self._shape, num_experts, description, *own)
            self._seat = group.join(offer, experts.device, self)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        layer: int,
        family: str | None = None,
        group: ExpertGroup | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> Self:
        """One layer of a checkpoint folder or hub id, reading only this rank's experts.

        `family` defaults to the checkpoint's own, and `device` to the group's or the current GPU.
        `options` go to the constructor: `main_loop`, `reserved_sms` and the like.
        """
        return cls(**load_layer(model, layer, family, group, device), group=group, **options)

    @property
    def input_norm(self) -> RMSNorm | None:
        return public_norm(self._input_norm)

    @property
    def expert_norm(self) -> RMSNorm | None:
        return public_norm(self._expert_norm)

    @property
    def token_scale(self) -> float | None:
        """The calibrated tensor scale of the tokens: in a group, the largest of any rank."""
        if self.group is None:
            return self.experts.token_scale
        if self._seat.agreement is None:
            raise RuntimeError("the ranks have not agreed on a scale; call group.warmup() first")
        return self._seat.agreement.token_scale

    def forward(
        self,
        x: Tokens,
        router_logits: Tensor | None = None,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        is_padding: Tensor | None = None,
        out: Tensor | None = None,
        do_finalize: bool = True,
        lane: int = 0,
    ) -> Result:
        """x [..., H] -> [..., H], in x's dtype; `Quantized` tokens and staged `Inputs` give bf16.

        Routing comes from `topk_ids` and `topk_weights` [..., K], which are final; or from
        `router_logits` [..., E]; or from the router's weight. Tokens marked in `is_padding` [...]
        are sent nowhere and give zeros. `out` may be x itself. With `do_finalize=False` the result
        is the arguments of `epmoe.finalize`. `lane` says which of the group's buffers it uses.
        """
        given = Arguments(x, router_logits, topk_ids, topk_weights, is_padding, out, do_finalize)
        if torch.compiler.is_compiling():
            with torch.no_grad():
                result = ops.traced_call(self._key, self._turn, self._signature, given, lane)
        else:
            result = self._call(given, lane)
        return refusing_backward(result, given) if torch.is_grad_enabled() else result

    @torch.inference_mode(False)  # its buffers outlive the caller's mode
    @torch.no_grad()
    def prepare(
        self,
        x: Tokens,
        router_logits: Tensor | None = None,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        is_padding: Tensor | None = None,
        out: Tensor | None = None,
        do_finalize: bool = True,
        lane: int = 0,
    ) -> Prepared:
        """Check and compile a call of `forward`, and allocate its output. `launch()` runs it."""
        given = Arguments(x, router_logits, topk_ids, topk_weights, is_padding, out, do_finalize)
        return self._accept(given, lane, partial(Prepared, self, given))

    @torch.no_grad()
    def dispatch(
        self,
        x: Tokens,
        router_logits: Tensor | None = None,
        *,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        is_padding: Tensor | None = None,
        out: Tensor | None = None,
        do_finalize: bool = True,
        lane: int = 0,
    ) -> Handle:
        """The first part of `forward`: send the tokens, and wait for no rank.

        Until `combine`, the lane is busy and the arguments must stay as they are.
        """
        given = Arguments(x, router_logits, topk_ids, topk_weights, is_padding, out, do_finalize)
        return self._accept(given, lane, partial(Handle, self))

    def combine(self, handle: Handle) -> Result:
        """The rest of `forward`. It calls `handle.run_experts()` first, if you have not."""
        check_type("handle", handle, Handle)
        return handle.finish(self)

    def _bind(self, experts: Experts, input_norm: Norm | None, expert_norm: Norm | None) -> None:
        super()._bind(experts, input_norm, expert_norm)
        self._key, self._turn = ops.register(self, experts.device)

    def _call(self, given: Arguments, lane: int) -> Result:
        """`forward`, as a compiled graph runs it too."""
        group, outline, result = self.group, None, None
        if group is None:
            check_integer("lane", lane, 0, MAX_LANES - 1)
            outline = given.outline()
            result = self._launcher.repeat(given, outline, (self._settings(), lane))
        elif group.replicas is None and self._seat.connection is not None:
            with self._guarded():
                group.check_lane(lane)
                outline = given.outline()
                result = self._launcher.repeat(given, outline, (self._settings(), lane))
        if result is not None:
            return result
        with torch.no_grad():
            return self._accept(given, lane, partial(self._launch, outline))

    def _accept(
        self, given: Arguments, lane: int, then: Callable[[Share, int], Outcome]
    ) -> Outcome:
        """Check a call and go on with it. If either fails, no peer is left waiting."""
        group = self.group
        if group is None:
            check_integer("lane", lane, 0, MAX_LANES - 1)
            return then(Share(*check_call(self._signature, given), None), lane)
        group.ready(self._seat)
        tokens = 0
        try:
            call, result = check_call(self._signature, given)
            group.check_tokens(tokens := call.out.shape[0])
            group.check_lane(lane)
            return then(Share(call, result, group), lane)
        except BaseException:
            group.abort(tokens)
            raise

    def _launch(self, outline: Hashable | None, share: Share, lane: int) -> Result:
        call = share.call
        # A transport checks where the group's own inputs start, and a tape would skip that.
        is_lent = call.tokens.packed and self.group and self.group.has_lent(call.tokens.data)
        settings = None if is_lent else self._settings()
        self._launcher(partial(self._run, lane=lane), call, settings and (settings, lane), outline)
        return share.deliver()

    def expert_load(self, reset: bool = False) -> Tensor:
        """int64 [E] on the CPU: the routes that each expert has served anywhere. Collective."""
        return upkeep.expert_load(self, reset)

    @property
    def placement(self) -> list[list[int]]:
        """The id in each slot of each rank, or with `split_over` of each team."""
        return [list(ids) for ids in upkeep.placement(self).held]

    def move_experts(self, placement: Slots) -> None:
        """Rearrange the weights in place. Collective. Graphs stay valid and no output changes."""
        upkeep.move_experts(self, placement)

    def rebalance(self) -> None:
        """Move experts to where `epmoe.balance` puts them for the counted load. Collective."""
        load, current = self.expert_load(), self.placement
        self.move_experts(balance(load, [len(ids) for ids in current], current))

    def update_experts(self, experts: Experts, ids: Sequence[int] | Tensor | None = None) -> None:
        """Overwrite this rank's copies of the experts `ids`, by default those in `held`."""
        upkeep.update_experts(self, experts, self.held if ids is None else ids)

    def check(self) -> None:
        """Wait for the device, and raise what it recorded. For use after graph replays."""
        if self.group is not None:
            self.group.raise_if_failed(synchronize=True)
        self.check_ids()

    @property
    def kernels(self) -> str:
        """Which GEMM runs: "hopper", "blackwell", "portable", or "torch" for the CPU back end."""
        return self._compute.main_loop.name if uses_triton(self.experts.fc1.words) else "torch"

    def extra_repr(self) -> str:
        return f"{self.experts}, num_experts={self.num_experts}, top_k={self.top_k}"


def _held(
    experts: Experts,
    num_experts: int,
    group: ExpertGroup | None,
    offset: int | None,
    expert_map: Tensor | None,
) -> tuple[int, ...]:
    """The id in each slot."""
    moved = () if experts.moved.is_meta else tuple(id for id in experts.moved.tolist() if id >= 0)
    if offset is not None or expert_map is not None:
        held = held_experts(experts.count, num_experts, offset, expert_map)
    elif moved and group is not None:
        held = check_ids("the moved experts", moved, num_experts)
    else:
        held = tuple(range(num_experts) if group is None else group.local_experts(num_experts))
    if experts.count != len(held):
        raise ValueError(
            f"got {experts.count} experts but this rank's share of {num_experts} is "
            f"{len(held)}; pass those, or say which these are with local_expert_offset"
        )
    if moved and moved != held:
        raise ValueError(
            f"these experts have been moved, and are now {list(moved)}; say so with expert_map, "
            "or in a group pass neither that nor local_expert_offset"
        )
    return held


def _shared_layer(
    shared: Experts | None, gate: Tensor | None, routed: Experts, options: Options
) -> MoE | None:
    if shared is None:
        if gate is not None:
            raise ValueError("got shared_gate without shared; pass the shared expert too")
        return None
    if (shared.count, shared.hidden, shared.device) != (1, routed.hidden, routed.device):
        raise ValueError(
            f"shared is {shared}; pass one expert, as wide as all shared experts together, with "
            f"H={routed.hidden} and on {routed.device}"
        )
    router = None if gate is None else Router(gate, scoring_func="sigmoid", renormalize=False)
    return MoE(shared, 1, 1, router=router, **asdict(options))
