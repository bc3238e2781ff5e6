"""Humming's GEMMs on NVFP4 weights and bf16 tokens, among the kernels that vLLM puts around them.

vLLM's own classes hand Humming its whole table of tilings, and it compiles them all. Here it gets
the one that it chooses for the call.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape


class _Product:
    """FC1 or FC2. `kind` is one of Humming's GEMM types."""

    def __init__(self, weights: Fused, kind: str) -> None:
        from humming.ops import get_stream_k_locks_numel
        from humming.schema import BaseWeightSchema, HummingInputSchema
        from humming.transform import prepare_and_transform_humming_tensors

        (experts, rows, row_bytes), device = weights.data.shape, weights.data.device
        stored = BaseWeightSchema.from_config({"quant_method": "modelopt", "quant_algo": "nvfp4"})
        words = weights._replace(data=weights.data.view(torch.int32))
        self._layout, self._operands = prepare_and_transform_humming_tensors(
            dict(zip(("weight", "weight_scale", "weight_scale_2"), words, strict=True)),
            rows,
            2 * row_bytes,
            stored.to_humming_schema(torch.bfloat16),
            HummingInputSchema(a_dtype="bfloat16"),
            experts,
            pad_n_to_multiple=256,  # as vLLM pads
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
            device=device,
        )
        self._locks = torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=device)
        self._kind = kind

    def tiling(self, routes: int) -> dict[str, Any]:
        from humming.tune import get_heuristics_config

        return get_heuristics_config(self._layout, shape_m=routes, gemm_type=self._kind)

    def prepare(self, x: Tensor, **steps: Any) -> Tensor:
        """Its kernel that scatters rows and applies activations."""
        from humming.forward import may_process_input

        return may_process_input(self._layout, x, **steps)[0]

    def multiply(self, x: Tensor, routes: int, **groups: Any) -> Tensor:
        from humming.forward import humming_forward

        configs = {
            "compute_config": {"gemm_type": self._kind},
            "tuning_config": self.tiling(routes),
        }
        given = {"locks": self._locks, "valid_shape_m": routes, **configs, **groups}
        return humming_forward(self._layout, x, **self._operands, **given)


def _silu() -> dict[str, str]:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.quantization.utils.humming.activation import (
        get_humming_activation,
    )

    return get_humming_activation(MoEActivation.SILU)


def indexed(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """The GEMMs gather their rows. It is vLLM's choice without expert parallelism."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    first, second, silu = _Product(fc1, "indexed"), _Product(fc2, "indexed"), _silu()

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        routes = topk_ids.numel()

        @cache  # the two products share a sort if their tiles are equally high
        def sort(height: int) -> dict[str, Tensor]:
            ids, owners, total = moe_align_block_size(topk_ids, height, shape.E)
            return {"sorted_ids": ids, "expert_ids": owners, "num_tokens_padded": total}

        before, after = (sort(each.tiling(routes)["block_shape"][0]) for each in (first, second))
        middle = second.prepare(first.multiply(x, routes, top_k=shape.K, **before), **silu)
        rows = second.multiply(middle, routes, **after).view(-1, shape.K, shape.H)
        return moe_fused_mul_sum(rows, topk_weights, topk_ids=topk_ids)

    return run


def grouped(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """Tokens are copied into the order of their experts. vLLM's choice for expert parallelism."""
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permuting

    first, second = (_Product(each, "grouped_contiguous") for each in (fc1, fc2))
    silu, scratch = _silu(), permuting.MoEPermuteScratch(shape.E, shape.E, fc1.data.device)

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        routes, out = topk_ids.numel(), torch.empty_like(x)
        starts, targets = permuting.moe_prepare_scatter(topk_ids, None, scratch)
        total, ordered = starts[-1:], x.new_empty(routes, shape.H)
        ordered = first.prepare(
            x, layout="scatter", scatter_idx=targets, outputs=ordered, num_valid_tokens=total
        )
        both = first.multiply(ordered, routes, expert_layout=starts)
        middle = second.prepare(both, num_valid_tokens=total, **silu)
        rows = second.multiply(middle, routes, expert_layout=starts).view(-1, shape.K, shape.H)
        permuting.moe_unpermute(out, rows, topk_weights, targets.view(-1), starts)
        return out

    return run
