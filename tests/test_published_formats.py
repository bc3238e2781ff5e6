"""Checkpoints in every quantized format, as the libraries that publish them write them."""

import io
import json
import math
import shutil
import sys
from functools import cache

import pytest
import quantizers
import tiny_models
import torch
from huggingface_hub.utils import enable_progress_bars
from loading_rank import load_and_run
from processes import CPU, run_ranks
from quantizers import by_compressed_tensors, by_modelopt, by_transformers, tensors_of, tokens
from read_back import MLP, UP5, refused
from tiny_models import EXPERTS, LAYER, edit_json, edit_tensors

import epmoe
from epmoe.reference import row_errors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:modelopt")

CHECKPOINTS = {  # who writes it, with which preset, and its own family
    "modelopt-nvfp4": (by_modelopt, "NVFP4_DEFAULT_CFG", "nvfp4"),
    "modelopt-fp8": (by_modelopt, "FP8_DEFAULT_CFG", "fp8"),
    "modelopt-channel": (by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8"),
    "modelopt-block": (by_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8_block"),
    "modelopt-mxfp8": (by_modelopt, "MXFP8_DEFAULT_CFG", "mxfp8"),
    "modelopt-mxfp4": (by_modelopt, "MXFP4_DEFAULT_CFG", "mxfp4"),
    "compressed-nvfp4": (by_compressed_tensors, "NVFP4", "nvfp4"),
    "compressed-a16": (by_compressed_tensors, "NVFP4A16", "nvfp4_a16"),
    "compressed-fp8": (by_compressed_tensors, "FP8", "fp8"),
    "compressed-channel": (by_compressed_tensors, "FP8_DYNAMIC", "fp8"),
    "compressed-block": (by_compressed_tensors, "FP8_BLOCK", "fp8_block"),
    "compressed-mxfp8": (by_compressed_tensors, "MXFP8", "mxfp8"),
    "compressed-mxfp4": (by_compressed_tensors, "MXFP4A16", "mxfp4"),
    "deepseek": (by_transformers, "float", "fp8_block"),
    "deepseek-ue8m0": (by_transformers, "ue8m0", "fp8_block"),
}
CALIBRATED = {"modelopt-nvfp4", "modelopt-fp8", "compressed-nvfp4", "compressed-fp8"}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of a DeepSeek-V3 from `CHECKPOINTS`, and its writer's decoding of it."""
    wide = tiny_models.build("deepseek_v3", torch.bfloat16, **quantizers.WIDE)
    small = tiny_models.build("deepseek_v3", torch.bfloat16)

    @cache
    def write(name):
        writer, preset, family = CHECKPOINTS[name]
        folder = tmp_path_factory.mktemp(name)
        return folder, writer(wide if family == "fp8_block" else small, folder, preset)

    return write


@pytest.fixture
def copied(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / name)


def load(folder, family=None):
    return epmoe.MoE.from_pretrained(folder, LAYER, family, device="cpu")


def assert_rows(got, want, tolerance=1e-6):
    assert got.shape == want.shape
    assert row_errors(got.flatten(0, -2), want.flatten(0, -2)).max() < tolerance


def assert_holds(layer, decoded, block=MLP, names=PROJECTIONS, tolerance=1e-6):
    owners = [f"experts.{e}" for e in range(EXPERTS)]
    for experts, each in ((layer.experts, owners), (layer.shared.experts, ["shared_experts"])):
        for got, name in zip(experts.dequantize(), names, strict=True):
            want = torch.stack([decoded[f"{block}{owner}.{name}"] for owner in each])
            assert_rows(got, want, tolerance)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_loads_what_its_writer_decodes(written, name):
    folder, decoded = written(name)
    layer = load(folder)
    assert layer.experts.family.name == layer.shared.experts.family.name == CHECKPOINTS[name][2]
    assert_holds(layer, decoded)
    if name not in CALIBRATED:
        assert layer.token_scale is None
        return
    scales = {
        key.partition(".input_")[0]: float(1 / value if "global" in key else value)
        for key, value in tensors_of(folder).items()
        if MLP + "experts." in key and ".input_" in key
    }
    down = [scales.pop(f"{MLP}experts.{e}.down_proj") for e in range(EXPERTS)]
    assert layer.token_scale == max(scales.values())
    assert layer.experts.fc2.in_scales.tolist() == down


@pytest.mark.parametrize("name", ["modelopt-channel", "compressed-mxfp8", "deepseek"])
def test_another_family_by_name(written, name):
    folder, decoded = written(name)
    layer = load(folder, "bf16")
    assert layer.experts.family.name == "bf16"
    assert_holds(layer, decoded, tolerance=2**-8)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-nvfp4", "compressed-a16"])
def test_nvfp4_a8_is_taken_by_name_only_and_leaves_out_input_scales(written, name):
    folder, decoded = written(name)
    layer = load(folder, "nvfp4_a8")
    assert layer.experts.family.name == layer.shared.experts.family.name == "nvfp4_a8"
    assert layer.token_scale is layer.shared.token_scale is None
    assert_holds(layer, decoded)
    assert load(folder).experts.family.name in ("nvfp4", "nvfp4_a16")


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-block", "modelopt-mxfp8", "deepseek"])
@pytest.mark.parametrize("declared", [None, {"quant_algo": "MIXED_PRECISION"}])
def test_tensors_decide_where_the_config_does_not(written, copied, name, declared):
    folder = copied(name)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", quantization_config=declared)
    assert_holds(load(folder), written(name)[1])


def test_mxfp8_under_deepseeks_names(written, copied):
    folder = copied("compressed-mxfp8")
    scales = {k: v for k, v in tensors_of(folder).items() if k.endswith("weight_scale")}
    edit_tensors(folder, dict.fromkeys(scales) | {k + "_inv": v for k, v in scales.items()})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp8"})
    assert_holds(load(folder), written("compressed-mxfp8")[1])


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, changes = tiny_models.save("gpt_oss", tmp_path), {}
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(tiny_models.moe_block(model).experts, name)
        data, scales, _ = quantizers.mxfp4(weight.mT)
        blocks, name = data.unflatten(-1, (-1, 16)), f"{MLP}experts.{name}"
        changes |= {name: None, name + "_blocks": blocks, name + "_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    layer, x = load(tmp_path), tokens(tiny_models.HIDDEN).float()
    assert layer.experts.family.name == "mxfp4"
    assert_rows(layer(x), tiny_models.moe_output(model, x), 0.02)


def test_deepseek_v4_with_mxfp4_routed_and_fp8_shared_experts(tmp_path):
    model = tiny_models.build("deepseek_v4", hidden_size=256, moe_intermediate_size=128)
    decoded, changes = by_transformers(model, tmp_path, "ue8m0"), {}
    stored = tensors_of(tmp_path)
    for name in decoded:
        scale = stored[name + ".weight_scale_inv"]
        if "shared" not in name:
            data, scale, decoded[name] = quantizers.mxfp4(decoded[name])
            changes[name + ".weight"] = data.view(torch.int8)
        changes[name + ".weight_scale_inv"] = None
        changes[name + ".scale"] = scale.view(torch.float8_e8m0fnu)
    edit_tensors(tmp_path, changes)
    layer, x = load(tmp_path), tokens(256)
    assert (layer.experts.family.name, layer.shared.experts.family.name) == ("mxfp4", "fp8_block")
    block = min(decoded).partition("experts")[0]
    assert_holds(layer, decoded, block, ("w1", "w3", "w2"))
    assert_rows(layer(x), tiny_models.moe_output(model, x.float()), 0.35)


@pytest.mark.parametrize(("name", "tolerance"), [("modelopt-fp8", 0.05), ("modelopt-nvfp4", 0.17)])
def test_llama4_as_modelopt_stacks_it(tmp_path, name, tolerance):
    model = tiny_models.build("llama4_text", torch.bfloat16)
    quantizers.export_with_modelopt(model, tmp_path, CHECKPOINTS[name][1])
    layer, dense = load(tmp_path), tiny_models.moe_block(model).experts
    assert layer.experts.family.name == CHECKPOINTS[name][2]
    stored = tensors_of(tmp_path)
    assert layer.token_scale == next(v for k, v in stored.items() if "up_proj_input_scale" in k)
    wanted = (*dense.gate_up_proj.mT.chunk(2, 1), dense.down_proj.mT)
    for got, want in zip(layer.experts.dequantize(), wanted, strict=True):
        assert_rows(got, want.float(), tolerance)


def test_stacked_nvfp4_with_a_global_scale_each_for_gate_and_up(tmp_path):
    model = tiny_models.build("llama4_text", torch.bfloat16)
    quantizers.export_with_modelopt(model, tmp_path, CHECKPOINTS["modelopt-nvfp4"][1])
    before, stored = load(tmp_path), tensors_of(tmp_path)
    factors = 2.0 ** torch.arange(2 * before.num_experts).view(-1, 2)
    names = [n for n in stored if n.endswith(("up_proj_weight_scale_2", "up_proj_input_scale"))]
    edit_tensors(tmp_path, {name: stored[name].reshape(-1, 1) * factors for name in names})
    after = load(tmp_path)
    assert after.token_scale == before.token_scale * factors.max()
    wanted, got = before.experts.dequantize(), after.experts.dequantize()
    for half in (0, 1):
        assert torch.equal(got[half], wanted[half] * factors[:, half, None, None])
    assert torch.equal(got[2], wanted[2])
    factors[1, 1] = torch.nan
    edit_tensors(tmp_path, {n: factors.clone() for n in names if n.endswith("_2")})
    with pytest.raises(ValueError, match="gate_up_proj_weight_scale_2 is nan"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "transposed"), [("qwen3_vl_moe", False), ("qwen3_vl_moe", True), ("step3p7", False)]
)
def test_stacked_block_fp8(tmp_path, kind, transposed):
    tiny_models.save(kind, tmp_path, **quantizers.WIDE)
    stacks = {k: v for k, v in tensors_of(tmp_path).items() if f"s.{LAYER}." in k and v.dim() == 3}
    decoded = {}
    for name, stack in stacks.items():
        stored, decoded[name] = quantizers.block_fp8(name, stack.mT if transposed else stack)
        edit_tensors(tmp_path, stored)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    gate, up, down = load(tmp_path).experts.dequantize()
    got = dict(gate_proj=gate, up_proj=up, down_proj=down, gate_up_proj=torch.cat([gate, up], 1))
    assert len(decoded) >= 2
    for name, want in decoded.items():
        projection = name.removesuffix(".weight").rpartition(".")[2]
        assert_rows(got[projection], want.mT if transposed else want)


@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoe", "mixtral", "nemotron_h", "qwen2_moe"])
def test_other_models_as_modelopt_exports_them(tmp_path, kind):
    model, x = tiny_models.build(kind, torch.bfloat16), tokens(tiny_models.HIDDEN).float()
    quantizers.export_with_modelopt(model, tmp_path, "FP8_DEFAULT_CFG")
    assert_rows(load(tmp_path)(x), tiny_models.moe_output(model.float(), x), 0.15)


def spoiled(tensor, value):
    """With its last entry replaced."""
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("modelopt-fp8", ".weight_scale"),
        ("modelopt-fp8", ".input_scale"),
        ("compressed-channel", ".weight_scale"),
        ("deepseek", ".weight_scale_inv"),
    ],
)
def test_bad_float_scale_is_named(copied, name, suffix):
    folder = copied(name)
    scale = tensors_of(folder)[UP5 + suffix]
    values = [spoiled(scale, value) for value in (0, -1, math.nan, math.inf)]
    for wrong in (None, torch.ones(5, 7), scale.to(torch.uint8) + 1, *values):
        edit_tensors(folder, {UP5 + suffix: wrong})
        with refused(UP5 + suffix):
            load(folder)


@pytest.mark.parametrize("name", ["modelopt-mxfp8", "compressed-mxfp4"])
def test_bad_power_of_two_scale_is_named(copied, name):
    folder = copied(name)
    scale = tensors_of(folder)[UP5 + ".weight_scale"]
    for wrong in (None, spoiled(scale, 0xFF), 0 * scale, scale.float(), scale[1:]):
        edit_tensors(folder, {UP5 + ".weight_scale": wrong})
        with refused(UP5 + ".weight_scale"):
            load(folder)


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-mxfp8", "deepseek"])
def test_a_nan_code_is_named(copied, name):
    folder = copied(name)
    data = tensors_of(folder)[UP5 + ".weight"]
    edit_tensors(folder, {UP5 + ".weight": spoiled(data, -math.nan)})
    with refused(UP5 + ".weight holds nan"):
        load(folder)


def test_a_tile_of_zeros_may_have_the_scale_zero(written, copied):
    folder, want = copied("deepseek"), written("deepseek")[1][UP5].clone()
    data, scale = (tensors_of(folder)[UP5 + end] for end in (".weight", ".weight_scale_inv"))
    data[-128:, -128:] = want[-128:, -128:] = 0
    edit_tensors(folder, {UP5 + ".weight": data, UP5 + ".weight_scale_inv": spoiled(scale, 0)})
    assert_rows(load(folder).experts.dequantize()[1][5], want)


def test_other_formats_under_the_same_names_are_refused(copied):
    folder = copied("deepseek")
    declared = {"quant_method": "fp8", "weight_block_size": [160, 160]}
    edit_json(folder / "config.json", quantization_config=declared)
    with refused("weight_scale_inv is for blocks of [160, 160]"):
        load(folder)

    folder, first = copied("compressed-channel"), MLP + "experts.0.gate_proj"
    edit_tensors(folder, {UP5 + ".weight": torch.ones(32, 64, dtype=torch.int8)})
    with refused(UP5 + ".weight holds torch.int8"):
        load(folder)
    edit_tensors(folder, {first + ".weight_scale": torch.ones(32, 4)})
    with refused(first + ".weight_scale has shape [32, 4]", "no known format"):
        load(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    with refused("weight_scale belongs to experts quantized as fbgemm_fp8"):
        load(folder)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(written, monkeypatch, terminal):
    folder, _ = written("modelopt-fp8")
    enable_progress_bars()  # `epmoe generate` switches them off for its process
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    load(folder)
    assert (f"0/{EXPERTS}" in screen.getvalue()) == terminal


@pytest.mark.parametrize("setup", [CPU])
def test_modelopt_deepseek_on_one_and_eight_ranks(setup, tmp_path):
    model = tiny_models.build("deepseek_v3", torch.bfloat16, n_routed_experts=24)
    quantizers.export_with_modelopt(model, folder := tmp_path / "model", "NVFP4_DEFAULT_CFG")
    edit_json(folder / "config.json", drop=["quantization_config"])
    # Only this file describes the quantization, and it is saved as an editor on Windows would.
    declared = json.loads((path := folder / "hf_quant_config.json").read_text())
    path.write_text(
        json.dumps(dict(reversed(declared.items())), indent=2), "utf-8-sig", newline="\r\n"
    )

    x = tokens(tiny_models.HIDDEN).float()

    def answer(size):
        run_ranks(size, setup, load_and_run, folder, LAYER, x.tolist(), tmp_path)
        parts = [(tmp_path / f"{rank}-of-{size}.json").read_text() for rank in range(size)]
        return torch.cat([torch.tensor(json.loads(part)) for part in parts])

    alone = answer(1)
    assert_rows(answer(8), alone, 0.005)
    assert_rows(alone, tiny_models.moe_output(model.float(), x), 0.45)
