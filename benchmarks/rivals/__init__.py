"""Other libraries' MoE layers. Each is imported only when it is built."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.rivals import deep_gemm, grouped_mm, humming, marlin, matmul_ogs, vllm_experts
from benchmarks.rivals.weights import Fused, Quantizer, as_in, per_tensor_fp8
from epmoe.cli.measure import Layer
from epmoe.cli.workload import Shape
from epmoe.formats import FAMILIES

# The largest relative error of a row, against the same weights with bf16 activations.
_IN_BF16, _IN_FP8 = 0.02, 0.1


class Rival(NamedTuple):
    """It is compared with the families whose weights are in `weight_format`."""

    weight_format: str  # each is also the name of a family
    build: Callable[[Fused, Fused, Shape], Layer]  # from FC1's and FC2's weights
    tolerance: float = _IN_BF16
    own_quantizer: Quantizer | None = None

    @property
    def quantizer(self) -> Quantizer:
        return self.own_quantizer or partial(as_in, FAMILIES[self.weight_format])


RIVALS = {
    "marlin": Rival("nvfp4", marlin.build),
    "humming-indexed": Rival("nvfp4", humming.indexed),
    "humming-grouped": Rival("nvfp4", humming.grouped),
    "matmul-ogs": Rival("mxfp4", matmul_ogs.build),
    "triton-bf16": Rival("bf16", vllm_experts.triton_bf16),
    "grouped-mm": Rival("bf16", grouped_mm.build),
    "triton-fp8": Rival("fp8", vllm_experts.triton_fp8, _IN_FP8),
    "triton-fp8-static": Rival("fp8", vllm_experts.triton_fp8_static, _IN_FP8, per_tensor_fp8),
    "triton-fp8-block": Rival("fp8_block", vllm_experts.triton_fp8_block, _IN_FP8),
    "deepgemm": Rival("fp8_block", deep_gemm.grouped, _IN_FP8),
    "deepgemm-mega": Rival("fp8_block", deep_gemm.mega, _IN_FP8),
}
