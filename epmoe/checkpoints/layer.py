"""One MoE layer of a checkpoint: its routed experts, its router and its shared expert."""

import os
from typing import Any

import torch

from epmoe.checkpoints.checkpoint import Checkpoint
from epmoe.checkpoints.experts import StoredExperts
from epmoe.checkpoints.files import CONFIG
from epmoe.checkpoints.names import Layout, Naming
from epmoe.checkpoints.routed import RoutedLayer
from epmoe.checkpoints.shard import Shape
from epmoe.formats import Expert


def open_layer(model: str | os.PathLike[str] | Checkpoint, layer: int) -> "CheckpointLayer":
    """Opens decoder layer `layer`, counted from 0, of a checkpoint folder or hub id.

    Anything malformed or unsupported raises a `ValueError`, here or when it is read.
    """
    return CheckpointLayer(model if isinstance(model, Checkpoint) else Checkpoint(model), layer)


class CheckpointLayer(RoutedLayer):
    """The description and router of an MoE layer. Experts are read on request, and not kept."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        if checkpoint.config.is_latent:
            raise ValueError(
                f"{CONFIG} of {checkpoint.files.name} puts latent projections around the experts, "
                "which a layer does not compute; call epmoe.integrations.transformers.load"
            )
        super().__init__(checkpoint, layer)
        config, naming, block = self._config, self._naming, self._block
        self.shared_activation, self.shared_limit = config.activation(layer, shared=True)
        self.weight_on_input = config.model.weight_on_input
        self.router: dict[str, Any] = config.routing()

        layout = naming.shared
        self._shared = self._find_shared(layout.under(self._prefix)) if layout else None
        self.shared_family = self._shared.family if self._shared else None
        self._shared_gate = None
        if self._shared and naming.shared_gate:
            self._shared_gate = f"{block}{naming.shared_gate}.weight"

        router = self._router_tensors(block, naming)
        others = [name for name, _ in router.values()]
        self._account_for([*others, *filter(None, [self._shared_gate])], self._shared)
        for argument, (name, shape) in router.items():
            values = self._tensors.read_weights(name, shape)
            self.router[argument] = values if argument == "weight" else values.float()

    def shared(self) -> Expert | None:
        """Reads the shared experts as one wide expert, to run with `shared_activation`."""
        return self._shared.read(0) if self._shared and self._shared.width else None

    def shared_gate(self) -> torch.Tensor | None:
        """[1, H]: the shared expert's output is multiplied by sigmoid(x @ shared_gate.T)."""
        if self._shared_gate is None or not self._config.shared_width():
            return None
        return self._tensors.read_weights(self._shared_gate, (1, self.hidden))

    def shared_input_scales(self) -> tuple[float, torch.Tensor] | None:
        """As `input_scales`, for the shared expert."""
        return self._shared.calibration() if self._shared else None

    def _find_shared(self, layout: Layout) -> StoredExperts | None:
        width = self._config.shared_width()
        if not width and layout.up + layout.weight not in self._tensors.shard_of:
            return None
        shared = self._stored(layout, 1, width)
        if not width:
            shared.read(0)  # transformers saves empty tensors here; full ones fail the shape check
        return shared

    def _router_tensors(self, block: str, naming: Naming) -> dict[str, tuple[str, Shape]]:
        """The name and shape of each tensor argument of `Router`."""
        E, model = self.num_experts, self._config.model
        found: dict[str, tuple[str, Shape]] = {
            "weight": (f"{block}{naming.router}.weight", (E, self.hidden))
        }
        if model.logit_bias:
            found["bias"] = (f"{block}{naming.router}.bias", (E,))
        if model.selection_bias:
            found["e_score_correction_bias"] = (block + naming.selection_bias, (E,))
        return found
