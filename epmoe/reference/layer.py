"""The layer in float32, showing every point at which it rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from epmoe.reference.formats import round_rows

# The format of each family's tokens, and of its FC1's output.
ACTIVATION_FORMATS = {
    "nvfp4": "nvfp4",
    "nvfp4_bf16tok": "nvfp4",
    "nvfp4_a16": "bf16",
    "nvfp4_a8": "fp8",
    "bf16": "bf16",
    "fp8": "fp8",
    "fp8_block": "fp8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "bf16",
}


@dataclass(frozen=True)
class DenseExperts:
    """Float32 weights as the family multiplies them: `Experts.dequantize(as_multiplied=True)`."""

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
        return round_rows(x, ACTIVATION_FORMATS[self.family], self.token_scale)

    def __call__(self, x: Tensor, e: int) -> Tensor:
        """Expert e on rounded tokens."""
        gate, up, down = (0 if bias is None else bias[e].float() for bias in self.biases)
        u = x @ self.up[e].T + up
        g = u if self.gate is None else x @ self.gate[e].T + gate
        h = activate(self.activation, g, u, None if self.limits is None else self.limits[e])
        fmt = ACTIVATION_FORMATS[self.family]
        if self.down_scales is not None:
            h = round_rows(h, fmt, self.down_scales[e])
        else:  # a scale that spans more than 32 values is found in a second pass, from bf16
            h = round_rows(h if fmt == "mxfp8" else h.bfloat16(), fmt)
        return (h @ self.down[e].T + down).bfloat16().float()


def activate(name: str, g: Tensor, u: Tensor, limit: float | None) -> Tensor:
    if limit is None:
        limit = 7.0 if name.startswith(("swiglustep", "swigluoai")) else torch.inf
    capped, clamped = g.clamp(max=limit), u.clamp(-limit, limit)
    match name:
        case "silu":
            return silu(capped) * clamped
        case "swiglustep":
            return silu(g).clamp(max=limit) * clamped
        case "swigluoai" | "swigluoai_uninterleave":
            return capped * torch.sigmoid(1.702 * capped) * (clamped + 1)
        case "situ":
            return 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25)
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
    after: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """x [T, H], ids and weights [T, K] -> float32 [T, H], before the rounding to x's dtype.

    `held` lists the experts' ids, by default 0, 1, ... Every other id contributes nothing.
    `after` is applied to each expert's rows, before they are weighted.
    """
    tokens = experts.round_tokens(x)
    terms = tokens.new_zeros(*ids.shape, x.shape[1])
    for e, id in enumerate(range(len(experts.up)) if held is None else held):
        t, k = torch.where(ids == id)
        rows = experts(tokens[t], e)
        terms[t, k] = weights[t, k, None].float() * (rows if after is None else after(rows))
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
