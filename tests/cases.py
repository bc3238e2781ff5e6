"""Seeded layers and batches, and the comparison with the reference."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton

import epmoe
from epmoe import reference
from epmoe.formats import FAMILIES

# Each family, and those that can be calibrated once more with a token scale.
CALIBRATED = {"calibrated": ("nvfp4", 0.0021), "fp8_static": ("fp8", 0.0126)}
KINDS = [
    "nvfp4",
    "calibrated",
    "nvfp4_a16",
    "nvfp4_a8",
    "bf16",
    "fp8",
    "fp8_static",
    "fp8_block",
    "mxfp8",
    "mxfp4",
]


class Backend(NamedTuple):
    device: torch.device
    main_loop: str | None


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def to(self, device):
        return Batch(*(part.to(device) for part in self))

    def rows(self, index):
        return Batch(*(part[index] for part in self))

    def through(self, layer, **arguments):
        x, ids, weights = self.to(layer.experts.device)
        return layer(x, topk_ids=ids, topk_weights=weights, **arguments)


@dataclass
class Case:
    """Dense random experts, each with scales of its own."""

    kind: str = "nvfp4"
    H: int = 144
    I: int = 80
    E: int = 6
    K: int = 2
    seed: int = 0
    activation: str = "silu"
    limits: list | None = None
    biased: bool = False
    options: dict = field(default_factory=dict)

    @property
    def family(self):
        return CALIBRATED.get(self.kind, [self.kind])[0]

    @property
    def token_scale(self):
        return CALIBRATED[self.kind][1] if self.kind in CALIBRATED else None

    @cached_property
    def tensors(self):
        E, I, H = self.E, self.I, self.H
        generator = torch.Generator().manual_seed(self.seed)

        def draw(*shape):
            sizes = 0.5 + 2 * torch.rand(E, *[1] * len(shape), generator=generator)
            return torch.randn(E, *shape, generator=generator) * sizes

        gate, up, down = draw(I, H) * H**-0.5, draw(I, H) * H**-0.5, draw(H, I) * I**-0.5
        biases = [draw(I), draw(I), draw(H)] if self.biased else [None] * 3
        if self.activation == "relu2_no_mul":
            gate = biases[0] = None
        down_scales = 0.004 + 0.01 * torch.rand(E, generator=generator)
        return gate, up, down, *biases, down_scales * (6 if self.family == "fp8" else 1)

    def experts(self, device, held=None):
        held = list(range(self.E) if held is None else held)
        *dense, down_scales = (t if t is None else t[held].to(device) for t in self.tensors)
        experts = epmoe.Experts.from_dense(
            *dense[:3],
            self.family,
            activation=self.activation,
            limit=self.limits and [self.limits[e] for e in held],
            biases=tuple(dense[3:]) if self.biased else None,
        )
        return experts.calibrated(self.token_scale, down_scales) if self.token_scale else experts

    def layer(self, backend, group=None, held=None, **arguments):
        if group is not None and held is None:
            held = group.local_experts(self.E)
        experts = self.experts(backend.device, held)
        arguments = {**self.options, **arguments}
        return epmoe.MoE(
            experts, self.E, self.K, group=group, main_loop=backend.main_loop, **arguments
        )

    @cached_property
    def dense(self):
        """Quantized by the reference, so that packing is checked too."""

        def stored(w):
            fmt = self.family if self.family == "nvfp4_a8" else FAMILIES[self.family].weights.name
            return w if w is None else reference.round_weights(w, fmt)

        calibration = (self.token_scale, self.tensors[6]) if self.token_scale else ()
        weights, biases = map(stored, self.tensors[:3]), self.tensors[3:6]
        return reference.DenseExperts(
            *weights, self.family, self.activation, self.limits, biases, *calibration
        )

    def batch(self, tokens, seed=0, dtype=torch.bfloat16):
        """Ids are drawn with replacement, and a few are -1."""
        generator = torch.Generator().manual_seed(1000 * seed + tokens)
        x = torch.randn(tokens, self.H, generator=generator).to(dtype)
        ids = torch.randint(self.E, (tokens, self.K), generator=generator, dtype=torch.int32)
        ids[:, 1:][torch.rand(tokens, self.K - 1, generator=generator) < 0.1] = -1
        return Batch(x, ids, 0.1 + torch.rand(tokens, self.K, generator=generator))

    def verify(self, got, batch):
        assert_rows_close(got, reference.moe(*batch, self.dense), self.family)


def assert_rows_close(got, want, family):
    """Rounding the output to bf16 costs 0.002. With quantized activations, a sum that differs in
    its last bits now and then tips a code, which moves that one row by a few percent. FP8 tensor
    cores keep fewer bits of a sum, so there many rows have a tipped code."""
    assert got.shape == want.shape
    errors = reference.row_errors(got.cpu(), want.cpu()).flatten()
    if len(errors):
        assert errors.max() < (0.1 if FAMILIES[family].intermediate.quantized else 0.006), (
            errors.max()
        )
        usual = 0.025 if got.is_cuda and family in ("fp8", "fp8_block", "nvfp4_a8") else 0.006
        assert (errors > usual).sum() <= 1 + len(errors) // 25, errors.sort().values


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(
        a.cpu().contiguous().view(torch.uint8), b.cpu().contiguous().view(torch.uint8)
    )


def no_compiling():
    """Fails at any kernel that this process lacks. Triton's own hooks do not see our kernels."""
    error = AssertionError("a kernel is compiled")
    return patch.object(triton.JITFunction, "_do_compile", side_effect=error)


def probe_weights(E=8, H=128, I=128, at_end=False):
    """Sparse NVFP4 experts: every column of expert e's output is x[1] * (e mod 8 + 1)."""
    first, second, channel = (H - 2, H - 1, I - 1) if at_end else (0, 1, 0)

    def weight(shape, row, column, scale, global_scale):
        data = torch.zeros(E, shape[0], shape[1] // 2, dtype=torch.uint8)
        data[:, row, column // 2] = 2 << 4 * (column % 2)  # the code of 1.0
        scales = torch.ones(E, shape[0], shape[1] // 16) * scale
        return epmoe.Weight(data, scales.to(torch.float8_e4m3fn), torch.full((E,), global_scale))

    factors = (torch.arange(E) % 8 + 1)[:, None, None]
    return (
        weight((I, H), channel, first, 8, 4.0),
        weight((I, H), channel, second, 8, 1 / 8),
        weight((H, I), slice(None), channel, factors, 1 / 32),
    )


def probe_layer(backend, family="nvfp4_a16", K=2, weights=None, **shape):
    weights = weights or probe_weights(**shape)
    experts = epmoe.Experts.from_quantized(*weights, family).to(backend.device)
    return epmoe.MoE(experts, experts.count, K, main_loop=backend.main_loop)


def probe_batch(v=(1, 2), ids=((0, 3), (5, 2)), weights=(0.5, 0.25), H=128, at_end=False):
    x = torch.zeros(len(v), H, dtype=torch.bfloat16)
    x[:, H - 2 if at_end else 0], x[:, H - 1 if at_end else 1] = 1, torch.tensor(v)
    return Batch(x, torch.tensor(ids), torch.tensor(weights).expand(len(v), -1))


def columns(y):
    """The one value that each row of a probe's output repeats."""
    assert torch.equal(y.nan_to_num(-1), y[:, :1].expand_as(y).nan_to_num(-1))
    return y[:, 0].tolist()
