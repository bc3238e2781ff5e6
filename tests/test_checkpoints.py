"""The checkpoint reader, against models that transformers saves and ModelOpt quantizes."""

import json
import math
import shutil

import pytest
import tiny_models
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given, settings
from hypothesis import strategies as st
from read_back import (
    MLP,
    UP5,
    assert_same_block,
    read_everything,
    refused,
    route,
    tokens,
)
from safetensors.torch import load_file, save_file
from tiny_models import EXPERTS, HIDDEN, KINDS, LAYER, edit_json, edit_tensors

from epmoe.checkpoints import files, open_layer
from epmoe.checkpoints.models import ALIASES, MODELS, PLAIN
from epmoe.checkpoints.shard import Shard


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
    if not step and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers is older than the model")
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
        ("gpt_oss", {"swiglu_alpha": 1.5}, ["swiglu_alpha = 1.5", "gpt_oss"]),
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
        (UP5 + ".weight", torch.ones(32, 64).fill_diagonal_(math.nan), "holds nan"),
        (UP5 + ".weight", torch.full((32, 64), 1e39, dtype=torch.float64), "holds inf"),
        (MLP + "gate.weight", torch.ones(8, 64).fill_diagonal_(-math.inf), "holds -inf"),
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
    with refused(*(["cannot read " + MLP + "experts."] if file == "shard" else []), path.name):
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


@pytest.mark.parametrize("path", ["./typo", "/models/org/typo", "~/typo"])
def test_a_mistyped_path_is_not_blamed_on_the_hub(path):
    with refused(f"{path} is not a folder", "check the path"):
        open_layer(path, LAYER)


@pytest.mark.parametrize("kind", ["granitemoe", "llama4_text", "step3p7"])
def test_one_expert_of_a_stack_costs_only_its_bytes(tmp_path, kind):
    tiny_models.save(kind, tmp_path)
    layer = open_layer(tmp_path, LAYER)
    with torch.profiler.profile(profile_memory=True) as profile:
        expert = layer.expert(5)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    size = 3 * expert.up.data.nbytes
    assert size <= allocated <= 2.1 * size  # a transposed layout is copied twice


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


@pytest.mark.parametrize(("lost", "name"), [(1, "c"), (40, "c"), (41, "b"), (120, "a")])
def test_a_truncated_file_is_refused_with_the_first_tensor_that_it_cuts(tmp_path, lost, name):
    save_file({each: torch.ones(10) for each in "abc"}, path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:-lost])
    with refused(f"model.safetensors is truncated: it ends before {name} "):
        Shard(path)
