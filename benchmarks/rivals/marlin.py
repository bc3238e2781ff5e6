"""vLLM's Marlin kernels: NVFP4 weights and bf16 activations."""

from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape


def build(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    from vllm._custom_ops import moe_sum
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_marlin_workspace
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import (
        prepare_nvfp4_moe_layer_for_marlin,
    )
    from vllm.scalar_type import scalar_types

    owner = SimpleNamespace(  # all that the repacking reads of vLLM's layer
        hidden_size=shape.H,
        intermediate_size_per_partition=shape.I,
        num_experts=shape.E,
        params_dtype=torch.bfloat16,
    )
    repacked = prepare_nvfp4_moe_layer_for_marlin(owner, *fc1, *fc2, is_act_and_mul=True)
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    fixed = dict(zip(names, repacked, strict=True))
    fixed |= {"bias1": None, "bias2": None, "quant_type_id": scalar_types.float4_e2m1f.id}
    fixed["workspace"] = get_marlin_workspace(fc1.data.device)

    def add_up(rows: Tensor, out: Tensor, ids: Tensor, expert_map: None) -> Tensor:
        """With the kernel that vLLM's layer takes. The default is `torch.sum`."""
        moe_sum(rows, out)
        return out

    def run(x: Tensor, **routing: Tensor) -> Tensor:
        return fused_marlin_moe(x, moe_sum=add_up, **routing, **fixed)

    return run
