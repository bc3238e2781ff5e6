"""DeepGEMM in block FP8, as vLLM finds and calls it."""

import os
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.rivals.vllm_experts import as_layer, block_scales
from benchmarks.rivals.weights import Fused
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape

_MEGA_WIDTH = 4096  # the largest I for which its kernel compiles on Hopper
_MEGA_TOKENS = 8192  # the least that a buffer is made for, since each size is compiled apart


def _library() -> Any:
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or the weights must be rounded again
    from vllm.utils import deep_gemm

    if not deep_gemm.is_deep_gemm_supported():
        raise RuntimeError("vLLM finds no DeepGEMM for this GPU, or no nvcc")
    deep_gemm._lazy_init()
    return deep_gemm._import_deep_gemm()


def grouped(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """Two grouped GEMMs on tokens that are sorted by expert."""
    _library()
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts

    return as_layer(DeepGemmExperts, block_scales(fc1, fc2), fc1, fc2, shape)


class _Alone:
    """A process group of one rank."""

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1

    def barrier(self) -> None:
        return None


@lru_cache(maxsize=1)  # the layers of a model share one, too
def _inbox(shape: Shape, capacity: int) -> Any:
    sizes = (shape.E, capacity, shape.K, shape.H, shape.I)
    return _library().get_symm_buffer_for_mega_moe(_Alone(), *sizes, mma_type="fp8xfp8")


def mega(fc1: Fused, fc2: Fused, shape: Shape) -> Layer:
    """MegaMoE: a kernel that stages the tokens, and one for all the rest."""
    if shape.I > _MEGA_WIDTH:
        raise ValueError(f"it takes an I of at most {_MEGA_WIDTH}")
    library = _library()
    from vllm.model_executor.layers.fused_moe.prepare_megamoe import prepare_megamoe_inputs
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

    weights = library.transform_weights_for_mega_moe(*((w.data, w.scales) for w in (fc1, fc2)))

    def run(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        inbox, out = _inbox(shape, max(len(x), _MEGA_TOKENS)), torch.empty_like(x)
        fields = ("x", "x_sf", "topk_idx", "topk_weights")
        staged = [getattr(inbox, field)[: len(x)] for field in fields]
        prepare_megamoe_inputs(x, topk_weights, topk_ids, *staged, hidden_quant=kFp8Dynamic128Sym)
        library.fp8_fp4_mega_moe(out, *weights, inbox, num_tokens_for_block_m=len(x))
        return out

    return run
