"""Experts as each quantizer writes them, beside the values that they stand for."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch

from epmoe import reference
from epmoe.reference.formats import MAGNITUDES

E2M1 = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)])


def dense(w):
    return {"weight": w.bfloat16()}, w.bfloat16().float()


def nvfp4(w, compressed=False):
    factor = w.abs().max() / (6 * 448)
    codes, scales = reference.quantize(w, factor)
    data = codes[:, ::2] | codes[:, 1::2] << 4
    if compressed:
        tensors = {"weight_packed": data, "weight_global_scale": 1 / factor[None]}
    else:
        tensors = {"weight": data, "weight_scale_2": factor}
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * factor
    return {**tensors, "weight_scale": scales}, values


def fp8(w, rows=None, columns=None, name="weight_scale"):
    """With a scale for each tile. The default is the whole matrix."""
    tile = (rows or w.shape[0], columns or w.shape[1])
    scales = torch.nn.functional.max_pool2d(w.abs()[None], tile)[0] / 448
    spread = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
    data = (w / spread).to(torch.float8_e4m3fn)
    return {"weight": data, name: scales if rows else scales.reshape(())}, data.float() * spread


def _parsed(module, name, **declared):
    module = import_module(f"vllm.model_executor.layers.quantization.{module}")
    return getattr(module, name).from_config(declared)


def modelopt(algorithm, **more):
    name = "ModelOptFp8Config" if algorithm == "FP8" else "ModelOptNvFp4Config"
    fields = {"group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": [], **more}
    return partial(_parsed, "modelopt", name, quantization={"quant_algo": algorithm, **fields})


def deepseek(scheme="dynamic", **more):
    fields = {"quant_method": "fp8", "activation_scheme": scheme, **more}
    return partial(_parsed, "fp8", "Fp8Config", **fields)


def compressed(preset, form):
    def config():
        from compressed_tensors.quantization import preset_name_to_scheme

        groups = {"group_0": preset_name_to_scheme(preset, ["Linear"]).model_dump()}
        module = "compressed_tensors.compressed_tensors"
        return _parsed(module, "CompressedTensorsConfig", config_groups=groups, format=form)

    return config


class Kind(NamedTuple):
    family: str
    config: Callable  # makes vLLM's QuantizationConfig
    encode: Callable  # a matrix -> its tensors by suffix, and its float32 values
    input_scale: str | None = None


_NVFP4, _FP8 = "nvfp4-pack-quantized", "float-quantized"
_packed, _blocks = partial(nvfp4, compressed=True), partial(fp8, rows=128, columns=128)

KINDS = {
    "bf16": Kind("bf16", lambda: None, dense),
    "modelopt-nvfp4": Kind("nvfp4", modelopt("NVFP4"), nvfp4, "input_scale"),
    "modelopt-nvfp4-a16": Kind("nvfp4_a16", modelopt("W4A16_NVFP4"), nvfp4),
    "modelopt-fp8": Kind("fp8", modelopt("FP8"), fp8, "input_scale"),
    "modelopt-excluded": Kind("bf16", modelopt("NVFP4", exclude_modules=["*.mlp*"]), dense),
    "fp8-dynamic": Kind("fp8", deepseek(), fp8),
    "fp8-static": Kind("fp8", deepseek("static"), fp8, "input_scale"),
    "fp8-block": Kind(
        "fp8_block",
        deepseek(weight_block_size=[128, 128]),
        partial(_blocks, name="weight_scale_inv"),
    ),
    "compressed-nvfp4": Kind("nvfp4", compressed("NVFP4", _NVFP4), _packed, "input_global_scale"),
    "compressed-nvfp4-a16": Kind("nvfp4_a16", compressed("NVFP4A16", _NVFP4), _packed),
    "compressed-fp8-static": Kind("fp8", compressed("FP8", _FP8), fp8, "input_scale"),
    "compressed-fp8-channel": Kind("fp8", compressed("FP8_DYNAMIC", _FP8), partial(fp8, rows=1)),
    "compressed-fp8-block": Kind("fp8_block", compressed("FP8_BLOCK", _FP8), _blocks),
}
