"""This rank's experts, quantized and packed once for the kernels."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from epmoe import fallback
from epmoe.checkpoints.validity import Names, check_finite, valid
from epmoe.compute import Compute, find_packing
from epmoe.errors import check_number, check_tensor, check_type, check_width, lookup
from epmoe.formats import (
    ACTIVATIONS,
    BF16,
    FAMILIES,
    FLOAT_DTYPES,
    FORMATS,
    NVFP4,
    Activation,
    Expert,
    Family,
    Weight,
)
from epmoe.formats.tensors import Biases
from epmoe.kernels.launch import resolve_device
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.workspace import LayerShape
from epmoe.masked import Masked
from epmoe.options import Options
from epmoe.staging.quantized import Quantized
from epmoe.weights import checked, converted, for_each, logical_shape, positive

Limit = float | Sequence[float] | Tensor | None


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """E_local experts: y = down(activation(gate(x), up(x))). Build them with a `from_` method."""

    family: Family
    fc1: Matrices
    fc2: Matrices
    moved: Tensor  # int64 [E_local]: the id in each slot once a layer has moved experts; else -1
    token_scale: float | None = None  # calibrated; None gives each token its own

    @classmethod
    def from_dense(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        family: str = "nvfp4",
        *,
        activation: str = "silu",
        limit: Limit = None,
        biases: Biases | None = None,
    ) -> "Experts":
        """From floats: gate and up [E_local, I, H], down [E_local, H, I].

        `gate` is None for an activation without one. `limit` is a number or one for each expert.
        `biases` are ([E_local, I], [E_local, I], [E_local, H]), and any of them may be None.
        The experts live on `up`'s device.
        """
        check = partial(check_tensor, dtypes=FLOAT_DTYPES, if_quantized="call from_quantized")
        check("up", up, ("E_local", "I", "H"))
        count, intermediate, hidden = up.shape
        if gate is not None:
            check("gate", gate, tuple(up.shape), device=up.device)
        check("down", down, (count, hidden, intermediate), device=up.device)
        weights = (None if gate is None else Weight(gate), Weight(up), Weight(down))
        shape = (count, intermediate, hidden)
        each = _unstack(weights, biases, "bf16", shape)
        return cls.from_each(each, shape, family, up.device, activation=activation, limit=limit)

    @classmethod
    def from_quantized(
        cls,
        gate: Weight | None,
        up: Weight,
        down: Weight,
        family: str = "nvfp4",
        *,
        activation: str = "silu",
        limit: Limit = None,
        biases: Biases | None = None,
        weight_format: str | None = None,
    ) -> "Experts":
        """From `Weight`s with a leading dimension E_local. Otherwise as `from_dense`.

        They are in the format of the family's weights, or NVFP4 if that is bf16, unless
        `weight_format` names another.
        """
        own = lookup("family", family, FAMILIES).weights
        quantized = {name: fmt for name, fmt in FORMATS.items() if fmt.quantized}
        default = NVFP4 if own == BF16 else own
        fmt = lookup("weight_format", weight_format or default.name, quantized)
        count, intermediate, hidden = shape = logical_shape(up, fmt)
        device = up.data.device
        gate = None if gate is None else checked("gate", gate, fmt, shape, device)
        up = checked("up", up, fmt, shape, device)
        down = checked("down", down, fmt, (count, hidden, intermediate), device)
        each = _unstack((gate, up, down), biases, fmt.name, shape)
        experts = cls.from_each(each, shape, family, device, activation=activation, limit=limit)
        named = {"gate": gate, "up": up, "down": down}
        scales = {name: weight.input_scale for name, weight in named.items() if weight is not None}
        has_scales = count and any(scale is not None for scale in scales.values())
        if not (has_scales and experts.family.takes_scales_of(fmt.name)):
            return experts
        *token_scales, down_scales = (_input_scale(*pair, count) for pair in scales.items())
        return experts.calibrated(float(torch.stack(token_scales).max()), down_scales)

    @classmethod
    @torch.no_grad()
    def from_each(
        cls,
        each: Iterable[Expert],
        shape: tuple[int, int, int],
        family: str,
        device: torch.device,
        *,
        activation: str = "silu",
        limit: Limit = None,
        columns: slice = slice(None),
    ) -> "Experts":
        """From experts that arrive one at a time, on any device. `shape` is (E_local, I, H).

        Only `columns` of I are kept, with the values that the whole matrices would have.
        """
        chosen = lookup("family", family, FAMILIES)
        function = lookup("activation", activation, ACTIVATIONS)
        count, whole, hidden = shape
        check_width("the hidden size H", hidden)
        check_width("the expert width I", whole)
        intermediate = len(range(whole)[columns])
        limits = _limits(limit, function, count, device)
        packing = find_packing(None, chosen, device)
        fc1 = Matrices.allocate(packing, (count, 1 + function.gated, intermediate, hidden), device)
        fc2 = Matrices.allocate(packing, (count, 1, hidden, intermediate), device)
        slots = itertools.count()  # enumerate would hold each expert while the next is read
        for expert in each:
            if (expert.gate is not None) != function.gated:
                remedy = "pass one" if function.gated else "pass gate=None"
                has = "has a gate" if function.gated else "has no gate"
                raise ValueError(f"the activation {activation!r} {has}; {remedy}")
            fc1, fc2 = _with_expert(fc1, fc2, next(slots), expert, chosen, columns)
            del expert
        if chosen.intermediate.quantized and not chosen.rounds_twice(calibrated=False):
            fc1 = replace(fc1, out_format=chosen.intermediate)
        unmoved = torch.full((count,), -1, device=device)
        return cls(chosen, replace(fc1, activation=function, limits=limits), fc2, unmoved)

    def calibrated(self, token_scale: float, down_scales: Tensor) -> "Experts":
        """With fixed tensor scales for the tokens and for each expert's FC1 output, [E_local]."""
        if not self.family.calibrated:
            others = " or ".join(repr(name) for name, each in FAMILIES.items() if each.calibrated)
            raise ValueError(f"family {self.family.name!r} takes no input scales; use {others}")
        token_scale = float(np.float32(check_number("token_scale", token_scale, "positive")))
        scales = positive("down_scales", for_each("down_scales", down_scales, self.count))
        scales = scales.to(self.device).clone()
        fc1 = replace(self.fc1, out_format=self.family.intermediate, out_scales=scales)
        fc2 = replace(self.fc2, in_scales=scales)
        return replace(self, fc1=fc1, fc2=fc2, token_scale=token_scale)

    def as_part(self, part: int) -> "Experts":
        """Where ranks split I, only the first adds the down bias."""
        return replace(self, fc2=replace(self.fc2, biases=None)) if part else self

    @property
    def count(self) -> int:
        return self.fc1.words.shape[0]

    @property
    def hidden(self) -> int:
        return self.fc1.depth

    @property
    def intermediate(self) -> int:
        return self.fc1.width

    @property
    def activation(self) -> Activation:
        assert self.fc1.activation is not None
        return self.fc1.activation

    @property
    def device(self) -> torch.device:
        return self.fc1.words.device

    def to(self, device: torch.device | str) -> "Experts":
        target = resolve_device(device)
        packing = find_packing(None, self.family, target)
        fc1, fc2 = self.fc1.to(target, packing), self.fc2.to(target, packing)
        return replace(self, fc1=fc1, fc2=fc2, moved=self.moved.to(target))

    def dequantize(
        self, slots: slice = slice(None), *, as_multiplied: bool = False
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Float32 (gate, up, down), exactly the stored values, of all experts or of a slice.

        `as_multiplied` gives those of `nvfp4_a8` after their rounding to E4M3.
        """
        chosen = range(self.count)[slots], as_multiplied and self.family.narrows
        *gate, up = self.fc1.dequantize(*chosen)
        return gate[0] if gate else None, up, self.fc2.dequantize(*chosen)[0]

    def layer_shape(self, top_k: int) -> LayerShape:
        calibrated = self.token_scale is not None
        return LayerShape(
            self.family, self.hidden, self.intermediate, top_k, self.count, calibrated
        )

    def compute(self, options: Options) -> Compute:
        return fallback.checked(Compute(self.family, self.fc1, self.fc2, options))

    def masked(
        self,
        x: Tensor | Quantized,
        masked_m: Tensor,
        expected_m: int | None = None,
        out: Tensor | None = None,
        *,
        main_loop: str | None = None,
    ) -> Tensor:
        """Expert e on the first `masked_m[e]` rows of x[e]: [E_local, M, H] -> [E_local, M, H].

        Nothing is weighted, and the other rows of the result are undefined. `expected_m`, the
        typical number of rows, only chooses tile shapes; the default is M. `out` may be x.
        `main_loop` is as in `MoE`.
        """
        check_type("main_loop", main_loop, str, optional=True)
        known = _MASKED.setdefault(self, {})
        if main_loop not in known:
            compute = self.compute(Options(main_loop))
            known[main_loop] = Masked(compute, self.layer_shape(top_k=1), self.token_scale)
        return known[main_loop](x, masked_m, expected_m, out)

    def overwrite(self, slots: list[int], sources: Sequence[Matrices], used: Compute) -> None:
        """In place, with FC1's and FC2's `sources`; and so the copies that are packed otherwise."""
        computes = [used, *(masked.compute for masked in _MASKED.get(self, {}).values())]
        for name, source in zip(("fc1", "fc2"), sources, strict=True):
            own = getattr(self, name)
            copies = [getattr(compute, name) for compute in computes]
            for matrices in (own, *(copy for copy in copies if copy.packing != own.packing)):
                matrices.overwrite(slots, source)

    def __repr__(self) -> str:
        return (
            f"Experts({self.count} x {self.family.name}, H={self.hidden}, I={self.intermediate}, "
            f"{self.activation.name}, {self.device})"
        )


_MASKED: WeakKeyDictionary[Experts, dict[str | None, Masked]] = WeakKeyDictionary()


def _with_expert(
    fc1: Matrices, fc2: Matrices, e: int, expert: Expert, family: Family, columns: slice
) -> tuple[Matrices, Matrices]:
    convert = partial(
        converted, stored=FORMATS[expert.weight_format], family=family, device=fc1.words.device
    )
    first = {"gate": expert.gate, "up": expert.up}
    fc1 = fc1.with_expert(
        e, [convert(_label(name, e), w).rows(columns) for name, w in first.items() if w]
    )
    fc2 = fc2.with_expert(e, [convert(_label("down", e), expert.down).columns(columns)])
    biases = expert.biases or (None, None, None)
    for bias in biases:
        if bias is not None:
            check_finite(_label("a bias", e), bias)
    own = biases[:2] if expert.gate else biases[1:2]
    if given := [b for b in own if b is not None]:
        whole_rows = [torch.zeros_like(given[0]) if b is None else b for b in own]
        fc1 = fc1.with_bias(e, [b[columns] for b in whole_rows])
    if biases[2] is not None:
        fc2 = fc2.with_bias(e, [biases[2]])
    return fc1, fc2


def _label(name: str, e: int) -> str:
    return f"{name} of local expert {e}"


def _input_scale(name: str, values: Tensor | None, count: int) -> Tensor:
    if values is None:
        raise ValueError(f"{name} has no input_scale but another weight has; give all or none one")
    return positive(f"{name}.input_scale", for_each(f"{name}.input_scale", values, count))


def _limits(limit: Limit, function: Activation, count: int, device: torch.device) -> Tensor | None:
    if limit is not None and not function.takes_limit:
        raise ValueError(f"the activation {function.name!r} has no limit; drop limit={limit}")
    limit = function.default_limit if limit is None else limit
    if limit is None:
        return None
    return positive("limit", for_each("limit", limit, count), finite=False).to(device).clone()


def _unstack(
    weights: tuple[Weight | None, Weight, Weight],
    biases: Biases | None,
    weight_format: str,
    shape: tuple[int, int, int],
) -> Iterable[Expert]:
    (gate, up, down), (count, intermediate, hidden) = weights, shape
    biases = (None, None, None) if biases is None else biases
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        got = (
            f"{len(biases)} parts"
            if isinstance(biases, tuple | list)
            else f"the type {type(biases).__name__}"
        )
        raise TypeError(
            f"biases has {got}; pass (gate, up, down), with None for any that is absent"
        )
    if gate is None and biases[0] is not None:
        raise ValueError("got a gate bias without a gate; pass biases=(None, up, down)")
    widths = {"gate": intermediate, "up": intermediate, "down": hidden}
    for (name, width), bias in zip(widths.items(), biases, strict=True):
        if bias is not None:
            check_tensor(f"the {name} bias", bias, (count, width), FLOAT_DTYPES)

    def select(name: str, weight: Weight, e: int) -> Weight:
        fmt, label = FORMATS[weight_format], _label(name, e)
        own = weight.select(e)
        return valid(own, fmt, Names(label, label, label)) if fmt.quantized else own

    for e in range(count):
        first, second, last = (None if bias is None else bias[e] for bias in biases)
        matrices = gate and select("gate", gate, e), select("up", up, e), select("down", down, e)
        yield Expert(*matrices, (first, second, last), weight_format)
