"""Checking a layer whose experts are spread over ranks, without bringing them together."""

import torch
import torch.distributed as dist
from torch import Tensor

from epmoe import reference
from epmoe.experts import Experts
from epmoe.layer import MoE

_AT_ONCE = 8  # experts held in float32

# Rounding the output to bf16 gives 0.002. With 4-bit activations, a sum that differs in its last
# bit now and then tips a code, which moves that one row by a few percent.
TYPICAL_ERROR = 0.01
TIPPED_ERROR = 0.1


def is_acceptable(errors: Tensor, layer: MoE) -> bool:
    limit = TIPPED_ERROR if layer.experts.family.intermediate.scaled else TYPICAL_ERROR
    return bool(errors.max() <= limit and errors.median() <= TYPICAL_ERROR)


def reference_routing(layer: MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    """(weights, ids). It starts from the layer's own logits, or near ties would choose others."""
    router, bias = layer.router, layer.router.e_score_correction_bias
    weights, ids = reference.route(
        router.logits(x).cpu(),
        layer.top_k,
        scoring_func=router.scoring_func,
        renormalize=router.renormalize,
        epsilon=router.epsilon,
        num_expert_group=router.num_expert_group,
        topk_group=router.topk_group,
        e_score_correction_bias=None if bias is None else bias.cpu(),
        select_on_logits=router.select_on_logits,
        routed_scaling_factor=router.routed_scaling_factor,
    )
    return weights.to(x.device), ids.to(x.device)


def expected_output(layer: MoE, x: Tensor) -> Tensor:
    """Collective: every rank passes the tokens of all ranks, and adds its own experts' share."""
    total = _partial_sum(layer, x).cpu()
    dist.all_reduce(total)
    return total if layer.shared is None else total + _partial_sum(layer.shared, x).cpu()


def _partial_sum(layer: MoE, x: Tensor) -> Tensor:
    if layer.router.weight is None:  # a shared expert without a gate
        weights, ids = x.new_ones(len(x), 1), x.new_zeros(len(x), 1)
    else:
        weights, ids = reference_routing(layer, x)
    if layer.router.apply_router_weight_on_input:
        x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
    total = torch.zeros_like(x, dtype=torch.float32)
    for first in range(0, layer.experts.count, _AT_ONCE):
        slots = slice(first, first + _AT_ONCE)
        total += reference.moe(x, ids, weights, _dense(layer.experts, slots), layer.held[slots])
    return total


def _dense(experts: Experts, slots: slice) -> reference.DenseExperts:
    fc1, fc2 = experts.fc1, experts.fc2
    biases: list[Tensor | None] = [None] * 3
    if fc1.biases is not None and fc2.biases is not None:
        parts = fc1.split(fc1.biases[slots].T) + fc2.split(fc2.biases[slots].T)
        biases[-len(parts) :] = [part.T for part in parts]
    return reference.DenseExperts(
        *experts.dequantize(slots),
        family=experts.family.name,
        activation=experts.activation.name,
        limits=None if fc1.limits is None else fc1.limits[slots].tolist(),
        biases=biases,
        token_scale=experts.token_scale,
        down_scales=None if fc1.out_scales is None else fc1.out_scales[slots],
    )
