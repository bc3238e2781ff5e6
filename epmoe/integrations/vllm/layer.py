"""The replacement of vLLM's `RoutedExperts`, which chooses between epmoe and vLLM for each."""

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from epmoe.integrations.vllm.activations import check_activation
from epmoe.integrations.vllm.deployment import check_deployment, wanted_family
from epmoe.integrations.vllm.method import EpmoeMethod
from epmoe.integrations.vllm.refusal import NotServed
from epmoe.integrations.vllm.storage import storage_of

logger = init_logger("vllm.epmoe")  # vLLM shows only the loggers below its own


class EpmoeRoutedExperts(RoutedExperts):
    """compressed-tensors finds the layer by the "RoutedExperts" in this name."""

    def _get_quant_method(
        self, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        try:
            method = self._serving_method(prefix, quant_config)
        except NotServed as refusal:
            reason = str(refusal)
        else:
            logger.info_once("epmoe serves MoE layers in its family %s.", method.storage.family)
            return method
        own = super()._get_quant_method(prefix, quant_config, moe_config)
        message = "epmoe leaves an MoE layer to vLLM's %s, because %s."
        logger.warning_once(message, type(own).__name__, reason)
        return own

    def _serving_method(self, prefix: str, quant_config: QuantizationConfig | None) -> EpmoeMethod:
        config = get_current_vllm_config()
        family = wanted_family(config)
        check_deployment(self, config)
        check_activation(self.moe_config)
        with skip_checkpoint_backend_selection():  # vLLM need not have a kernel for this layer
            source = super()._get_quant_method(prefix, quant_config, self.moe_config)
        storage = storage_of(source)
        if family is not None and family.weights == storage.format:
            storage = storage.as_family(family.name)
        return EpmoeMethod.in_place_of(source, storage, self)
