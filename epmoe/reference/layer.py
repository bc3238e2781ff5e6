"""The layer in float32, showing every point at which it rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from epmoe.reference.nvfp4 import fake_quantize

FOUR_BIT_ACTIVATIONS = {"nvfp4": True, "nvfp4_bf16tok": True, "nvfp4_a16": False, "bf16": False}


@dataclass(frozen=True)
class DenseExperts:
    """Float32 weights as the family stores them, such as `Experts.dequantize()` gives."""

    gate: Tensor | None  # [E, I, H]
    up: Tensor  # [E, I, H]
    down: Tensor  # [E, H, I]
    family: str
    activation: str = "silu"
    limits: Sequence[float] | None = None  # [E]
    biases: Sequence[Tensor | None] = (None, None, None)  # [E, I], [E, I], [E, H]
    token_scale: float | None = None  # calibrated; None gives each row its own
    down_scales: Tensor | None = None  # [E], calibrated likewise

    def round_tokens(self, x: Tensor) -> Tensor:
        if FOUR_BIT_ACTIVATIONS[self.family]:
            return fake_quantize(x, self.token_scale)
        return x.bfloat16().float()

    def __call__(self, x: Tensor, e: int) -> Tensor:
        """Expert e on rounded tokens."""
        gate, up, down = (0 if bias is None else bias[e].float() for bias in self.biases)
        u = x @ self.up[e].T + up
        g = u if self.gate is None else x @ self.gate[e].T + gate
        h = activate(self.activation, g, u, None if self.limits is None else self.limits[e])
        if self.down_scales is not None:
            h = fake_quantize(h, self.down_scales[e])
        elif FOUR_BIT_ACTIVATIONS[self.family]:
            h = fake_quantize(h.bfloat16())
        else:
            h = h.bfloat16().float()
        return (h @ self.down[e].T + down).bfloat16().float()


def activate(name: str, g: Tensor, u: Tensor, limit: float | None) -> Tensor:
    if limit is None:
        limit = 7.0 if name in ("swiglustep", "swigluoai") else torch.inf
    capped, clamped = g.clamp(max=limit), u.clamp(-limit, limit)
    match name:
        case "silu":
            return silu(capped) * clamped
        case "swiglustep":
            return silu(g).clamp(max=limit) * clamped
        case "swigluoai":
            return capped * torch.sigmoid(1.702 * capped) * (clamped + 1)
        case "gelu":
            return gelu(g) * u
        case "gelu_tanh":
            return gelu(g, approximate="tanh") * u
        case "relu2_no_mul":
            return u.clamp(min=0) ** 2
    raise ValueError(f"unknown activation {name!r}")


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: DenseExperts,
    held: Sequence[int] | None = None,
) -> Tensor:
    """x [T, H], ids and weights [T, K] -> float32 [T, H], before the rounding to x's dtype.

    `held` lists the experts' ids, by default 0, 1, ... Every other id contributes nothing.
    """
    tokens = experts.round_tokens(x)
    terms = tokens.new_zeros(*ids.shape, x.shape[1])
    for e, id in enumerate(range(len(experts.up)) if held is None else held):
        t, k = torch.where(ids == id)
        terms[t, k] = weights[t, k, None].float() * experts(tokens[t], e)
        terms[t, k] += 0 * x[t].float().abs().amax(1, keepdim=True)  # NaN if not finite
    y = torch.zeros_like(tokens)
    for term in terms.unbind(1):  # in slot order
        y += term
    return y


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """Each row's relative L2 error. Zero rows must be met exactly, and NaN is infinitely wrong."""
    distance = (got.double() - want.double()).norm(dim=-1)
    errors = torch.where(distance == 0, 0, distance / want.double().norm(dim=-1))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
