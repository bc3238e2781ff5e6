"""Registering the plugin, and the layers that it leaves to vLLM."""

import logging
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import vllm
from blocks import Block
from stored import deepseek, modelopt
from vllm.config import KernelConfig, LoRAConfig, OffloadConfig, WeightTransferConfig
from vllm.logger import _print_info_once, _print_warning_once
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization.online.requantization import (
    is_requantization_source,
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4DynamicToken

import epmoe_vllm
from epmoe.integrations.vllm.method import EpmoeMethod

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def log(caplog):
    """vLLM's loggers do not propagate, and say each thing once."""
    _print_info_once.cache_clear()
    _print_warning_once.cache_clear()
    logger = logging.getLogger("vllm.epmoe")
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_a_second_registration_changes_nothing(log):
    before = dict(op_registry_oot)
    epmoe_vllm.register()
    assert op_registry_oot == before
    assert isinstance(Block("fp8-block").load().method, EpmoeMethod)
    assert "epmoe serves MoE layers in its family fp8_block." in log.text


def test_another_plugins_layer_is_not_displaced(monkeypatch):
    other = type("Other", (RoutedExperts,), {"__module__": "other_plugin"})
    monkeypatch.setitem(op_registry_oot, "RoutedExperts", other)
    with pytest.raises(RuntimeError, match="other_plugin has replaced vLLM's RoutedExperts"):
        epmoe_vllm.register()


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(RuntimeError, match=r"is for vLLM 0\.36, not 0\.37\.0"):
        epmoe_vllm.register()


def test_an_unknown_family_is_refused():
    with pytest.raises(ValueError, match=r"epmoe_family.*nvfp4_a16"):
        Block(options={"additional_config": {"epmoe_family": "fp4"}}).create()


def assert_left_to_vllm(block, log, name, reason):
    own, chose_kernels = RoutedExperts._get_quant_method, []

    def watched(*arguments):
        chose_kernels.append(not is_requantization_source())
        with skip_checkpoint_backend_selection():  # vLLM has no quantized kernels on this platform
            return own(*arguments)

    with patch.object(RoutedExperts, "_get_quant_method", watched):
        block.create()
    assert type(block.method).__name__ == name and chose_kernels[-1]
    assert f"epmoe leaves an MoE layer to vLLM's {name}, because {reason}" in log.text


OAI = {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
LAYERS = {
    "its activation is 'swigluoai'": {"activation": "swigluoai"},
    "its activation is 'gelu_no_mul'": {"activation": "gelu_no_mul"},
    "its 'silu' has swiglu_alpha=1.702": {"swiglu_alpha": 1.702},
    "its 'silu' has swiglu_limit=0.0": {"swiglu_limit": 0.0},
    "its 'gelu' has swiglu_limit=7.0": {"activation": "gelu", "swiglu_limit": 7.0},
    "its 'swigluoai_uninterleave' has swiglu_limit=None": OAI,
    "its 'swigluoai_uninterleave' has swiglu_beta=None": {**OAI, "swiglu_beta": None},
    "its 'situ' has activation_situ_linear_beta=None": {
        "activation": "situ",
        "activation_situ_beta": 4.0,
    },
    "its weights are torch.float16": {"params_dtype": torch.float16},
    "apply_router_weight_on_input needs top_k=1": {"apply_router_weight_on_input": True},
    "its model prescribes": {"qat_activation_key": kNvfp4DynamicToken},
}


@pytest.mark.parametrize("reason", LAYERS)
def test_layers_that_epmoe_lacks(log, reason):
    assert_left_to_vllm(Block(factory=LAYERS[reason]), log, "UnquantizedFusedMoEMethod", reason)


def test_fused_shared_experts(log):
    block = Block(factory={"n_shared_experts": 1, "fuse_shared_experts": True})
    with patch.object(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer"):  # needs a GPU
        assert_left_to_vllm(block, log, "UnquantizedFusedMoEMethod", "its shared experts are fused")


def test_a_width_that_epmoe_lacks(log):
    assert_left_to_vllm(Block(I=72), log, "UnquantizedFusedMoEMethod", "the expert width I is 72")


OPTIONS = {
    "--moe-backend asks for triton": {"kernel_config": KernelConfig(moe_backend="triton")},
    "--monokernel": {"kernel_config": KernelConfig(monokernel=True)},
    "LoRA": {"lora_config": LoRAConfig()},
    "offloading": {"offload_config": OffloadConfig(uva={"cpu_offload_gb": 1})},
    "weight transfer": {"weight_transfer_config": WeightTransferConfig()},
}


@pytest.mark.parametrize("reason", OPTIONS)
def test_options_that_need_vllms_own_experts(log, reason):
    assert_left_to_vllm(Block(options=OPTIONS[reason]), log, "UnquantizedFusedMoEMethod", reason)


PARALLEL = {
    "EPLB": {"enable_eplb": True},
    "--all2all-backend mori": {"dp_size": 2, "all2all_backend": "mori"},
}


@pytest.mark.parametrize("reason", PARALLEL)
def test_parallelism_that_needs_vllms_own_experts(log, reason):
    parallel = replace(FusedMoEParallelConfig.make_no_parallel(), **PARALLEL[reason])
    with patch.object(FusedMoEParallelConfig, "make", return_value=parallel):
        assert_left_to_vllm(Block(), log, "UnquantizedFusedMoEMethod", reason)


@pytest.mark.parametrize(
    ("config", "factory", "name", "reason"),
    [
        (deepseek(weight_block_size=[64, 64]), {}, "Fp8MoEMethod", "its FP8 blocks on this rank"),
        (deepseek(store_dtype="mxfp4"), {}, "Mxfp4MoEMethod", "epmoe does not read the weights"),
        (modelopt("NVFP4", group_size=32), {}, "ModelOptNvFp4FusedMoE", "32 of its weights share"),
        (modelopt("NVFP4"), {"has_bias": True}, "ModelOptNvFp4FusedMoE", "it has biases"),
    ],
)
def test_formats_that_epmoe_lacks(log, config, factory, name, reason):
    assert_left_to_vllm(Block(factory={"quant_config": config(), **factory}), log, name, reason)
