"""Finds the routed experts of one layer, and accounts for every tensor beside them."""

from dataclasses import replace
from itertools import chain

import torch

from epmoe.checkpoints.checkpoint import Checkpoint
from epmoe.checkpoints.experts import StoredExperts
from epmoe.checkpoints.files import CONFIG
from epmoe.checkpoints.names import Layout
from epmoe.checkpoints.recognition import recognize
from epmoe.formats import Expert

# Parts of tensor names that reveal something the layer cannot compute.
_UNSUPPORTED = {
    "tid2eid": "hash routing by token id",
    "norm": "a norm inside the MoE block",
    "pre_quant_scale": "AWQ scaling of the activations",
}


class RoutedLayer:
    """What any MoE layer has. A subclass calls `_account_for` with whatever else it reads."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        self._config = config = checkpoint.config
        self._tensors = checkpoint.tensors
        self._prefix, self._naming = checkpoint.find(layer)
        self._block = self._prefix + self._naming.block
        layout = self._naming.experts.under(self._block)

        self.number = layer
        self.num_experts = config.num_experts
        self.top_k = config.top_k
        self.hidden = config.hidden
        self.intermediate = config.intermediate
        self.activation, self.limit = config.activation(layer, shared=False)
        self._routed = self._stored(self._oriented(layout), self.num_experts, self.intermediate)
        self.weight_format = self._routed.format.name
        self.family = self._routed.family

    def expert(self, e: int) -> Expert:
        """Reads the routed expert with global id `e`."""
        if not 0 <= e < self.num_experts:
            raise ValueError(f"there is no expert {e}; ids run from 0 to {self.num_experts - 1}")
        return self._routed.read(e)

    def check_shapes(self, e: int) -> None:
        """Raises unless that expert has the config's sizes, without reading it."""
        self._routed.check_shapes(e)

    def input_scales(self) -> tuple[float, torch.Tensor] | None:
        """The calibrated scale of the tokens, and that of each expert's down input, [E].

        Tokens are quantized once, before dispatch, so theirs is the maximum over all E experts.
        """
        return self._routed.calibration()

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

    def _account_for(self, others: list[str], shared: StoredExperts | None = None) -> None:
        """Requires every tensor that the layer needs, and refuses any other in its scope.

        Only names are compared, so all ranks reach the same verdict without reading an expert.
        """
        stored = [self._routed, shared] if shared else [self._routed]
        scope = self._naming.scope(self._config.is_latent)
        unused = {name for stem in scope for name in self._tensors.under(self._prefix + stem)}
        for name in sorted(unused.difference(others)):
            for part, feature in _UNSUPPORTED.items():
                if part in name:
                    raise ValueError(f"{name} means {feature}, which epmoe cannot load")

        for name in chain(others, *(experts.weight_names() for experts in stored)):
            self._tensors.require(name)
            unused.discard(name)
        unused.difference_update(*(experts.input_scale_names() for experts in stored))
        if unused:
            raise ValueError(
                f"{min(unused)} has no place in the {self._config.model_type} layer that {CONFIG} "
                "describes, and ignoring it could change the output; check that the two belong "
                "together"
            )


class LatentLayer(RoutedLayer):
    """Experts between two projections. Those, the router and any shared expert are the model's."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        super().__init__(checkpoint, layer)
        norm = self._naming.expert_norm
        names = [f"{self._block}{norm}.weight"] if norm else []
        self._account_for(names)
        #: [H]: the weight of the norm of each expert's output.
        self.expert_norm = self._tensors.read_weights(names[0], (self.hidden,)) if names else None
