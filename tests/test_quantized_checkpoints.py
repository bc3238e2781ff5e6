"""NVFP4 checkpoints, as ModelOpt and compressed-tensors lay them out."""

import math

import pytest
import tiny_models
import torch
from read_back import (
    COMPRESSED,
    MIXED,
    MLP,
    MODELOPT,
    UP5,
    assert_same_block,
    decode,
    read_everything,
    refused,
)
from tiny_models import EXPERTS, HIDDEN, LAYER, edit_json, edit_tensors, save_nvfp4

from epmoe.checkpoints import open_layer


@pytest.mark.parametrize("shared_format", ["bf16", "nvfp4"])
@pytest.mark.parametrize("declared", [MODELOPT, COMPRESSED, {"quant_algo": "nvfp4"}, MIXED])
def test_nvfp4_matches_modelopt(tmp_path, declared, shared_format):
    scope = "experts." if shared_format == "nvfp4" else ".experts."
    assert_same_block(tmp_path, save_nvfp4(tmp_path, declared, scope=scope))
    layer = open_layer(tmp_path, LAYER)
    expert = layer.expert(2)
    assert layer.weight_format == expert.weight_format == "nvfp4"
    assert layer.shared().weight_format == shared_format
    assert expert.gate.global_scale != expert.up.global_scale
    assert (expert.up.global_scale.shape, expert.up.global_scale.dtype) == ((), torch.float32)
    torch.testing.assert_close(
        layer.input_scales(), (EXPERTS / 32, (1 + torch.arange(EXPERTS)) / 8)
    )


def test_nvfp4_without_a_gate(tmp_path):
    assert_same_block(tmp_path, save_nvfp4(tmp_path, MODELOPT, kind="nemotron_h"))
    scales = open_layer(tmp_path, LAYER).input_scales()
    torch.testing.assert_close(scales, (EXPERTS / 32, (1 + torch.arange(EXPERTS)) / 8))


@pytest.mark.parametrize(
    ("declared", "calibrated"),
    [
        (MODELOPT, False),
        (COMPRESSED, False),
        ({"quant_algo": "W4A16_NVFP4"}, True),
        (MIXED | {"quantized_layers": {MLP + "experts": {"quant_algo": "W4A16_NVFP4"}}}, True),
        (MODELOPT | {"config_groups": {"group_0": {"input_activations": None}}}, True),
    ],
)
def test_weight_only_nvfp4_has_no_input_scales(tmp_path, declared, calibrated):
    assert_same_block(tmp_path, save_nvfp4(tmp_path, declared, calibrated))
    assert open_layer(tmp_path, LAYER).input_scales() is None


@pytest.mark.parametrize("value", [None, 0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize(
    ("declared", "suffix"),
    [
        (MODELOPT, ".weight_scale_2"),
        (MODELOPT, ".input_scale"),
        (COMPRESSED, ".weight_global_scale"),
        (COMPRESSED, ".input_global_scale"),
    ],
)
def test_bad_scale_is_named(tmp_path, declared, suffix, value):
    model = save_nvfp4(tmp_path, declared)
    edit_tensors(tmp_path, {UP5 + suffix: None if value is None else torch.tensor(value)})
    with refused(UP5 + suffix):
        read_everything(tmp_path)
    if "input" in suffix:
        assert_same_block(tmp_path, model)


@pytest.mark.parametrize(
    ("byte", "where", "accepted"),
    [
        (0x7F, (3, 1), False),
        (0x7F, ..., False),
        (0xB8, (3, 1), False),
        (0, ..., False),
        (0, (3, 1), True),
    ],
)
def test_block_scales_are_checked(tmp_path, byte, where, accepted):
    save_nvfp4(tmp_path, MODELOPT)
    scale = open_layer(tmp_path, LAYER).expert(5).up.scale
    scale.view(torch.uint8)[where] = byte
    edit_tensors(tmp_path, {UP5 + ".weight_scale": scale})
    if accepted:
        assert torch.equal(open_layer(tmp_path, LAYER).expert(5).up.scale.float(), scale.float())
    else:
        with refused(UP5 + ".weight_scale ", "quantize"):
            read_everything(tmp_path)


@pytest.mark.parametrize("by_modelopt", [True, False])
def test_all_zero_expert_may_have_global_scale_zero(tmp_path, by_modelopt):
    save_nvfp4(tmp_path, MODELOPT)
    data, scale, zero, _ = tiny_models.quantize(torch.zeros(32, HIDDEN))
    changes = {".weight": data, ".weight_scale": scale, ".weight_scale_2": zero}
    if not by_modelopt:
        changes = {".weight": torch.zeros_like(data), ".weight_scale_2": zero}
    edit_tensors(tmp_path, {UP5 + suffix: tensor for suffix, tensor in changes.items()})
    assert torch.equal(decode(open_layer(tmp_path, LAYER).expert(5).up), torch.zeros(32, HIDDEN))


@pytest.mark.parametrize(
    ("kind", "declared", "name", "message"),
    [
        ("qwen3_moe", {}, UP5 + ".qweight", "as a format that no config names"),
        ("qwen3_moe", {"quant_method": "gptq"}, UP5 + ".qweight", "as gptq"),
        ("qwen3_moe", {"format": "pack-quantized"}, UP5 + ".weight_packed", "as pack-quantized"),
        ("qwen3_moe", {"quant_algo": "W4A8_AWQ"}, UP5 + ".weight_scale_2", "as W4A8_AWQ"),
        ("qwen3_moe", MODELOPT, UP5 + ".pre_quant_scale", "AWQ"),
        (
            "qwen3_moe",
            COMPRESSED | {"transform_config": {"a": 1}},
            UP5 + ".weight_packed",
            "rotate",
        ),
        ("qwen3_moe", "nvfp4", UP5 + ".weight_scale", "quantization_config in config.json"),
        ("gpt_oss", {"quant_method": "quark"}, MLP + "experts.down_proj_blocks", "as quark"),
    ],
)
def test_other_quantization_is_refused(tmp_path, kind, declared, name, message):
    tiny_models.save(kind, tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=declared)
    edit_tensors(tmp_path, {name: torch.ones(1)})
    with refused(message):
        open_layer(tmp_path, LAYER)
