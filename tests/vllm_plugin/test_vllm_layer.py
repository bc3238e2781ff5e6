"""The plugin on one rank, row by row against the reference."""

import gc

import pytest
import torch
from blocks import DEVICE, NAME, Block, Shared
from stored import KINDS
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4DynamicToken
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    record_metadata_for_reloading,
)
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_checkpoint(kind):
    block = Block(kind).load()
    assert block.method.packed.experts.family.name == KINDS[kind].family
    for tokens in (1, 33):
        block.check(tokens)


@pytest.mark.interpreter
def test_the_triton_kernels(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    block = Block("modelopt-nvfp4", H=128, I=64).load()
    assert block.method.packed.kernels == "portable"
    block.check(5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_with_new_tokens(kind):
    block = Block(kind, factory={"shared_experts": Shared()}).load()
    inputs = block.batch(16)
    block(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(*inputs)
    for seed in (1, 2):
        for tensor, new in zip(inputs, block.batch(16, seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        block.verify(y, *inputs)


FEATURES = {
    "shared": {"shared_experts": Shared()},
    "factor in the router": {"routed_scaling_factor": 2.5, "shared_experts": Shared()},
    "factor on the output": {
        "routed_scaling_factor": 2.5,
        "routed_scale_mode": RoutedScaleMode.OUTPUT,
        "shared_experts": Shared(),
    },
    "limit": {"swiglu_limit": 1.5},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "swiglustep": {"activation": "swiglustep"},
    "swiglustep with a limit": {"activation": "swiglustep", "swiglu_limit": 1.5},
    "swigluoai": {
        "activation": "swigluoai_uninterleave",
        "swiglu_limit": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_beta": 1.0,
    },
    "situ": {"activation": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25},
    "no gate": {"activation": "relu2_no_mul"},
}


@pytest.mark.parametrize("kind", ["bf16", "modelopt-nvfp4"])
@pytest.mark.parametrize("feature", FEATURES)
def test_features_of_a_layer(kind, feature):
    Block(kind, factory=FEATURES[feature]).load().check()


@pytest.mark.parametrize("kind", ["fp8-static", "fp8-block", "compressed-fp8-channel"])
def test_fp8_without_a_gate(kind):
    Block(kind, factory=FEATURES["no gate"]).load().check()


@pytest.mark.parametrize("kind", ["bf16", "fp8-block"])
@pytest.mark.parametrize("activation", ["silu", "relu2_no_mul"])
def test_biases(kind, activation):
    Block(kind, factory={"has_bias": True, "activation": activation}).load().check()


@pytest.mark.parametrize("kind", ["bf16", "modelopt-nvfp4"])
def test_the_router_weight_on_the_input(kind):
    factory = {"apply_router_weight_on_input": True, "renormalize": False}
    Block(kind, K=1, factory=factory).load().check()


def test_float16_tokens():
    Block("modelopt-nvfp4", factory={"params_dtype": torch.float16}).load().check()


def test_padding_gives_zeros():
    block = Block("modelopt-nvfp4").load()
    x, logits = block.batch(8)
    x[5:] = torch.nan
    y = block(x, logits, is_padding=torch.arange(8, device=DEVICE) >= 5)
    block.verify(y[:5], x[:5], logits[:5])
    assert not y[5:].any()


@pytest.mark.parametrize(
    ("kind", "wanted", "family"),
    [
        ("modelopt-nvfp4", "nvfp4_a16", "nvfp4_a16"),
        ("compressed-nvfp4", "nvfp4_bf16tok", "nvfp4_bf16tok"),
        ("modelopt-nvfp4-a16", "nvfp4", "nvfp4"),
        ("modelopt-excluded", "nvfp4_a16", "bf16"),
        ("fp8-static", "nvfp4_a16", "fp8"),
    ],
)
def test_a_chosen_family_applies_to_weights_in_its_format(kind, wanted, family):
    options = {"additional_config": {"epmoe_family": wanted}}
    Block(kind, options=options, family=family).load().check()


def test_vllms_option_for_a_scale_per_token():
    config = KINDS["modelopt-nvfp4"].config()
    config.moe_activation_override = kNvfp4DynamicToken
    Block("modelopt-nvfp4", factory={"quant_config": config}, family="nvfp4_bf16tok").load().check()


@pytest.mark.parametrize("kind", ["bf16", "modelopt-nvfp4", "compressed-nvfp4", "fp8-static"])
def test_vllms_copy_of_the_weights_is_freed(kind):
    block = Block(kind, factory={"has_bias": kind == "bf16"})
    parameters = dict(block.create().named_parameters())  # as a model's loader holds them
    storages = {name: StorageWeakRef(p.untyped_storage()) for name, p in parameters.items()}
    block.read().finish()
    gc.collect()
    assert storages and not [name for name, storage in storages.items() if not storage.expired()]
    assert not block.runner.state_dict()
    block.finish().check()  # a second pass over the model finds nothing to do


@pytest.mark.parametrize(
    ("kind", "tensor", "parameter"),
    [
        ("modelopt-nvfp4", "4.up_proj.weight_scale_2", "w13_weight_scale_2"),
        ("modelopt-nvfp4", "4.gate_proj.input_scale", "w13_input_scale"),
        ("compressed-nvfp4", "4.down_proj.input_global_scale", "w2_input_global_scale"),
        ("fp8-block", "4.down_proj.weight_scale_inv", "w2_weight_scale_inv"),
    ],
)
def test_a_missing_scale_is_refused(kind, tensor, parameter):
    block = Block(kind)
    del block.checkpoint[tensor]
    with pytest.raises(ValueError, match=f"{NAME}: {parameter} of local expert 4 is not in the"):
        block.load()


@pytest.mark.parametrize("kind", ["bf16", "modelopt-nvfp4", "compressed-nvfp4", "fp8-block"])
def test_vllms_dummy_weights(kind):
    block = Block(kind)
    for name, tensor in block.create().named_parameters():
        with torch.no_grad():
            initialize_single_dummy_weight(tensor, name=name)
    y = block.finish()(*block.batch(4))
    assert y.isfinite().all()


def test_reloading_is_refused():
    block = Block()
    record_metadata_for_reloading(block.create())
    block.read().finish()
    initialize_layerwise_reload(block.runner)
    with pytest.raises(RuntimeError, match="cannot load weights a second time"):
        block.read()
        finalize_layerwise_reload(block.runner, None)
