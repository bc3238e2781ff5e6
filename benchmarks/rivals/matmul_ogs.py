"""`matmul_ogs` of OpenAI's triton_kernels, as vLLM runs gpt-oss: MXFP4 weights, bf16 tokens."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape

# Its fused activation is g * sigmoid(alpha * g) * (u + 1), under a limit. With these, and a bias
# of -1 on up, that is silu(g) * u.
_AS_SILU = {"swiglu_alpha": 1.0, "swiglu_limit": 1e30}


def build(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import (
        make_routing_data,
        triton_kernel_fused_experts,
    )

    device = fc1.data.device
    alternating = torch.arange(2 * shape.I, device=device).view(2, -1).T.flatten()
    first, first_scales = _swizzled(fc1, alternating)
    second, second_scales = _swizzled(fc2, slice(None))
    bias = torch.tensor([0.0, -1.0], device=device).repeat(shape.E, shape.I)
    scales = mxfp4_w4a16_moe_quant_config(first_scales, second_scales, w1_bias=bias)

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        routes = make_routing_data(topk_ids, topk_weights, shape.E)
        return triton_kernel_fused_experts(
            torch.empty_like(x), x, first, second, *routes, shape.K, quant_config=scales, **_AS_SILU
        )

    return run


def _swizzled(weights: Fused, rows: Tensor | slice) -> tuple[Any, Any]:
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    data, flex, scales = _swizzle_mxfp4(
        weights.data[:, rows].contiguous(), weights.scales.view(torch.uint8)[:, rows].contiguous()
    )
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # vLLM has found or aliased it

    return data, PrecisionConfig(flex_ctx=FlexCtx(rhs_data=flex), weight_scale=scales)
