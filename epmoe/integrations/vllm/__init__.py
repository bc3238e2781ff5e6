"""epmoe as the routed experts of vLLM's MoE layers. vLLM keeps the routing and communication."""

_RELEASE = "0.36"
_REPLACED = "RoutedExperts"


def register() -> None:
    """Serve the layers that this process builds from now on. A second call changes nothing."""
    import vllm

    if not vllm.__version__.startswith(f"{_RELEASE}."):  # the hooks are private to vLLM
        raise RuntimeError(
            f"epmoe's plugin is for vLLM {_RELEASE}, not {vllm.__version__}; install that release, "
            "or unset EPMOE_VLLM"
        )
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    from epmoe.integrations.vllm.layer import EpmoeRoutedExperts

    owner = op_registry_oot.get(_REPLACED)
    if owner is None:
        PluggableLayer.register_oot(EpmoeRoutedExperts, name=_REPLACED)
    elif owner is not EpmoeRoutedExperts:
        raise RuntimeError(
            f"{owner.__module__} has replaced vLLM's {_REPLACED} already; leave that plugin out "
            "of VLLM_PLUGINS, or unset EPMOE_VLLM"
        )
