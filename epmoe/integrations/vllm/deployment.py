"""The options of vLLM that epmoe follows, and those under which it leaves a layer alone."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform

from epmoe.errors import lookup
from epmoe.formats import FAMILIES, Family
from epmoe.integrations.vllm.refusal import NotServed

# With these, vLLM's runner gathers the tokens of all ranks and scatters the sums by itself.
_GATHERING = ("allgather_reducescatter", "naive")


def check_deployment(layer: RoutedExperts, config: VllmConfig) -> None:
    moe, offload = layer.moe_config, config.offload_config
    parallel = moe.moe_parallel_config
    exchanges = moe.dp_size > 1 or parallel.use_all2all_kernels
    obstacles = {
        "the GPU is AMD's": current_platform.is_rocm(),
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        f"--all2all-backend {parallel.all2all_backend} needs vLLM's own experts": (
            exchanges and parallel.all2all_backend not in _GATHERING
        ),
        "EPLB moves vLLM's own weights": parallel.enable_eplb,
        "LoRA runs inside vLLM's own experts": moe.is_lora_enabled,
        "--monokernel reads vLLM's own weights": config.kernel_config.monokernel,
        "weight transfer overwrites vLLM's own weights": config.weight_transfer_config is not None,
        "offloading moves vLLM's own weights": (
            offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
        ),
        "its shared experts are fused with the routed ones": (
            layer.expert_map_manager.num_fused_shared_experts > 0
        ),
        "its model prescribes how activations are quantized": moe.qat_activation_key is not None,
    }
    for reason, holds in obstacles.items():
        if holds:
            raise NotServed(reason)


def wanted_family(config: VllmConfig) -> Family | None:
    """From `--additional-config`."""
    options = config.additional_config
    name = options.get("epmoe_family") if isinstance(options, dict) else None
    return None if name is None else lookup("epmoe_family", name, FAMILIES)
