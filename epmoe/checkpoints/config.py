"""Turns config.json into the sizes, routing and activation of an MoE layer."""

import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from epmoe.checkpoints.files import CONFIG, Files
from epmoe.checkpoints.models import ALIASES, MODELS, PLAIN, WRAPPERS

_GATED = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_UNGATED = {"relu2": "relu2_no_mul"}
_FLOAT32 = torch.finfo(torch.float32)


class Config:
    """The text model's config. Each value is checked as it is used."""

    def __init__(self, files: Files) -> None:
        self._source = f"{CONFIG} of {files.name}"
        self.content = self._stated = files.json(CONFIG)
        self._defaults: dict[str, Any] = {}
        self.model_type = self._choice("model_type", sorted(MODELS | WRAPPERS))
        if self.model_type in WRAPPERS:
            if not isinstance(text := self._get("text_config"), dict):
                self._refuse("text_config", "an object")
            self._stated = {"model_type": WRAPPERS[self.model_type]} | text
            self.model_type = self._choice("model_type", MODELS)

        self.model = MODELS[self.model_type]
        self._defaults = PLAIN | self.model.fixed | self.model.defaults
        for key, value in (PLAIN | self.model.fixed).items():
            if key in self.model.options:
                continue
            if self._get(key) not in (value, None):
                self._refuse(key, f"{value!r}, the only value that {self.model_type} supports")
            spellings = _spellings(key)
            self._stated = {k: v for k, v in self._stated.items() if k not in spellings}

        latent = self.model.latent_key
        size_key = latent if latent and self._get(latent) is not None else "hidden_size"
        self.is_latent = size_key == latent
        self.hidden = self._integer(size_key)  # as the experts see it
        self.intermediate = self._integer(self.model.width_key)
        self.num_experts = self._integer("num_experts")
        self.top_k = self._integer("num_experts_per_tok", most=self.num_experts)

    def check_depth(self, stored: int) -> None:
        """Raises if it states more layers than the checkpoint has."""
        if self._get("num_hidden_layers") is not None:
            self._integer("num_hidden_layers", most=stored)

    def shared_width(self) -> int:
        """The width of all shared experts side by side; 0 without any."""
        key = self.model.shared_key
        if key is None:
            return 0
        return self._integer(key, least=0) * (self.intermediate if key == "n_shared_experts" else 1)

    def activation(self, layer: int, shared: bool) -> tuple[str, float | None]:
        """The activation of the layer's routed or shared experts, and its limit."""
        limit = self._limit("swiglu_limits_shared" if shared else "swiglu_limits", layer)
        if limit is not None:
            return self.model.limited_activation, limit
        is_gated = all(naming.experts.gate is not None for naming in self.model.namings)
        known = _GATED if is_gated else _UNGATED
        return known[self._choice("hidden_act", known)], None

    def routing(self) -> dict[str, Any]:
        """The arguments of `Router` that are not tensors."""
        if not isinstance(renormalize := self._get("norm_topk_prob"), bool):
            self._refuse("norm_topk_prob", "true or false")
        return {
            "scoring_func": self._choice("scoring_func", ("softmax", "sigmoid", "sqrtsoftplus")),
            "renormalize": renormalize,
            "routed_scaling_factor": self._positive("routed_scaling_factor"),
            **self._groups(),
        }

    def _limit(self, per_layer_key: str, layer: int) -> float | None:
        """The model's own limit, or this layer's entry in a list of them."""
        if self._defaults["swiglu_limit"] is not None:
            return self._positive("swiglu_limit")
        limits = self._get(per_layer_key)
        if limits is None or limits == []:
            return None
        if isinstance(limits, list) and layer < len(limits):
            if limits[layer] in (0, None):
                return None
            if _is_positive(limits[layer]):
                return float(limits[layer])
        self._refuse(per_layer_key, f"a list whose entry {layer} is a positive number, or 0")

    def _groups(self) -> dict[str, int]:
        if (
            not self.model.selection_bias
            and self._choice("topk_method", ("greedy", "group_limited_greedy")) == "greedy"
        ):
            return {}
        groups = self._integer("n_group")
        size, left_over = divmod(self.num_experts, groups)
        if left_over:
            self._refuse("n_group", f"a divisor of the {self.num_experts} experts")
        # The kept groups must hold at least K experts.
        kept = self._integer("topk_group", least=-(-self.top_k // size), most=groups)
        return {"num_expert_group": groups, "topk_group": kept} if kept < groups else {}

    def _integer(self, key: str, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self._get(key)
        if type(value) is not int or not least <= value <= most:
            self._refuse(key, f"an integer from {least} to {most}")
        return value

    def _positive(self, key: str) -> float:
        if not _is_positive(value := self._get(key)):
            self._refuse(key, "a positive, finite number")
        return float(value)

    def _choice(self, key: str, choices: Collection[str]) -> str:
        value = self._get(key)
        if not isinstance(value, str) or value not in choices:
            self._refuse(key, f"one of {', '.join(choices)}")
        return value

    def _get(self, key: str) -> Any:
        values = list(self._given(key).values())
        if any(value != values[0] for value in values[1:]):
            self._refuse(key, "them to agree")
        return values[0] if values else self._defaults.get(key)

    def _given(self, key: str) -> dict[str, Any]:
        return {name: self._stated[name] for name in _spellings(key) if name in self._stated}

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        given = " and ".join(f"{k} = {reprlib.repr(v)}" for k, v in self._given(key).items())
        raise ValueError(f"{self._source} has {given or f'no {key}'}; epmoe needs {wanted}")


def _spellings(key: str) -> tuple[str, ...]:
    return (key, *ALIASES.get(key, ()))


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _FLOAT32.tiny <= value <= _FLOAT32.max
