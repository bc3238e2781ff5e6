"""Finds one MoE layer in a checkpoint and accounts for every tensor in it."""

import os
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from epmoe.checkpoints.checkpoint import Checkpoint
from epmoe.checkpoints.experts import StoredExperts
from epmoe.checkpoints.files import CONFIG
from epmoe.checkpoints.names import Layout, Naming
from epmoe.checkpoints.recognition import recognize
from epmoe.checkpoints.shard import Shape
from epmoe.formats import NVFP4, Expert

# Parts of tensor names that reveal something the layer cannot compute.
_UNSUPPORTED = {
    "tid2eid": "hash routing by token id",
    "latent": "latent projections around the experts",
    "norm": "a norm inside the MoE block",
    "pre_quant_scale": "AWQ scaling of the activations",
}


def open_layer(model: str | os.PathLike[str] | Checkpoint, layer: int) -> "CheckpointLayer":
    """Opens decoder layer `layer`, counted from 0, of a checkpoint folder or hub id.

    Anything malformed or unsupported raises a `ValueError`, here or when it is read.
    """
    return CheckpointLayer(model if isinstance(model, Checkpoint) else Checkpoint(model), layer)


class CheckpointLayer:
    """The description and router of an MoE layer. Experts are read on request, and not kept."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        self._config, self._tensors = config, tensors = checkpoint.config, checkpoint.tensors
        prefix, naming = checkpoint.find(layer)
        block = prefix + naming.block

        self.num_experts = config.num_experts
        self.top_k = config.top_k
        self.hidden = config.hidden
        self.intermediate = config.intermediate
        gated = naming.experts.gate is not None
        self.activation, self.limit = config.activation(layer, gated, shared=False)
        self.shared_activation, self.shared_limit = config.activation(layer, gated, shared=True)
        self.weight_on_input = config.model.weight_on_input
        self.router: dict[str, Any] = config.routing()

        layout = self._oriented(naming.experts.under(block))
        self._routed = self._stored(layout, self.num_experts, self.intermediate)
        self.weight_format = self._routed.format.name
        self.family = _own_family(self._routed)
        self._shared = self._find_shared(naming.shared.under(prefix)) if naming.shared else None
        self.shared_family = _own_family(self._shared) if self._shared else None
        self._shared_gate = None
        if self._shared and naming.shared_gate:
            self._shared_gate = f"{block}{naming.shared_gate}.weight"

        router = self._router_tensors(block, naming)
        self._account_for(block, [name for name, _ in router.values()])
        for argument, (name, shape) in router.items():
            values = tensors.read_weights(name, shape)
            self.router[argument] = values if argument == "weight" else values.float()

    def expert(self, e: int) -> Expert:
        """Reads the routed expert with global id `e`."""
        if not 0 <= e < self.num_experts:
            raise ValueError(f"there is no expert {e}; ids run from 0 to {self.num_experts - 1}")
        return self._routed.read(e)

    def check_shapes(self, e: int) -> None:
        """Raises unless that expert has the config's sizes, without reading it."""
        self._routed.check_shapes(e)

    def shared(self) -> Expert | None:
        """Reads the shared experts as one wide expert, to run with `shared_activation`."""
        return self._shared.read(0) if self._shared and self._shared.width else None

    def shared_gate(self) -> torch.Tensor | None:
        """[1, H]: the shared expert's output is multiplied by sigmoid(x @ shared_gate.T)."""
        if self._shared_gate is None or not self._config.shared_width():
            return None
        return self._tensors.read_weights(self._shared_gate, (1, self.hidden))

    def input_scales(self) -> tuple[float, torch.Tensor] | None:
        """The calibrated scale of the tokens, and that of each expert's down input, [E].

        Tokens are quantized once, before dispatch, so theirs is the maximum over all E experts.
        """
        return _calibration(self._routed)

    def shared_input_scales(self) -> tuple[float, torch.Tensor] | None:
        """The same for the shared expert."""
        return _calibration(self._shared) if self._shared else None

    def _stored(self, layout: Layout, count: int, width: int) -> StoredExperts:
        dense = StoredExperts(self._tensors, layout, count, self.hidden, width)
        encoding = recognize(layout, dense.projections(0)[0], self._config.content)
        return replace(dense, encoding=encoding)

    def _oriented(self, layout: Layout) -> Layout:
        if not (self._config.model.either_orientation and layout.stacked):
            return layout
        # One of the two may be square, but never both: that would need H = 2I and H = I.
        E, H, I = self.num_experts, self.hidden, self.intermediate
        shapes = [self._tensors.shape(name + layout.weight) for name in layout.projections]
        return replace(layout, transposed=shapes == [(E, H, 2 * I), (E, I, H)])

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

    def _account_for(self, block: str, router: list[str]) -> None:
        """Requires every tensor that the layer needs, and refuses any other in its block.

        Only names are compared, so all ranks reach the same verdict without reading an expert.
        """
        stored = [self._routed, self._shared] if self._shared else [self._routed]
        scope = (block, *(self._shared.layout.projections if self._shared else ()))
        unused = {name for stem in scope for name in self._tensors.under(stem)}
        for name in sorted(unused):
            for part, feature in _UNSUPPORTED.items():
                if part in name:
                    raise ValueError(f"{name} means {feature}, which epmoe cannot load")

        gate = [self._shared_gate] if self._shared_gate else []
        for name in chain(router, gate, *(experts.weight_names() for experts in stored)):
            self._tensors.require(name)
            unused.discard(name)
        unused.difference_update(*(experts.input_scale_names() for experts in stored))
        if unused:
            raise ValueError(
                f"{min(unused)} has no place in the {self._config.model_type} layer that {CONFIG} "
                "describes, and ignoring it could change the output; check that the two belong "
                "together"
            )


def _own_family(experts: StoredExperts) -> str:
    """The family that runs the experts as they were quantized."""
    weight_only = experts.format == NVFP4 and not experts.is_calibrated()
    return "nvfp4_a16" if weight_only else experts.format.name


def _calibration(experts: StoredExperts) -> tuple[float, torch.Tensor] | None:
    scales = experts.input_scales()
    return None if scales is None else (scales[:, :-1].max().item(), scales[:, -1].contiguous())
