"""The checkpoint reader, against models that transformers saves and ModelOpt quantizes."""

import json
import math
import re
import shutil

import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import EXPERTS, HIDDEN, KINDS, LAYER, edit_json, edit_tensors, save_nvfp4

from epmoe.checkpoints import files, open_layer
from epmoe.checkpoints.models import ALIASES, MODELS, PLAIN

MLP = f"model.layers.{LAYER}.mlp."
UP5 = MLP + "experts.5.up_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
MIXED = {"quant_algo": "MIXED_PRECISION"}
ACTIVATIONS = {
    "silu": lambda g, u, L: F.silu(g.clamp(max=L)) * u.clamp(-L, L),
    "swiglustep": lambda g, u, L: F.silu(g).clamp(max=L) * u.clamp(-L, L),
    "swigluoai": lambda g, u, L: F.silu(1.702 * g.clamp(max=L)) / 1.702 * (u.clamp(-L, L) + 1),
    "gelu": lambda g, u, L: F.gelu(g) * u,
    "gelu_tanh": lambda g, u, L: F.gelu(g, approximate="tanh") * u,
    "relu2_no_mul": lambda g, u, L: u.relu().square(),
}


def decode(weight):
    if weight.scale is None:
        return weight.data
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([weight.data & 15, weight.data >> 4], -1).flatten(1).long()
    scales = weight.scale.float().repeat_interleave(16, 1) * weight.global_scale
    return torch.cat([grid, -grid])[codes] * scales


def route(x, top_k, weight, scoring_func, renormalize, routed_scaling_factor, **extra):
    """The weight of every expert for every token, [T, E]."""
    z = F.linear(x, weight, extra.get("bias"))
    scores = dict(softmax=z.softmax(-1), sigmoid=z.sigmoid(), sqrtsoftplus=F.softplus(z).sqrt())
    choice = scores[scoring_func] + extra.get("e_score_correction_bias", 0)
    if "topk_group" in extra:
        groups = choice.view(len(x), extra["num_expert_group"], -1)
        rank = groups.topk(2 if "e_score_correction_bias" in extra else 1).values.sum(-1)
        dropped = rank < rank.topk(extra["topk_group"]).values[:, -1:]
        choice = groups.masked_fill(dropped[..., None], -math.inf).flatten(1)
    weights = scores[scoring_func] * (choice >= choice.topk(top_k).values[:, -1:])
    return routed_scaling_factor * weights / (weights.sum(-1, True) if renormalize else 1)


def compute(layer, x):
    """The MoE block in plain torch, from nothing but the reader's output."""

    def run(expert, x, activation, limit):
        gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
        g = F.linear(x, decode(expert.gate), gate_bias) if expert.gate else None
        u = F.linear(x, decode(expert.up), up_bias)
        h = ACTIVATIONS[activation](g, u, limit or (math.inf if activation == "silu" else 7.0))
        return F.linear(h, decode(expert.down), down_bias)

    y = torch.zeros_like(x)
    for e, w in enumerate(route(x, layer.top_k, **layer.router).T[..., None]):
        before, after = (w, 1) if layer.weight_on_input else (1, w)
        y += after * run(layer.expert(e), before * x, layer.activation, layer.limit)
    if shared := layer.shared():
        gate = layer.shared_gate()
        output = run(shared, x, layer.shared_activation, layer.shared_limit)
        y += output if gate is None else output * (x @ gate.T).sigmoid()
    return y


def tokens():
    return torch.randn(64, HIDDEN, generator=torch.Generator().manual_seed(1))


def assert_same_block(folder, model):
    got, want = (
        compute(open_layer(folder, LAYER), tokens()),
        tiny_models.moe_output(model, tokens()),
    )
    assert ((got - want).norm(dim=-1) < 1e-5 * want.norm(dim=-1)).all()


def read_everything(folder):
    layer = open_layer(folder, LAYER)
    return compute(layer, tokens()), layer.input_scales()


def refused(*parts):
    return pytest.raises(ValueError, match=".*".join(map(re.escape, parts)))


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_block_matches_transformers(tmp_path, kind, published_names):
    model = tiny_models.build(kind)
    model.save_pretrained(tmp_path, save_original_format=published_names, max_shard_size="100KB")
    assert_same_block(tmp_path, model)


@pytest.mark.parametrize("kind", KINDS)
def test_values_are_the_modules_parameters(tmp_path, kind):
    stored = tiny_models.moe_block(tiny_models.save(kind, tmp_path, torch.bfloat16)).experts
    layer = open_layer(tmp_path, LAYER)
    assert layer.weight_format == "bf16" and layer.input_scales() is None
    assert layer.router.get("e_score_correction_bias", torch.ones(1)).dtype == torch.float32
    for e in range(EXPERTS):
        expert = layer.expert(e)
        halves = [w.data for w in (expert.gate, expert.up) if w]
        first = torch.stack(halves, 1 if kind == "gpt_oss" else 0).flatten(0, 1)
        want = (stored.gate_up_proj if expert.gate else stored.up_proj)[e], stored.down_proj[e]
        if kind in ("gpt_oss", "llama4_text"):
            want = want[0].T, want[1].T
        torch.testing.assert_close((first, expert.down.data), want, rtol=0, atol=0)
        assert all(data.is_contiguous() for data in (*halves, expert.down.data))
        assert expert.down.data.shape == (layer.hidden, layer.intermediate)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"hidden_act": "gelu"}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("mixtral", {"hidden_act": "gelu_new"}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("step3p7", {"swiglu_limits": [5.0, 0.0]}),
        ("step3p7", {"swiglu_limits_shared": None}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_options_match_transformers(tmp_path, kind, options):
    assert_same_block(tmp_path, tiny_models.save(kind, tmp_path, **options))


@pytest.mark.parametrize("model_type", sorted(MODELS.keys() - {"kimi_k2"}))
def test_defaults_are_those_of_transformers(model_type):
    step = model_type == "step3p5"  # the one text config that AutoConfig does not list
    config = (transformers.Step3p7TextConfig if step else transformers.CONFIG_MAPPING[model_type])()
    for key, value in MODELS[model_type].defaults.items():
        spellings = [name for name in (key, *ALIASES.get(key, ())) if hasattr(config, name)]
        assert {getattr(config, name) for name in spellings} == {value}, key


def test_absent_keys_take_their_defaults(tmp_path):
    model = tiny_models.save("deepseek_v3", tmp_path)
    edit_json(
        tmp_path / "config.json", drop=["routed_scaling_factor", "norm_topk_prob", "hidden_act"]
    )
    assert_same_block(tmp_path, model)


@pytest.mark.parametrize(
    ("wrapper", "kind", "inner"),
    [
        ("llama4", "llama4_text", "llama4_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_moe_text"),
        ("kimi_k25", "deepseek_v3", "kimi_k2"),
    ],
)
def test_text_model_inside_a_multimodal_one(tmp_path, wrapper, kind, inner):
    model = tiny_models.save(kind, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text()) | {"model_type": inner}
    config = {"model_type": wrapper, "hidden_size": 16, "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    old = load_file(tmp_path / "model.safetensors")
    decoys = {name.replace("model.", "draft.", 1): -tensor for name, tensor in old.items()}
    nested = {f"language_model.{name}": tensor for name, tensor in old.items()}
    edit_tensors(tmp_path, dict.fromkeys(old) | nested | decoys)
    assert_same_block(tmp_path, model)


@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN, 48])
def test_qwen3_vl_in_both_orientations(tmp_path, width):
    model = tiny_models.save("qwen3_vl_moe", tmp_path, moe_intermediate_size=width)
    assert_same_block(tmp_path, model)
    old = load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: t.mT for name, t in old.items() if ".experts." in name})
    assert_same_block(tmp_path, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    model = tiny_models.build("qwen3_moe")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    for path in tmp_path.glob("*.json"):
        reordered = dict(reversed(json.loads(path.read_text()).items()))
        path.write_text(json.dumps(reordered, indent="\t"), encoding, newline="\r\n")
    assert_same_block(tmp_path, model)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mixtral", {"model_type": "phimoe"}, ["model_type = 'phimoe'", "mixtral"]),
        ("mixtral", {"model_type": "qwen3_moe"}, ["no experts named as in qwen3_moe"]),
        ("mixtral", {"hidden_act": "relu2"}, ["hidden_act = 'relu2'", "silu"]),
        ("mixtral", {"swiglu_limit": 10}, ["swiglu_limit = 10", "mixtral"]),
        ("mixtral", {"num_experts_per_tok": 9}, ["num_experts_per_tok = 9", "1 to 8"]),
        ("mixtral", {"num_experts_per_tok": True}, ["num_experts_per_tok = True"]),
        ("mixtral", {"num_experts": 4}, ["num_experts = 4 and num_local_experts = 8"]),
        ("mixtral", {"num_local_experts": 7}, ["experts.7.w1.weight has no place"]),
        ("mixtral", {"num_local_experts": 2**30}, ["no tensor", "experts.8.w1.weight"]),
        ("granitemoe", {"intermediate_size": 16}, ["input_linear", "[8, 64, 64]", "[8, 32, 64]"]),
        ("olmoe", {"norm_topk_prob": "false"}, ["norm_topk_prob = 'false'"]),
        ("deepseek_v2", {"norm_topk_prob": True}, ["norm_topk_prob = True"]),
        ("deepseek_v3", {"scoring_func": "softmax"}, ["scoring_func = 'softmax'", "sigmoid"]),
        ("deepseek_v3", {"n_group": 3}, ["n_group = 3", "divisor"]),
        ("deepseek_v3", {"topk_group": 1}, ["topk_group = 1", "2 to 4"]),
        ("deepseek_v3", {"routed_scaling_factor": math.nan}, ["routed_scaling_factor = nan"]),
        ("deepseek_v3", {"n_shared_experts": 0}, ["shared_experts.gate_proj.weight has shape"]),
    ],
)
def test_wrong_config_is_refused(tmp_path, kind, changes, message):
    tiny_models.save(kind, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with refused(*message):
        read_everything(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "layer", "message"),
    [
        ("deepseek_v3", {"num_hidden_layers": 3}, 0, "its MoE layers are [1, 2]"),
        ("mixtral", {}, 2, "its MoE layers are [0, 1]"),
        ("mixtral", {}, -1, "its MoE layers are [0, 1]"),
        ("deepseek_v4", {}, 0, "hash routing"),
        ("nemotron_h", {"moe_latent_size": 32}, 1, "latent projections"),
        ("nemotron_h", {"mlp_bias": True}, 1, "mlp_bias = True"),
        ("step3p7", {"swiglu_limits": [0.0, -1.0]}, 1, "entry 1"),
    ],
)
def test_unsupported_layer_is_refused(tmp_path, kind, options, layer, message):
    tiny_models.save(kind, tmp_path, **options)
    with refused(message):
        open_layer(tmp_path, layer)


@pytest.mark.parametrize("e", [-1, EXPERTS])
def test_expert_id_is_checked(tmp_path, e):
    tiny_models.save("granitemoe", tmp_path)
    with refused(f"no expert {e}"):
        open_layer(tmp_path, LAYER).expert(e)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP5 + ".weight", None, "incomplete"),
        (MLP + "gate.e_score_correction_bias", None, "incomplete"),
        (MLP + "shared_experts.down_proj.weight", None, "incomplete"),
        (UP5 + ".weight", torch.ones(32, 64).to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (UP5 + ".bias", torch.ones(32), "has no place"),
        (MLP + "post_expert_norm.weight", torch.ones(64), "a norm"),
    ],
)
def test_wrong_tensor_is_named(tmp_path, name, tensor, message):
    tiny_models.save("deepseek_v3", tmp_path)
    edit_tensors(tmp_path, {name: tensor})
    with refused(name, message):
        read_everything(tmp_path)


@pytest.fixture
def sharded(tmp_path):
    """A checkpoint with one expert matrix to a shard, and its map from tensors to shards."""
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path / "model", max_shard_size="9KB")
    index = json.loads((tmp_path / "model" / files.INDEX).read_text())
    return tmp_path / "model", index["weight_map"]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b"[]", None])
@pytest.mark.parametrize("file", ["config.json", files.INDEX, "shard"])
def test_damaged_or_absent_file_is_named(sharded, file, damage):
    folder, shard_of = sharded
    path = folder / (shard_of[UP5 + ".weight"] if file == "shard" else file)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with refused(path.name):
        read_everything(folder)


def test_wrong_index_is_refused(sharded):
    folder, shard_of = sharded
    outside = shutil.copy(folder / shard_of[UP5 + ".weight"], folder.parent / "outside")
    for file, message in [
        ("../outside", "must lie inside"),
        (str(outside), "must lie inside"),
        (7, "weight_map"),
        (shard_of[MLP + "gate.weight"], f"puts {UP5}.weight in"),
    ]:
        edit_json(folder / files.INDEX, weight_map=shard_of | {UP5 + ".weight": file})
        with refused(files.INDEX, message):
            read_everything(folder)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves tmp_path/model as "org/model", linked as in the hub cache, and lists downloads."""
    snapshot, downloads = tmp_path / "0123abcd", {}
    snapshot.mkdir()

    def download(repo_id, filename, revision):
        if repo_id != "org/model":
            raise OSError("Repository Not Found")
        if not (tmp_path / "model" / filename).exists():
            raise EntryNotFoundError(filename)
        if filename not in downloads:
            (snapshot / filename).symlink_to(tmp_path / "model" / filename)
        downloads[filename] = revision
        return str(snapshot / filename)

    monkeypatch.setattr(files, "hf_hub_download", download)
    return downloads


def test_hub_supplies_only_the_shards_read(sharded, hub):
    folder, shard_of = sharded
    expert = open_layer("org/model", LAYER).expert(5)
    assert torch.equal(expert.up.data, open_layer(folder, LAYER).expert(5).up.data)
    wanted = {
        f for name, f in shard_of.items() if name.startswith((MLP + "gate.", MLP + "experts.5."))
    }
    assert len(wanted) < len(set(shard_of.values())) / 4
    assert hub == dict.fromkeys({"config.json", files.INDEX, *wanted}, "0123abcd")


def test_wrong_model_name_is_refused(sharded, hub):
    with refused("org/typo is not a local folder", "Repository Not Found"):
        open_layer("org/typo", LAYER)
    for path in (sharded[0] / "typo", str(sharded[0] / "config.json")):
        with refused(f"{path} is not a folder"):
            open_layer(path, LAYER)


@pytest.mark.parametrize("kind", ["granitemoe", "llama4_text", "step3p7"])
def test_one_expert_of_a_stack_costs_only_its_bytes(tmp_path, kind):
    tiny_models.save(kind, tmp_path)
    layer = open_layer(tmp_path, LAYER)
    with torch.profiler.profile(profile_memory=True) as profile:
        expert = layer.expert(5)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    size = 3 * expert.up.data.nbytes
    assert size <= allocated <= 2 * size  # a transposed layout is copied twice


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
        with refused(UP5 + ".weight_scale runs from"):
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
        ("qwen3_moe", {"quant_method": "fp8"}, UP5 + ".weight_scale_inv", "as fp8"),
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
        ("gpt_oss", {"quant_method": "mxfp4"}, MLP + "experts.down_proj_blocks", "as mxfp4"),
    ],
)
def test_other_quantization_is_refused(tmp_path, kind, declared, name, message):
    tiny_models.save(kind, tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=declared)
    edit_tensors(tmp_path, {name: torch.ones(1)})
    with refused(message):
        open_layer(tmp_path, LAYER)


KEYS = {"model_type", "text_config", *PLAIN}.union(
    *ALIASES.values(), *(model.defaults for model in MODELS.values())
)
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 9),
    st.sampled_from([2**31, 10**400, "", "8", "sigmoid", "gelu", "llama4", *MODELS]),
    st.floats(),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.just("model_type"), SCALARS)


@pytest.mark.parametrize(
    "kind", ["deepseek_v2", "deepseek_v4", "nemotron_h", "qwen2_moe", "step3p7"]
)
def test_any_config_gives_a_result_or_a_clear_error(tmp_path, kind):
    tiny_models.save(kind, tmp_path)
    original = json.loads((tmp_path / "config.json").read_text())
    keys = st.sampled_from(sorted(KEYS))

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(st.dictionaries(keys, VALUES, max_size=2), st.sets(keys, max_size=2))
    def check(changes, dropped):
        text = original.get("text_config", original) | changes
        text = {key: value for key, value in text.items() if key not in dropped}
        config = original | {"text_config": text} if "text_config" in original else text
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            layer = open_layer(tmp_path, LAYER)
            expert, _ = layer.expert(layer.num_experts - 1), layer.shared()
        except ValueError as error:
            assert "config.json" in str(error) or "has no experts named" in str(error)
        else:
            assert expert.up.data.shape == (layer.intermediate, layer.hidden)
            chosen = route(tokens(), layer.top_k, **layer.router) != 0
            assert (chosen.sum(-1) == layer.top_k).all()

    check()
