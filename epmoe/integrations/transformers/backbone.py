"""The tensors of a checkpoint that are left to transformers, as floats that are read on demand."""

import re
import threading
from collections.abc import Collection
from dataclasses import dataclass
from types import EllipsisType
from typing import Self

import torch
from torch import Tensor

from epmoe.checkpoints import Checkpoint
from epmoe.checkpoints.names import LAYER, Layout
from epmoe.checkpoints.projection import Projection
from epmoe.checkpoints.quantized import read_weight
from epmoe.checkpoints.recognition import recognize
from epmoe.checkpoints.shard import Shape
from epmoe.formats import codec
from epmoe.weights import as_stored, decoded

_DATA = ("weight", "weight_packed")
_WEIGHT_SCALE = re.compile(r"(weight_)?(global_)?scale(_2|_inv)?")
_ACTIVATION_SCALE = re.compile(r"(input|[qkv])_(global_)?scale")  # unused: these stay unquantized
_ONE_AT_A_TIME = threading.Lock()  # transformers reads in several threads, and each needs memory


@dataclass(frozen=True)
class Lazy:
    """transformers takes this for a safetensors slice, which it indexes and then moves.

    Only the move reads, in pieces and straight to `device`: transformers itself would need
    accelerate to load anywhere but into host memory.
    """

    checkpoint: Checkpoint
    name: str
    quantized: bool
    device: torch.device

    @property
    def shape(self) -> Shape:
        tensors = self.checkpoint.tensors
        shape = tensors.shape(self.name)
        if not self.quantized:
            return shape
        if len(shape) != 2:
            raise ValueError(f"{self.name} has scales but the shape {list(shape)}; pass a matrix")
        # Integers hold pairs of 4-bit codes.
        return shape[0], shape[1] * (1 if tensors.dtype(self.name).is_floating_point else 2)

    def __getitem__(self, index: EllipsisType) -> Self:
        assert index is ...
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        with _ONE_AT_A_TIME:
            return self._decoded(dtype) if self.quantized else self._copied(dtype)

    def _copied(self, dtype: torch.dtype | None) -> Tensor:
        tensors, name, shape = self.checkpoint.tensors, self.name, self.shape
        read = tensors.read_floats if name.endswith(_DATA) else tensors.read
        if not shape or 0 in shape:
            return read(name, shape).to(self.device, dtype)
        values = torch.empty(shape, dtype=dtype or tensors.dtype(name), device=self.device)
        for rows in codec.pieces(shape, self.device):
            values[rows] = read(name, shape, rows)
        return values

    def _decoded(self, dtype: torch.dtype | None) -> Tensor:
        name, (rows, columns) = self.name.rpartition(".")[0], self.shape
        projection = Projection(self.checkpoint.tensors, name, rows, columns, (), None, False)
        encoding = recognize(Layout(None, name, name), projection, self.checkpoint.config.content)
        assert encoding is not None  # it has scales
        fmt, weight = encoding.format, read_weight(encoding, projection)
        return decoded(as_stored(weight, fmt, self.device), dtype or torch.float32)


def backbone(
    checkpoint: Checkpoint, moe_layers: Collection[int], depth: int, device: torch.device
) -> dict[str, Lazy]:
    """By name. Layers from `depth` on are a draft model's, and are left out too."""
    tensors, config = checkpoint.tensors, checkpoint.config
    ours = tuple(stem for each in config.model.namings for stem in each.scope(config.is_latent))

    def is_wanted(name: str) -> bool:
        if (prefix := LAYER.match(name)) is None:
            return True
        layer = int(prefix[1])
        is_moe = layer in moe_layers and name.startswith(ours, prefix.end())
        return layer < depth and not is_moe

    names = {name: name.rpartition(".")[::2] for name in tensors.shard_of if is_wanted(name)}
    quantized = {owner for owner, leaf in names.values() if _WEIGHT_SCALE.fullmatch(leaf)}
    quantized &= {owner for owner, leaf in names.values() if leaf in _DATA}
    found = {}
    for name, (owner, leaf) in names.items():
        if owner in quantized and leaf in _DATA:
            found[f"{owner}.weight"] = Lazy(checkpoint, name, quantized=True, device=device)
        elif not (
            _ACTIVATION_SCALE.fullmatch(leaf)
            or (owner in quantized and _WEIGHT_SCALE.fullmatch(leaf))
        ):
            found[name] = Lazy(checkpoint, name, quantized=False, device=device)
    return found
