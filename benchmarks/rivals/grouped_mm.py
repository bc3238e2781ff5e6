"""torch's own grouped product in bf16, between a gather and a weighted sum."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape


def build(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    next_ids = torch.arange(1, shape.E + 1, dtype=torch.int32, device=fc1.data.device)

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        by_expert = topk_ids.view(-1).sort()
        routes = by_expert.indices
        stops = torch.searchsorted(by_expert.values, next_ids, out_int32=True)
        both = torch._grouped_mm(x.index_select(0, routes // shape.K), fc1.data.mT, stops)
        rows = torch._grouped_mm(silu(both[:, : shape.I]) * both[:, shape.I :], fc2.data.mT, stops)
        by_token = torch.empty_like(rows).index_copy_(0, routes, rows).view(-1, shape.K, shape.H)
        return torch.bmm(topk_weights.bfloat16().unsqueeze(1), by_token).squeeze(1)

    return run
