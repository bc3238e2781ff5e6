"""vLLM's classes of experts, called as its modular kernel calls them on one GPU."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape

_STATIC_SCALE = 0.1  # normal tokens, and what FC1 makes of them, stay below 448 times this


def triton_bf16(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

    return _triton(FUSED_MOE_UNQUANTIZED_CONFIG, fc1, fc2, shape)


def triton_fp8(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """A scale for each channel and each token, as epmoe's `fp8` has without calibration."""
    scales = fp8_scales(fc1.factors, fc2.factors, per_act_token_quant=True, per_out_ch_quant=True)
    return _triton(scales, fc1, fc2, shape)


def triton_fp8_static(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """A scale for each matrix, and one fixed scale for all activations."""
    fixed = fc1.factors.new_tensor(_STATIC_SCALE)
    scales = fp8_scales(fc1.factors, fc2.factors, a1_scale=fixed, a2_scale=fixed)
    return _triton(scales, fc1, fc2, shape)


def triton_fp8_block(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    return _triton(block_scales(fc1, fc2), fc1, fc2, shape)


def fp8_scales(first: Tensor | None, second: Tensor | None, **options: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    return fp8_w8a8_moe_quant_config(first, second, **options)


def block_scales(fc1: Fused, fc2: Fused) -> Any:
    return fp8_scales(fc1.scales, fc2.scales, block_shape=[128, 128])


def _triton(scales: Any, fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """The kernels of `fused_experts`."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    return as_layer(TritonExperts, scales, fc1, fc2, shape)


def as_layer(experts_class: type, scales: Any, fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """`scales` is a `FusedMoEQuantConfig`."""
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

    counts = dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), shape.E)
    description = config.FusedMoEConfig(
        hidden_dim=shape.H,
        intermediate_size=shape.I,
        experts_per_token=shape.K,
        in_dtype=torch.bfloat16,
        device=fc1.data.device,
        activation=MoEActivation.SILU,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        **counts,
    )
    experts = experts_class(description, scales)
    always = {
        "global_num_experts": shape.E,
        "expert_tokens_meta": None,
        "activation": MoEActivation.SILU,
    }

    def run(x: Tensor, **routing: Tensor) -> Tensor:
        sizes = experts.workspace_shapes(
            len(x), 2 * shape.I, shape.H, shape.K, local_num_experts=shape.E, **always
        )
        first_scratch, second_scratch, out = (x.new_empty(size) for size in sizes)
        tokens, token_scales = moe_kernel_quantize_input(
            x, scales.a1_scale, scales.quant_dtype, scales.per_act_token_quant, scales.block_shape
        )
        experts.apply(
            output=out,
            hidden_states=tokens,
            a1q_scale=token_scales,
            a2_scale=scales.a2_scale,
            w1=fc1.data,
            w2=fc2.data,
            workspace13=first_scratch,
            workspace2=second_scratch,
            expert_map=None,
            apply_router_weight_on_input=False,
            **routing,
            **always,
        )
        return out

    return run
