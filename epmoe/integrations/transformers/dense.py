"""Reads the experts that one of transformers' modules holds."""

from typing import Any

from torch import Tensor, nn

from epmoe import ExpertGroup, Experts, MoE, Router
from epmoe.errors import check_width
from epmoe.formats import FLOAT_DTYPES, Expert, Weight
from epmoe.integrations.transformers import norms
from epmoe.integrations.transformers.activations import is_gated, is_interleaved, recognize


def is_llama4(experts: nn.Module) -> bool:
    """Its experts have no flags, and take every token for every expert."""
    return type(experts).__name__ == "Llama4TextExperts"


def holds_experts(module: object) -> bool:
    """The flag comes from transformers' `use_experts_implementation`."""
    return isinstance(module, nn.Module) and (hasattr(module, "is_transposed") or is_llama4(module))


class DenseExperts:
    """Views of a module's weights. Building it refuses what `MoE` would not compute alike."""

    def __init__(self, module: Any) -> None:
        kind = type(module).__name__
        self._gated, self._interleaved = is_gated(module), is_interleaved(module)
        names = ["gate_up_proj" if self._gated else "up_proj", "down_proj"]
        if getattr(module, "has_bias", False):
            names += [f"{name}_bias" for name in names]
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        for name, tensor in tensors.items():
            if name not in (*names, norms.WEIGHT) or tensor.dtype not in FLOAT_DTYPES:
                raise ValueError(
                    f"{kind} holds {name} in {tensor.dtype}, which plain experts do not; "
                    "for a quantized checkpoint, call load"
                )
            if tensor.is_meta or hasattr(tensor, "device_mesh"):
                raise ValueError(
                    f"{kind}.{name} is offloaded or sharded; load the model without device_map "
                    "and distributed_config, or call load"
                )
        first, last, *self._biases = (tensors[name].detach() for name in names)
        transposed = is_llama4(module) or module.is_transposed
        self._first, self._last = (first.mT, last.mT) if transposed else (first, last)
        self.count, self.hidden, self.width = self._last.shape
        check_width("the hidden size H", self.hidden)
        check_width("the expert width I", self.width)
        self.activation, self.limit = recognize(module, self.width)
        self._norm = norms.expert_norm(module, self.hidden)

    def layer(
        self,
        top_k: int,
        family: str,
        group: ExpertGroup | None,
        sharded: bool = False,
        router: Router | None = None,
    ) -> MoE:
        """This rank's part of the layer. If `sharded`, the module holds only that part already."""
        total = self.count * group.size if group and sharded else self.count
        slots = group.local_experts(total) if group and not sharded else range(self.count)
        experts = Experts.from_each(
            map(self._expert, slots),
            (len(slots), self.width, self.hidden),
            family,
            (group and group.device) or self._last.device,
            activation=self.activation,
            limit=self.limit,
            columns=group.local_columns(self.width, family) if group else slice(None),
        )
        router = router and router.to(experts.device)
        norm = self._norm and self._norm.to(experts.device)
        return MoE(experts, total, top_k, group=group, router=router, expert_norm=norm)

    def _expert(self, e: int) -> Expert:
        gate, up = self._split(self._first[e])
        biases = (*self._split(self._biases[0][e]), self._biases[1][e]) if self._biases else None
        down = Weight(self._last[e].contiguous())
        return Expert(None if gate is None else Weight(gate), Weight(up), down, biases, "bf16")

    def _split(self, fused: Tensor) -> tuple[Tensor | None, Tensor]:
        if not self._gated:
            return None, fused.contiguous()
        gate, up = (fused[0::2], fused[1::2]) if self._interleaved else fused.chunk(2)
        return gate.contiguous(), up.contiguous()
