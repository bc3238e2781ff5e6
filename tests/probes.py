"""The sparse experts of `cases.probe_weights` in every family, and places to run layers in."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from cases import CALIBRATED, Backend, Case, columns, probe_batch, probe_weights

import epmoe
from epmoe.kernels.launch import is_interpreting

# Tokens of 1 and any of these are exact in every format, and so is FC1's output.
EXACT = (1, 2, 4, -1, -2, -4, 0.5)
_INPUT_SCALES = {"calibrated": (1 / 6, 2 / 3), "fp8_static": (1 / 8, 1.0)}  # tokens, FC1's output


@dataclass
class Probe(Case):
    """Every column of a token's output is v * sum(weight * (id mod 8 + 1)).

    MXFP4 cannot hold 5 or 7, so the ids 4 and 6 are of no use.
    """

    H: int = 48
    I: int = 16
    E: int = 8
    weights: tuple | None = None  # in place of `probe_weights(at_end=True)`

    @property
    def input_scales(self):
        return _INPUT_SCALES.get(self.kind, (None, None))

    def experts(self, device, held=None):
        held = list(range(self.E) if held is None else held)
        weights = self.weights or self.usual_weights()
        own = [epmoe.Weight(w.data[held], w.scale[held], w.global_scale[held]) for w in weights]
        limit = self.limits and [self.limits[e] for e in held]
        experts = epmoe.Experts.from_quantized(
            *own, self.family, activation=self.activation, limit=limit, weight_format="nvfp4"
        ).to(device)
        if self.kind not in CALIBRATED:
            return experts
        token_scale, down_scale = self.input_scales
        return experts.calibrated(token_scale, torch.full((len(held),), down_scale))

    def usual_weights(self):
        return probe_weights(self.E, self.H, self.I, at_end=True)

    def with_up(self, global_factors, block_factors=1.0):
        """Up's scales are multiplied by these, one for each expert or for all."""
        gate, up, down = self.usual_weights()
        blocks = up.scale.float() * torch.as_tensor(block_factors).view(-1, 1, 1)
        scales = {"global_scale": up.global_scale * global_factors, "scale": blocks.to(up.scale)}
        return replace(self, weights=(gate, replace(up, **scales), down))

    def tokens(self, *arguments, **keywords):
        """As `probe_batch`. Its default tokens give [1.5, 7.5]."""
        return probe_batch(*arguments, **keywords, H=self.H, at_end=True)

    def answer(self, layer, *arguments, **keywords):
        return columns(self.tokens(*arguments, **keywords).through(layer))


class Site(NamedTuple):
    """A back end, and this rank's group if there is one."""

    backend: Backend
    group: epmoe.ExpertGroup | None = None

    @property
    def rank(self):
        return self.group.rank if self.group else 0

    @property
    def is_interpreted(self):
        return self.backend.device.type == "cpu" and is_interpreting()

    def layer(self, case, **arguments):
        """With one tile, which compiles sooner."""
        return case.layer(self.backend, self.group, plan=16, **arguments)
