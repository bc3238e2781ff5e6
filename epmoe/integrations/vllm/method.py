"""A quantization method that lets vLLM load the weights, packs them, and runs epmoe on them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from epmoe import Experts, MoE, Router, Weight, supports
from epmoe.integrations.vllm.refusal import NotServed
from epmoe.integrations.vllm.storage import FIRST, SECOND, Storage

_DUMMY_SCALE = 2.0**-6


class EpmoeMethod(FusedMoEMethodBase):
    """`source` is vLLM's method for the checkpoint. It only makes the parameters to load into."""

    def __init__(self, source: FusedMoEMethodBase, storage: Storage, router: Router) -> None:
        super().__init__(source.moe)
        self.source, self.storage, self._router = source, storage, router
        self.packed: MoE | None = None
        self._created: list[str] = []

    @classmethod
    def in_place_of(
        cls, source: FusedMoEMethodBase, storage: Storage, layer: RoutedExperts
    ) -> "EpmoeMethod":
        config = source.moe
        router = Router(apply_router_weight_on_input=layer.apply_router_weight_on_input)
        is_supported, reason = supports(
            storage.family,
            config.hidden_dim,
            config.intermediate_size_per_partition,
            config.num_experts,
            config.experts_per_token,
            device=config.device,
            activation=config.activation.value,
            router=router,
        )
        if not is_supported:
            raise NotServed(reason)
        # vLLM's weight loader looks for "ModelOpt" and "Compressed" in the name of the class.
        named = type(f"Epmoe{type(source).__name__}", (cls,), {"__module__": __name__})
        return named(source, storage, router)

    def uses_weight_scale_2_pattern(self) -> bool:
        return self.source.uses_weight_scale_2_pattern()

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """It describes vLLM's own kernels."""
        return None

    def create_weights(self, layer: RoutedExperts, *arguments: Any, **keywords: Any) -> None:
        before = set(layer._parameters)
        self.source.create_weights(layer, *arguments, **keywords)
        self._created = [name for name in layer._parameters if name not in before]
        for name in self.storage.scale_names():
            scale = getattr(layer, name)
            scale.dummy_weight_value = _DUMMY_SCALE  # --load-format dummy would draw negative ones
            if scale.dtype == torch.float32:
                scale.data.fill_(torch.nan)  # so that one which is never loaded shows

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.packed is not None:
            if any(hasattr(layer, name) for name in self._created):
                raise RuntimeError(
                    f"{layer.layer_name}: epmoe cannot load weights a second time; restart vLLM"
                )
            return
        try:
            self._check_loaded(layer)
            experts = self._pack(layer)
        except ValueError as error:
            raise ValueError(f"{layer.layer_name}: {error}") from error
        shape = (self.moe.num_experts, self.moe.experts_per_token)
        self.packed = MoE(experts, *shape, router=self._router, expert_map=layer.expert_map)
        for name in self._created:
            parameter = getattr(layer, name)
            parameter.data = parameter.data.new_empty(0)  # a loader may still hold the object
            delattr(layer, name)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: torch.nn.Module | None,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """This rank's partial sum. vLLM's runner adds the shared experts and the other ranks."""
        if self.packed is None:
            raise RuntimeError(f"{layer.layer_name}: call process_weights_after_loading first")
        return self.packed(x, topk_ids=topk_ids, topk_weights=topk_weights)

    def _check_loaded(self, layer: RoutedExperts) -> None:
        for name in self.storage.scale_names():
            scale = getattr(layer, name).data
            if scale.dtype == torch.float32 and len(missing := scale.isnan().nonzero()):
                raise ValueError(
                    f"{name} of local expert {int(missing[0, 0])} is not in the checkpoint, or is "
                    "NaN; quantize it again"
                )

    def _pack(self, layer: RoutedExperts) -> Experts:
        config = self.moe
        first, down = (self.storage.read(layer, matrix) for matrix in (FIRST, SECOND))
        token_scale = None if first.input_scale is None else self._largest(first.input_scale)
        parts = map(self._split, (first.data, first.scale, first.global_scale))
        gate, up = (
            None if data is None else Weight(data, scale, global_scale, token_scale)
            for data, scale, global_scale in zip(*parts, strict=True)
        )
        assert up is not None
        options = {
            "family": self.storage.family,
            "activation": config.activation.value,
            "limit": config.swiglu_limit,
        }
        if config.has_bias:  # of ranks that split I, vLLM gives only the first a down bias
            options["biases"] = (*self._split(layer.w13_bias.data), layer.w2_bias.data)
        if self.storage.format.quantized:
            return Experts.from_quantized(gate, up, down, **options)
        return Experts.from_dense(
            None if gate is None else gate.data, up.data, down.data, **options
        )

    def _split(self, tensor: Tensor | None) -> tuple[Tensor | None, ...]:
        """Gate's part and up's, of anything that belongs to `FIRST`."""
        is_fused = self.moe.is_act_and_mul
        return tensor.chunk(2, 1) if tensor is not None and is_fused else (None, tensor)

    def _largest(self, scales: Tensor) -> Tensor:
        """Over all experts, of which vLLM has loaded only this rank's. Collective."""
        largest = torch.tensor(
            max(scales.flatten().tolist(), default=0.0), dtype=torch.float32, device="cpu"
        )
        if self.moe.use_ep:
            dist.all_reduce(largest, dist.ReduceOp.MAX, get_ep_group().cpu_group)
        return largest
