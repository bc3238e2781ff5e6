"""A checkpoint's config and tensor names, read once for all its layers."""

import os
from functools import cached_property

from epmoe.checkpoints.config import Config
from epmoe.checkpoints.files import Files, Tensors
from epmoe.checkpoints.names import LAYER, Naming


class Checkpoint:
    """A folder or a hub id, opened. Pass it to `open_layer` in their place."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.files = Files(model)
        self.config = Config(self.files)
        self.tensors = Tensors(self.files)

    def find(self, layer: int) -> tuple[str, Naming]:
        """The prefix of the layer's tensor names, and which of the model's namings they follow."""
        if not self._moe_layers:
            usual = self.config.model.namings[0]
            raise ValueError(
                f"{self.files.name} has no experts named as in {self.config.model_type}, such as "
                f"model.layers.{layer}.{usual.block}{usual.experts.up.format(e=0)}"
            )
        if layer not in self._moe_layers:
            raise ValueError(
                f"layer {layer!r} of {self.files.name} is dense or absent; "
                f"its MoE layers are {sorted(self._moe_layers)}"
            )
        return self._moe_layers[layer]

    @cached_property
    def _moe_layers(self) -> dict[int, tuple[str, Naming]]:
        patterns = [(n.experts.under(n.block).pattern(), n) for n in self.config.model.namings]
        layers: dict[int, tuple[str, Naming]] = {}
        for name in self.tensors.shard_of:
            if (prefix := LAYER.match(name)) and int(prefix[1]) not in layers:
                for pattern, naming in patterns:
                    if pattern.match(name, prefix.end()):
                        layers[int(prefix[1])] = prefix[0], naming
        return layers
