"""Models whose experts work between two projections: Muse Spark and Nemotron-3-Super."""

import pytest
import tiny_models
import torch
from processes import CPU, run_ranks
from read_back import MODELOPT, refused
from test_integration_transformers import TOLERANCE, assert_close, layers, logits, prompt
from tiny_models import EXPERTS, LATENT, LAYER, edit_json, edit_tensors, moe_block

import epmoe
from epmoe.integrations.transformers import convert, load, register
from epmoe.reference import row_errors

MUSE = f"model.language_model.layers.{LAYER}.mlp.experts."


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.mark.parametrize("kind", LATENT)
def test_logits_are_those_of_transformers(tmp_path, kind):
    model = tiny_models.save(kind, tmp_path, **LATENT[kind])
    want = logits(model)
    assert_close(logits(load(tmp_path, device="cpu")), want, "load")
    register()
    model.set_experts_implementation("epmoe")
    assert_close(logits(model), want, "register")
    assert_close(logits(convert(model, "bf16")), want, "convert")

    moe_block(other := tiny_models.build(kind, **LATENT[kind])).experts.down_proj.neg_()
    assert row_errors(logits(other), want).median() > 5 * TOLERANCE  # the experts matter


def _two_ranks(setup, rank, size, folder):
    dense, alone = tiny_models.build("muse_spark"), load(folder, device="cpu")
    options = dict(max_new_tokens=1 + 3 * rank, do_sample=False, eos_token_id=None)
    with setup.group(device="cpu") as group:
        model = load(folder, group=group)
        assert {layer.held for layer in layers(model)} == {tuple(group.local_experts(EXPERTS))}
        assert_close(logits(model, rank), logits(dense, rank))
        got, want = (each.generate(prompt(rank), **options) for each in (model, alone))
    assert torch.equal(got, want)


@pytest.mark.parametrize("setup", [CPU])
def test_muse_spark_on_two_ranks(tmp_path, setup):
    tiny_models.save("muse_spark", tmp_path)
    run_ranks(2, setup, _two_ranks, tmp_path)


def test_muse_spark_in_nvfp4_with_fused_tensors(tmp_path):
    model = tiny_models.save("muse_spark", tmp_path)
    experts, changes = moe_block(model).experts, {}
    for name, parts in [("gate_up_proj", 2), ("down_proj", 1)]:
        weight = getattr(experts, name)
        each = map(tiny_models.quantize, weight.flatten(0, 1).chunk(EXPERTS * parts))
        data, scale, factor, rounded = map(torch.stack, zip(*each, strict=True))
        weight.copy_(rounded.view_as(weight))
        factor = factor.view(EXPERTS, parts).squeeze(1)
        changes |= {
            MUSE + name: data.view(*weight.shape[:2], -1),
            f"{MUSE}{name}_weight_scale": scale.view(*weight.shape[:2], -1),
            f"{MUSE}{name}_weight_scale_2": factor,
            f"{MUSE}{name}_input_scale": torch.full_like(factor, 0.25),
        }
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config=MODELOPT)
    own = layers(load(tmp_path, device="cpu"))[LAYER].experts
    assert (own.family.name, own.token_scale) == ("nvfp4", 0.25)
    x = torch.randn(16, tiny_models.HIDDEN, generator=torch.Generator().manual_seed(0))
    loaded = load(tmp_path, "nvfp4_a16", device="cpu")
    assert_close(tiny_models.moe_output(loaded, x), tiny_models.moe_output(model, x))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("post_expert_norm.weight", None, "incomplete"),
        ("post_expert_norm.weight", torch.ones(EXPERTS, 48), "has shape"),
        ("down_proj_bias", torch.ones(EXPERTS, 48), ""),
    ],
)
def test_a_wrong_tensor_among_the_experts_is_named(tmp_path, name, tensor, message):
    tiny_models.save("muse_spark", tmp_path)
    edit_tensors(tmp_path, {MUSE + name: tensor})
    with refused(MUSE + name, message):
        load(tmp_path, device="cpu")


def test_a_single_layer_is_refused_with_the_remedy(tmp_path):
    tiny_models.save("muse_spark", tmp_path)
    with refused("latent projections", "transformers.load"):
        epmoe.MoE.from_pretrained(tmp_path, LAYER)


def test_a_norm_with_its_gain_last_is_refused():
    block = moe_block(model := tiny_models.build("muse_spark"))
    block.experts.post_expert_norm = block.pre_expert_norm
    with refused("normalizes each expert's output"):
        convert(model)


def test_a_norm_that_the_experts_do_not_declare_is_refused():
    """As Ergo's in transformers 5.25, which its own forward applies."""
    moe_block(model := tiny_models.build("muse_spark")).experts.has_post_expert_norm = False
    with refused("normalizes each expert's output"):
        convert(model)


def test_experts_that_call_their_norm_directly(monkeypatch):
    """As before transformers 5.26."""
    want = logits(model := tiny_models.build("muse_spark"))
    monkeypatch.delattr(type(moe_block(model).experts), "_apply_post_expert_norm", raising=False)
    assert_close(logits(convert(model, "bf16")), want)


@pytest.mark.parametrize("kind", LATENT)
def test_nan_beside_the_experts_is_named(tmp_path, kind):
    model = tiny_models.build(kind, **LATENT[kind])
    moe_block(model).gate.e_score_correction_bias[2] = torch.nan  # the logits would stay finite
    model.save_pretrained(tmp_path)
    with refused(f"layers.{LAYER}.", "gate.e_score_correction_bias", "nan"):
        load(tmp_path, device="cpu")
