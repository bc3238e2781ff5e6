"""The parameters in which each of vLLM's methods holds a checkpoint, and what they mean."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from epmoe.formats import Weight
from epmoe.formats.families import FAMILIES, FP8_BLOCK, NVFP4, Format
from epmoe.integrations.vllm.refusal import NotServed

# Gate's rows and then up's, or only up's where there is no gate; and down.
FIRST, SECOND = "w13", "w2"


@dataclass(frozen=True)
class Storage:
    """Names follow "w13_" or "w2_". Every parameter has a leading dimension E_local."""

    family: str  # the checkpoint's own
    data: str = "weight"
    scale: str | None = "weight_scale"
    global_scale: str | None = None
    input_scale: str | None = None
    reciprocal: bool = False  # the global and input scales divide on decode
    holds_biases: bool = False

    @property
    def format(self) -> Format:
        return FAMILIES[self.family].weights

    def as_family(self, family: str) -> "Storage":
        """For another family with the same weights."""
        input_scale = self.input_scale if FAMILIES[family].calibrated else None
        return replace(self, family=family, input_scale=input_scale)

    def scale_names(self) -> list[str]:
        names = filter(None, (self.scale, self.global_scale, self.input_scale))
        return [f"{matrix}_{name}" for name in names for matrix in (FIRST, SECOND)]

    def read(self, layer: torch.nn.Module, matrix: str) -> Weight:
        """`FIRST` or `SECOND`, with scales that multiply."""

        def part(name: str | None, divides: bool = False) -> Any:
            if name is None:
                return None
            tensor = getattr(layer, f"{matrix}_{name}").data
            return 1 / tensor if divides else tensor

        factors = (part(name, self.reciprocal) for name in (self.global_scale, self.input_scale))
        return Weight(part(self.data), part(self.scale), *factors)


def _dense(method: Any) -> Storage:
    if method.moe.in_dtype != torch.bfloat16:
        raise NotServed(f"its weights are {method.moe.in_dtype}, which bf16 would round")
    return Storage("bf16", scale=None, holds_biases=True)


def _nvfp4_family(method: Any) -> str:
    if method.use_a16:
        return "nvfp4_a16"
    return "nvfp4_bf16tok" if method.per_token_activation else "nvfp4"


def _modelopt_nvfp4(method: Any) -> Storage:
    if (size := method.quant_config.group_size) != NVFP4.block:
        raise NotServed(f"{size} of its weights share a scale, not {NVFP4.block}")
    storage = Storage("nvfp4", global_scale="weight_scale_2", input_scale="input_scale")
    return storage.as_family(_nvfp4_family(method))


def _compressed_nvfp4(method: Any) -> Storage:
    storage = Storage(
        "nvfp4",
        data="weight_packed",
        global_scale="weight_global_scale",
        input_scale="input_global_scale",
        reciprocal=True,
    )
    return storage.as_family(_nvfp4_family(method))


def _any_fp8(block: list[int] | None, is_static: bool) -> Storage:
    if block is None:
        return Storage("fp8", input_scale="input_scale" if is_static else None)
    if tuple(block) != (wanted := (FP8_BLOCK.block_rows, FP8_BLOCK.block)):
        raise NotServed(f"its FP8 blocks on this rank are {tuple(block)}, not {wanted}")
    if is_static:
        raise NotServed("it has static input scales with block FP8")
    return Storage("fp8_block")


def _fp8(method: Any) -> Storage:
    """vLLM makes the blocks smaller where tensor parallelism cuts through them."""
    storage = _any_fp8(method.moe_block_shape, method.quant_config.activation_scheme == "static")
    return replace(storage, scale=method.weight_scale_name, holds_biases=True)


# By name, which leaves out subclasses, and imports no quantizer that the model does not use.
_READERS = {
    "UnquantizedFusedMoEMethod": _dense,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda method: _any_fp8(None, is_static=True),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: _any_fp8(
        method.weight_block_size, method.static_input_scales
    ),
}


def storage_of(method: FusedMoEMethodBase) -> Storage:
    reader = _READERS.get(type(method).__name__)
    if reader is None:
        raise NotServed("epmoe does not read the weights of that method")
    storage = reader(method)
    if method.moe.has_bias and not storage.holds_biases:
        raise NotServed("it has biases, which vLLM does not load in this format")
    return storage
