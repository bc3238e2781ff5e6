"""Computes a block in plain torch from what the checkpoint reader gives."""

import math
import re

import pytest
import tiny_models
import torch
import torch.nn.functional as F
from tiny_models import HIDDEN, LAYER

from epmoe.checkpoints import open_layer

MLP = f"model.layers.{LAYER}.mlp."
UP5 = MLP + "experts.5.up_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
MIXED = {"quant_algo": "MIXED_PRECISION"}
ACTIVATIONS = {
    "silu": lambda g, u, L: F.silu(g.clamp(max=L)) * u.clamp(-L, L),
    "swiglustep": lambda g, u, L: F.silu(g).clamp(max=L) * u.clamp(-L, L),
    "swigluoai": lambda g, u, L: F.silu(1.702 * g.clamp(max=L)) / 1.702 * (u.clamp(-L, L) + 1),
    "gelu": lambda g, u, L: F.gelu(g) * u,
    "gelu_tanh": lambda g, u, L: F.gelu(g, approximate="tanh") * u,
    "relu2_no_mul": lambda g, u, L: u.relu().square(),
}


def decode(weight):
    if weight.scale is None:
        return weight.data
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([weight.data & 15, weight.data >> 4], -1).flatten(1).long()
    scales = weight.scale.float().repeat_interleave(16, 1) * weight.global_scale
    return torch.cat([grid, -grid])[codes] * scales


def route(x, top_k, weight, scoring_func, renormalize, routed_scaling_factor, **extra):
    """The weight of every expert for every token, [T, E]."""
    z = F.linear(x, weight, extra.get("bias"))
    scores = dict(softmax=z.softmax(-1), sigmoid=z.sigmoid(), sqrtsoftplus=F.softplus(z).sqrt())
    choice = scores[scoring_func] + extra.get("e_score_correction_bias", 0)
    if "topk_group" in extra:
        groups = choice.view(len(x), extra["num_expert_group"], -1)
        rank = groups.topk(2 if "e_score_correction_bias" in extra else 1).values.sum(-1)
        dropped = rank < rank.topk(extra["topk_group"]).values[:, -1:]
        choice = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
    weights = scores[scoring_func] * (choice >= choice.topk(top_k).values[:, -1:])
    return routed_scaling_factor * weights / (weights.sum(-1, True) if renormalize else 1)


def compute(layer, x):
    """The MoE block in plain torch, from nothing but the reader's output."""

    def run(expert, x, activation, limit):
        gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
        g = F.linear(x, decode(expert.gate), gate_bias) if expert.gate else None
        u = F.linear(x, decode(expert.up), up_bias)
        h = ACTIVATIONS[activation](g, u, limit or (math.inf if activation == "silu" else 7.0))
        return F.linear(h, decode(expert.down), down_bias)

    y = torch.zeros_like(x)
    for e, w in enumerate(route(x, layer.top_k, **layer.router).T[..., None]):
        before, after = (w, 1) if layer.weight_on_input else (1, w)
        y += after * run(layer.expert(e), before * x, layer.activation, layer.limit)
    if shared := layer.shared():
        gate = layer.shared_gate()
        output = run(shared, x, layer.shared_activation, layer.shared_limit)
        y += output if gate is None else output * (x @ gate.T).sigmoid()
    return y


def tokens():
    return torch.randn(64, HIDDEN, generator=torch.Generator().manual_seed(1))


def assert_same_block(folder, model):
    got, want = (
        compute(open_layer(folder, LAYER), tokens()),
        tiny_models.moe_output(model, tokens()),
    )
    assert ((got - want).norm(dim=-1) < 1e-5 * want.norm(dim=-1)).all()


def read_everything(folder):
    layer = open_layer(folder, LAYER)
    return compute(layer, tokens()), layer.input_scales()


def refused(*parts):
    return pytest.raises(ValueError, match=".*".join(map(re.escape, parts)))
