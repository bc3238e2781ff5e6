"""The router: from tokens to logits, and from logits to experts and their weights."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Self

import torch

from epmoe.errors import check_integer, check_number, check_tensor, check_type, in_memory, lookup
from epmoe.formats import FLOAT_DTYPES
from epmoe.kernels import cpu, routing
from epmoe.kernels.cpu import routing as cpu_routing
from epmoe.kernels.launch import is_compiling, uses_triton
from epmoe.kernels.logits import project
from epmoe.limits import MAX_EXPERTS, MAX_TOP_K

RoutingFunction = Callable[..., tuple[torch.Tensor, torch.Tensor]]

_SIGMOID: dict[str, Any] = {"scoring_func": "sigmoid"}
_RAW: dict[str, Any] = {"renormalize": False}

# The names of vLLM's and FlashInfer's RoutingMethodType, whose numbers disagree.
METHODS: dict[str, dict[str, Any]] = {
    "Default": _RAW,
    "Renormalize": {},
    "DeepSeekV3": _SIGMOID,
    "Llama4": {**_SIGMOID, **_RAW, "apply_router_weight_on_input": True},
    "RenormalizeNaive": {},
    "TopK": {"scoring_func": "identity", **_RAW},
    "SigmoidRenorm": _SIGMOID,
    "MiniMax2": _SIGMOID,
    "Sigmoid": {**_SIGMOID, **_RAW},
    "TopKSigmoid": {**_SIGMOID, **_RAW},
    "LogitBiasSigmoidRenorm": {**_SIGMOID, "select_on_logits": True},
    "LogitBiasSigmoid": {**_SIGMOID, **_RAW, "select_on_logits": True},
    "DeepseekV4": {"scoring_func": "sqrtsoftplus"},
}

_TENSORS = ("weight", "bias", "e_score_correction_bias")
_settings = attrgetter(
    "logit_scale",
    "scoring_func",
    "renormalize",
    "epsilon",
    "num_expert_group",
    "topk_group",
    "select_on_logits",
    "routed_scaling_factor",
)


class Router(torch.nn.Module):
    """Chooses K of E experts for each of T tokens. The default is softmax, renormalized.

    Args:
        weight: [E, H]. Without one, the caller supplies the logits.
        bias: [E], added to the logits, so it changes the weights too.
        logit_scale: multiplies `x @ weight.T`, before `bias` is added.
        scoring_func: "softmax", "sigmoid", "sqrtsoftplus" or "identity".
        renormalize: divide the chosen scores by their sum plus `epsilon`.
        num_expert_group, topk_group: choose only from the best `topk_group` of this many equal
            runs of experts. A group counts for its two best biased scores, or without a selection
            bias for its best score.
        e_score_correction_bias: [E], added to the scores for choosing, and never to a weight.
        select_on_logits: add that bias to the logits instead of the scores.
        routed_scaling_factor: multiplies the weights, last.
        apply_router_weight_on_input: tells the layer to weight an expert's input, not its output.
        custom_routing_function: replaces scoring and choosing. Gets the keywords `hidden_states`,
            `gating_output`, `topk` and `renormalize`, and returns (weights, ids).
    """

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    e_score_correction_bias: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        *,
        bias: torch.Tensor | None = None,
        logit_scale: float = 1.0,
        scoring_func: str = "softmax",
        renormalize: bool = True,
        epsilon: float = 1e-20,
        num_expert_group: int | None = None,
        topk_group: int | None = None,
        e_score_correction_bias: torch.Tensor | None = None,
        select_on_logits: bool = False,
        routed_scaling_factor: float = 1.0,
        apply_router_weight_on_input: bool = False,
        custom_routing_function: RoutingFunction | None = None,
    ) -> None:
        super().__init__()
        lookup("scoring_func", scoring_func, routing.SCORINGS)
        for name in _TENSORS:
            self.register_buffer(name, None)
        self.weight, self.bias, self.e_score_correction_bias = weight, bias, e_score_correction_bias
        if custom_routing_function is not None and not callable(custom_routing_function):
            raise TypeError(
                f"custom_routing_function is {custom_routing_function!r}; pass a function"
            )
        self.logit_scale = check_number("logit_scale", logit_scale)
        self.scoring_func = scoring_func
        self.renormalize = bool(renormalize)
        self.epsilon = check_number("epsilon", epsilon)
        self.num_expert_group = num_expert_group
        self.topk_group = topk_group
        self.select_on_logits = select_on_logits
        self.routed_scaling_factor = check_number("routed_scaling_factor", routed_scaling_factor)
        self.apply_router_weight_on_input = apply_router_weight_on_input
        self.custom_routing_function = custom_routing_function

    def __setattr__(self, name: str, value: Any) -> None:
        """A tensor takes the form that kernels read, also when it replaces another."""
        if name in _TENSORS and value is not None:
            check_type(name, value, torch.Tensor)
            value = value.detach().contiguous().resolve_neg()
            value = value.float() if name == "e_score_correction_bias" else value
        super().__setattr__(name, value)

    @classmethod
    def named(cls, method: str, weight: torch.Tensor | None = None, **arguments: Any) -> Self:
        """One of `METHODS`. The model's groups, selection bias and factor go in `arguments`."""
        return cls(weight, **{**lookup("routing method", method, METHODS), **arguments})

    @property
    def rule(self) -> routing.Rule:
        """The hashable part of `select`'s configuration."""
        return routing.Rule(
            scoring=self.scoring_func,
            renormalize=self.renormalize,
            groups=self.num_expert_group or 1,
            kept_groups=self.topk_group or 1,
            select_on_logits=self.select_on_logits,
            factor=self.routed_scaling_factor,
            epsilon=self.epsilon,
        )

    def fingerprint(self) -> tuple[Any, ...]:
        """Changes when a setting does, or when a tensor is replaced."""
        places = [t if t is None else (t.data_ptr(), t.dtype) for t in self._buffers.values()]
        return (*_settings(self), *places)

    def validate(self, num_experts: int, top_k: int, hidden: int) -> None:
        """Raise unless this router fits a layer of these sizes."""
        self._check_selection(num_experts, top_k, device=None)
        if self.weight is not None:
            self._check_projection(num_experts, hidden, device=None)
        elif self.bias is not None or self.logit_scale != 1:
            unused = f"logit_scale={self.logit_scale}" if self.bias is None else "bias"
            raise ValueError(
                f"the router has {unused} but no weight; pass a weight, or apply it to your logits"
            )

    @torch.no_grad()
    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """x [T, H] -> float32 [T, E]. Only plain torch's bits depend on the batch."""
        if self.weight is None:
            raise ValueError("the router has no weight; give it one, or pass logits or ids")
        check_tensor("x", x, ("T", "H"), FLOAT_DTYPES)
        self._check_projection(len(self.weight), x.shape[1], x.device)
        if uses_triton(x):
            return project(in_memory(x), in_memory(self.weight), self.bias, self.logit_scale)
        return cpu.back_end().project(x, self.weight, self.bias, self.logit_scale)

    @torch.no_grad()
    def select(
        self, logits: torch.Tensor, top_k: int, x: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits [T, E] -> float32 weights and int32 ids [T, K]. Only a custom function gets x."""
        check_tensor("logits", logits, ("T", "E"), FLOAT_DTYPES)
        self._check_selection(logits.shape[1], top_k, logits.device)
        if self.custom_routing_function is not None:
            return self._select_with(self.custom_routing_function, logits, top_k, x)
        if uses_triton(logits):
            return routing.select(in_memory(logits), top_k, self.rule, self.e_score_correction_bias)
        return cpu_routing.select(logits, top_k, self.rule, self.e_score_correction_bias)

    def _select_with(
        self, function: RoutingFunction, logits: torch.Tensor, top_k: int, x: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (len(logits), top_k)
        if is_compiling():  # the logits were never computed
            weights, ids = logits.new_zeros(shape), logits.new_zeros(shape, dtype=torch.int32)
        else:
            result: Any = function(
                hidden_states=x, gating_output=logits, topk=top_k, renormalize=self.renormalize
            )
            parts = result if isinstance(result, tuple | list) else [result]
            if len(parts) != 2 or not all(isinstance(part, torch.Tensor) for part in parts):
                kinds = ", ".join(type(part).__name__ for part in parts)
                raise TypeError(
                    f"custom_routing_function returned ({kinds}); return tensors (weights, ids)"
                )
            weights, ids = parts
        if weights.shape != shape or ids.shape != shape or ids.is_floating_point():
            raise ValueError(
                f"custom_routing_function returned {weights.dtype} {list(weights.shape)} and "
                f"{ids.dtype} {list(ids.shape)}; return weights, then integer ids, of {list(shape)}"
            )
        if weights.device != logits.device or ids.device != logits.device:
            raise ValueError(
                f"custom_routing_function returned tensors on {weights.device} and {ids.device}; "
                f"return them on {logits.device}"
            )
        if ids.dtype != torch.int32:  # an id out of range must not wrap into range
            ids = ids.long().clamp(-(2**31), 2**31 - 1).int()
        weights = weights.float() * self.routed_scaling_factor
        return weights.contiguous(), in_memory(ids.contiguous())

    def _check_buffer(self, name: str, shape: tuple[int, ...], device: torch.device | None) -> None:
        if (tensor := self._buffers[name]) is not None:
            check_tensor(f"the router's {name}", tensor, shape, FLOAT_DTYPES, device)
            # `functional_call` and `.data` pass by `__setattr__`, and a tape could repeat no copy.
            if uses_triton(tensor) and (tensor.is_neg() or not tensor.is_contiguous()):
                raise ValueError(
                    f"the router's {name} is a strided or negated view; assign it to "
                    f"router.{name}, or pass a contiguous copy"
                )

    def _check_projection(self, experts: int, hidden: int, device: torch.device | None) -> None:
        self._check_buffer("weight", (experts, hidden), device)
        self._check_buffer("bias", (experts,), device)

    def _check_selection(self, experts: int, top_k: int, device: torch.device | None) -> None:
        check_integer("num_experts", experts, 1, MAX_EXPERTS)
        check_integer("top_k", top_k, 1, min(experts, MAX_TOP_K))
        self._check_buffer("e_score_correction_bias", (experts,), device)
        for name in ("logit_scale", "epsilon", "routed_scaling_factor"):
            check_number(name, getattr(self, name))  # they may have been set since

        rule, biased = self.rule, self.e_score_correction_bias is not None
        check_integer("num_expert_group", rule.groups, 1, routing.MAX_GROUPS)
        if rule.groups > 1 and not self.topk_group:
            raise ValueError(f"num_expert_group is {rule.groups} but topk_group is unset; set it")
        check_integer("topk_group", rule.kept_groups, 1, rule.groups)
        size, rest = divmod(experts, rule.groups)
        if rest:
            raise ValueError(f"num_expert_group is {rule.groups}; use a divisor of {experts}")
        if rule.kept_groups * size < top_k:
            raise ValueError(
                f"top_k is {top_k} but the kept groups hold {rule.kept_groups * size} experts; "
                "raise topk_group"
            )
        if biased and size == 1 and rule.kept_groups < rule.groups:
            raise ValueError(
                f"num_expert_group={rule.groups} leaves one expert in a group, but with a "
                "selection bias a group counts for its best two; use fewer groups"
            )
        if self.custom_routing_function is not None and (biased or rule.groups > 1):
            raise ValueError(
                "custom_routing_function would ignore e_score_correction_bias and "
                "num_expert_group; apply them inside it, and leave them unset"
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Casting a model must not round the selection bias: 16 bits choose other experts."""
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.e_score_correction_bias = before.to(after.device)
        return self


def select_experts(
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    top_k: int,
    use_grouped_topk: bool,
    renormalize: bool,
    topk_group: int | None = None,
    num_expert_group: int | None = None,
    custom_routing_function: RoutingFunction | None = None,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's function of this name. The bias and the factor count with or without groups."""
    router = Router(
        scoring_func=scoring_func,
        renormalize=renormalize,
        num_expert_group=num_expert_group if use_grouped_topk else None,
        topk_group=topk_group if use_grouped_topk else None,
        e_score_correction_bias=e_score_correction_bias,
        routed_scaling_factor=routed_scaling_factor,
        custom_routing_function=custom_routing_function,
    )
    return router.select(router_logits, top_k, hidden_states)


def grouped_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's function of this name. Zero groups means no grouping."""
    return select_experts(
        hidden_states,
        gating_output,
        topk,
        use_grouped_topk=True,
        renormalize=renormalize,
        topk_group=topk_group,
        num_expert_group=num_expert_group,
        scoring_func=scoring_func,
        routed_scaling_factor=routed_scaling_factor,
        e_score_correction_bias=e_score_correction_bias,
    )
