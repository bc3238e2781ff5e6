"""Whole transformers models on epmoe's layers, against transformers' own logits and text."""

import argparse
import gc
import io
import shutil
import weakref
from contextlib import redirect_stdout
from functools import partial

import pytest
import quantizers
import tiny_models
import tokenizers
import torch
import transformers
from processes import CPU, PEER, run_ranks
from read_back import COMPRESSED, MODELOPT
from tiny_models import EXPERTS, edit_json, edit_tensors, moe_block
from torch.distributed.device_mesh import init_device_mesh

import epmoe
from epmoe import cli
from epmoe.checkpoints import CheckpointLayer
from epmoe.checkpoints.files import Tensors
from epmoe.integrations.transformers import convert, in_step, load, register, registry
from epmoe.reference import row_errors

KINDS = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "granitemoe"]
KINDS += ["nemotron_h"]  # which has no gate
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SETUPS = [CPU, PEER[1]]
TOLERANCE = 0.02  # the experts round to bf16; the models are float32


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in KINDS:
        tiny_models.save(kind, root / kind)
    save_tokenizer(root / "granitemoe")
    return root


def save_tokenizer(folder):
    """Its words are the ids."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "3 {{ messages[0].content }} 4"
    tokenizer.save_pretrained(folder)


def continuation(text):
    ids = torch.tensor([[int(word) for word in text.split()]])
    output = tiny_models.build("granitemoe").generate(ids, max_new_tokens=4)
    return " ".join(map(str, output[0, ids.shape[1] :].tolist()))


def prompt(rank=0, device="cpu"):
    """With these seeds no router is near a tie, which an earlier layer's rounding could turn."""
    seed, length = [(20, 5), (118, 4)][rank]
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, 32, (2, length), generator=generator).to(device)


def logits(model, rank=0):
    return model(prompt(rank, model.device), use_cache=False).logits.flatten(0, 1).cpu()


def assert_close(got, want, what=None, tolerance=TOLERANCE):
    errors = row_errors(got, want)
    assert errors.max() < tolerance, (what, errors)


def layers(model):
    return [m for m in model.modules() if isinstance(m, epmoe.MoE) and m.num_experts > 1]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_logits_on_one_rank(saved, kind, where):
    model = tiny_models.build(kind)
    want = logits(model)
    dense = weakref.ref(moe_block(model).experts.down_proj)
    assert convert(model.to(where), "bf16") is model
    assert dense() is None
    assert_close(logits(model), want, "convert")
    assert_close(logits(load(saved / kind, device=where)), want, "load")

    moe_block(silenced := tiny_models.build(kind)).experts.down_proj.zero_()
    assert row_errors(logits(silenced), want).median() > 5 * TOLERANCE  # the experts matter


def _two_ranks(setup, rank, size, saved):
    """One pair of processes for everything, since each takes seconds to import transformers."""
    _logits(setup, rank, saved)
    _different_lengths(setup, rank, saved)
    _failure_inside_a_pass(setup, rank, saved)
    _expert_parallel_registry(setup, rank, size)
    _command_with_three_prompts(setup, rank, saved)


def _logits(setup, rank, saved):
    device = setup.backend.device
    read, expert, names, tensor = set(), CheckpointLayer.expert, [], Tensors.read
    CheckpointLayer.expert = lambda self, e: read.add(e) or expert(self, e)
    Tensors.read = lambda self, *given: names.append(given) or tensor(self, *given)
    for kind in KINDS:
        model = tiny_models.build(kind)
        want = logits(model, rank)
        with setup.group(device=device) as group:
            own = tuple(group.local_experts(EXPERTS))
            converted = convert(model, "bf16", group).to(device)
            for each in (converted, load(saved / kind, group=group)):
                assert {layer.held for layer in layers(each)} == {own}
                assert_close(logits(each, rank), want, kind)
    assert read == set(own) and len(own) == EXPERTS // 2
    for name, shape, *index in names:
        if ".experts." in name and len(shape) == 3:
            assert index[0] in own, name
        elif (e := name.partition(".experts.")[2].partition(".")[0]).isdigit():
            assert int(e) in own, name


def _different_lengths(setup, rank, saved):
    device = setup.backend.device
    ids = prompt(rank, device)[:1]
    options = dict(max_new_tokens=2 + 4 * rank, do_sample=False, eos_token_id=None)
    options |= dict(output_logits=True, return_dict_in_generate=True)

    def generate(model):
        return torch.cat(model.generate(ids, **options).logits).cpu()

    for kind, make in [
        ("deepseek_v3", lambda **given: load(saved / "deepseek_v3", device=device, **given)),
        ("llama4_text", lambda **given: load(saved / "llama4_text", device=device, **given)),
        ("mixtral", lambda **given: convert(tiny_models.build("mixtral").to(device), **given)),
    ]:
        want = generate(make(family="bf16"))
        assert len(want) == options["max_new_tokens"]
        with setup.group(device=device) as group:
            model = make(family="bf16", group=group)
            with in_step(model):  # rank 0 has no prompt, even for the warm-up
                for _ in range(2 * rank):
                    assert_close(generate(model), want, kind, 1e-3)
            assert_close(generate(model), want, kind, 1e-3)
            if rank:
                assert_close(generate(model), want, kind, 1e-3)
            else:  # an error between passes leaves the others unharmed
                with pytest.raises(ValueError, match="no_such_option"):
                    model.generate(ids, no_such_option=1)


def _failure_inside_a_pass(setup, rank, saved):
    with setup.group(device=setup.backend.device) as group:
        model = load(saved / "mixtral", group=group)
        if rank:
            model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError if rank else epmoe.GroupError):
            model.generate(prompt(rank, model.device), max_new_tokens=3)


def _expert_parallel_registry(setup, rank, size):
    try:
        from transformers.distributed.expert_parallel import apply_expert_parallelism
    except ImportError:  # transformers 5.17 has no such registry
        return
    register(max_tokens=40, transport=setup.transport)
    device = setup.backend.device
    mesh = init_device_mesh(device.type, (size, 1), mesh_dim_names=("ep", "alone"))
    plan = {}
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        plan |= {f"{experts}.{name}": "grouped_gemm" for name in ("gate_up_proj", "down_proj")}
        plan[experts] = "ep_dispatch_experts"
    for tp, batch in [("alone", rank), ("ep", 0)]:  # a batch for each rank, and one for both
        model = tiny_models.build("mixtral")
        want = logits(model, batch)
        apply_expert_parallelism(model.to(device), mesh["ep"], mesh[tp], plan, "epmoe")
        assert_close(got := logits(model, batch), want, tp)
        assert row_errors(got, want).min() > 1e-4  # transformers' own experts would not round
        packed = registry._PACKED[moe_block(model).experts][1]
        logits(model, batch)
        assert registry._PACKED[moe_block(model).experts][1] is packed


def _command_with_three_prompts(setup, rank, saved):
    prompts = ["5 9 11", "7", "20 21 22 23 24"]
    cli.generate.add_arguments(parser := argparse.ArgumentParser())
    given = [str(saved / "granitemoe"), "--raw", "--max-new-tokens=4"]
    options = parser.parse_args([*given, *(f"--prompt={text}" for text in prompts)])
    with redirect_stdout(io.StringIO()) as printed:
        assert cli.generate.run(options, setup.backend.device) == 0
    want = "".join(f"> {text}\n{continuation(text)}\n\n" for text in prompts)
    assert printed.getvalue() == ("" if rank else want)


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks(saved, setup):
    run_ranks(2, setup, _two_ranks, saved)


@pytest.mark.parametrize("declared", [MODELOPT, COMPRESSED], ids=["modelopt", "compressed"])
def test_loads_quantized_experts(tmp_path, declared):
    want = logits(tiny_models.save_nvfp4(tmp_path, declared, calibrated=False, scope="experts."))
    model = load(tmp_path, device="cpu")
    assert [layer.experts.family.name for layer in layers(model)] == ["nvfp4_a16"]
    assert_close(logits(model), want)


@pytest.mark.parametrize("declared", [MODELOPT, COMPRESSED], ids=["modelopt", "compressed"])
def test_decodes_other_quantized_projections(tmp_path, declared):
    rounded = tiny_models.save_nvfp4(tmp_path, declared, scope="layers.0.mlp.")
    edit_tensors(tmp_path, {"model.layers.0.self_attn.o_proj.k_scale": torch.ones(())})
    dense = partial(moe_block, layer=0)
    got = dense(load(tmp_path, device="cpu")).state_dict()
    torch.testing.assert_close(got, dense(rounded).state_dict(), rtol=1e-6, atol=0)


def test_decodes_attention_in_each_kind_of_fp8(tmp_path):
    model = tiny_models.save("qwen3_moe", tmp_path, hidden_size=256, head_dim=64)
    attention, prefix = model.model.layers[1].self_attn, "model.layers.1.self_attn."
    changes, tiled = quantizers.block_fp8(f"{prefix}q_proj.weight", attention.q_proj.weight)
    want = {"q_proj": tiled}
    for name, scale in [("k_proj", torch.tensor(3e-4)), ("o_proj", 3e-4 + torch.rand(256, 1))]:
        codes = (attention.get_submodule(name).weight / scale).to(torch.float8_e4m3fn)
        changes |= {f"{prefix}{name}.weight": codes, f"{prefix}{name}.weight_scale": scale}
        want[name] = codes.float() * scale
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    loaded = load(tmp_path, device="cpu").model.layers[1].self_attn
    got = {name: loaded.get_submodule(name).weight for name in want}
    torch.testing.assert_close(got, want, rtol=1e-6, atol=0)


def test_load_refuses_an_activation_with_other_constants(tmp_path):
    tiny_models.save("gpt_oss", tmp_path, swiglu_alpha=1.5)
    with pytest.raises(ValueError, match="swiglu_alpha"):
        load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("o_proj.weight", None, "is missing"),
        ("o_proj.weight", torch.ones(3, 3), "has another shape"),
        ("o_proj.weight", torch.ones(64, 64).to(torch.float8_e4m3fn), "holds torch.float8"),
        ("o_proj.pre_quant_scale", torch.ones(64), "has no place"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, tensor, message):
    tiny_models.save("mixtral", tmp_path)
    edit_tensors(tmp_path, {f"model.layers.0.self_attn.{name}": tensor})
    with pytest.raises(ValueError, match=f"layers.0.self_attn.{name} {message}"):
        load(tmp_path, device="cpu")


def test_load_names_the_key_of_an_unknown_activation(tmp_path):
    tiny_models.save("mixtral", tmp_path)
    tiny_models.edit_json(tmp_path / "config.json", hidden_act="SILU")
    with pytest.raises(ValueError, match=r"hidden_act.*SILU.*silu"):
        load(tmp_path, device="cpu")


def test_load_keeps_the_generation_config_and_skips_the_draft_layer(tmp_path):
    model = tiny_models.build("mixtral")
    model.generation_config.eos_token_id = [2, 17]
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(4, 4)})
    loaded = load(tmp_path, device="cpu", dtype=torch.bfloat16)
    assert loaded.generation_config.eos_token_id == [2, 17]
    assert logits(loaded).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "options", "activation"),
    [
        ("mixtral", dict(hidden_act="gelu"), "gelu"),
        ("mixtral", dict(hidden_act="gelu_pytorch_tanh"), "gelu_tanh"),
        ("deepseek_v4", {}, "silu"),  # with a limit
        ("step3p7", {}, "swiglustep"),
        ("llama4_text", dict(num_experts_per_tok=2), "silu"),
    ],
)
def test_activations_are_recognized(kind, options, activation):
    model = tiny_models.build(kind, **options)
    if kind == "step3p7" and not hasattr(moe_block(model).experts, "has_gate"):
        pytest.skip("this transformers keeps Step outside its experts interface")
    x = torch.randn(16, tiny_models.HIDDEN, generator=torch.Generator().manual_seed(0))
    want = tiny_models.moe_output(model, x)
    assert layers(convert(model, "bf16"))[-1].experts.activation.name == activation
    assert_close(tiny_models.moe_output(model, x), want)


def test_a_loaded_model_has_no_router_logits_whatever_its_config_says(tmp_path):
    tiny_models.save("mixtral", tmp_path, output_router_logits=True)
    model = load(tmp_path, device="cpu")
    assert_close(logits(model), logits(tiny_models.build("mixtral")))
    with pytest.raises(ValueError, match="convert it"):
        model(prompt(), output_router_logits=True)
    with pytest.raises(ValueError, match=r"dtype is torch\.float64"):
        load(tmp_path, dtype=torch.float64)


def _clamped_in_secret(fused):
    gate, up = fused.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up.clamp(max=500)


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("mixtral", "act_fn", torch.nn.ReLU(), "activation"),
        ("mixtral", "_apply_gate", _clamped_in_secret, "activation"),
        ("gpt_oss", "alpha", 1.7, "activation"),
        ("gpt_oss", "is_concatenated", True, "activation"),
        ("mixtral", "has_post_expert_norm", True, "normalizes"),
        ("mixtral", "down_proj_scale_inv", torch.nn.Parameter(torch.ones(1)), "call load"),
    ],
)
def test_unknown_experts_are_refused_and_the_model_is_left_alone(kind, name, value, message):
    model = tiny_models.build(kind)
    setattr(moe_block(model).experts, name, value)
    with pytest.raises(ValueError, match=message):
        convert(model)
    assert not layers(model)


def test_a_converted_model_is_neither_converted_nor_saved(tmp_path):
    model = convert(tiny_models.build("mixtral"))
    assert {layer.experts.family.name for layer in layers(model)} == {"nvfp4"}
    with pytest.raises(ValueError, match="converted already"):
        convert(model)
    with pytest.raises(TypeError, match="in memory only"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h"])
def test_experts_implementation(saved, kind, where):
    register()
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(saved / kind, experts_implementation="epmoe").to(where)
    model.requires_grad_(False)
    converted = convert(tiny_models.build(kind).to(where), "bf16")
    assert_close(logits(model), logits(converted), tolerance=1e-5)

    for each in (model, plain := tiny_models.build(kind)):  # new weights are packed anew
        moe_block(each).experts.down_proj.neg_()
    assert_close(logits(model), logits(plain))

    experts = moe_block(model).experts
    x, weights = torch.ones(1, tiny_models.HIDDEN, device=where), torch.ones(1, 2, device=where)
    elsewhere, twice = torch.tensor([[[1, EXPERTS]], [[1, 1]]], device=where)
    assert_close(2 * experts(x, elsewhere, weights).cpu(), experts(x, twice, weights).cpu())
    packed = weakref.ref(experts)
    del model, experts
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize("option", ["famly", "max_token", "replicated_over"])
def test_register_refuses_an_option_that_it_would_not_use(option):
    with pytest.raises(ValueError, match=f"'{option}'; choose one of: max_tokens, transport"):
        register(name="mistyped", **{option: "nvfp4"})
    assert "mistyped" not in registry.ExpertsInterface()


def test_experts_implementation_notices_a_new_weight_at_the_old_address():
    register()
    (model := tiny_models.build("mixtral")).set_experts_implementation("epmoe")
    block, x = moe_block(model), torch.randn(1, 4, tiny_models.HIDDEN)
    memory, results = block.experts.down_proj.numpy().copy(), []
    for _ in range(2):
        memory *= -1
        block.experts.down_proj = torch.nn.Parameter(torch.from_numpy(memory), False)
        results.append(block(x))
    assert results[0].any() and torch.equal(results[0], -results[1])


def test_experts_implementation_compiles_whole_after_a_first_call():
    register()
    (model := tiny_models.build("mixtral")).set_experts_implementation("epmoe")
    x = torch.randn(1, 4, tiny_models.HIDDEN)
    for block in (moe_block(model, 0), moe_block(model, 1)):  # each keeps its own weights
        want, compiled = block(x), torch.compile(block, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x), want)
        block.experts.down_proj.neg_()
        assert torch.equal(block(x), -want) and torch.equal(compiled(x), -want)


def command(folder, *arguments):
    return cli.main(["generate", str(folder), "--device=cpu", "--max-new-tokens=4", *arguments])


def test_the_command_uses_the_chat_template(saved, capfd):
    assert command(saved / "granitemoe", "--prompt=5 9 11") == 0
    assert capfd.readouterr() == (f"{continuation('3 5 9 11 4')}\n", "")
    assert continuation("3 5 9 11 4") != continuation("5 9 11")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_reads_json_as_editors_save_it(saved, tmp_path, capfd, encoding):
    folder = shutil.copytree(saved / "granitemoe", tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert command(folder, "--prompt=5 9 11") == 0
    assert capfd.readouterr().out == f"{continuation('3 5 9 11 4')}\n"


def test_the_commands_errors_take_one_line(tmp_path, capfd):
    save_tokenizer(tmp_path)
    assert command(tmp_path, "--raw", "--prompt=") == 2
    assert capfd.readouterr().err.startswith("epmoe: error: the prompt '' has no tokens")
    assert command(tmp_path, "--prompt=5") == 2
    assert capfd.readouterr().err.startswith(f"epmoe: error: {tmp_path} has no file config.json")
    (tmp_path / "chat_template.jinja").write_text("{{ (")
    assert command(tmp_path, "--prompt=5") == 2
    assert capfd.readouterr().err.endswith("; pass --raw\n")
    (tmp_path / "tokenizer.json").write_text("{}")
    assert command(tmp_path, "--prompt=5") == 2
    assert f"cannot use the tokenizer of {tmp_path}" in capfd.readouterr().err
