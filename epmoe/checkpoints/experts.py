"""Reads experts one at a time, into one orientation whatever the checkpoint's."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from epmoe.checkpoints.files import Shape, Tensors
from epmoe.checkpoints.names import Layout
from epmoe.checkpoints.quantized import Nvfp4
from epmoe.formats import Expert, Weight


@dataclass(frozen=True)
class StoredExperts:
    """The routed experts of a layer, or its shared expert, as the checkpoint holds them."""

    tensors: Tensors
    layout: Layout
    nvfp4: Nvfp4 | None
    count: int
    hidden: int
    width: int

    @property
    def weight_format(self) -> str:
        return "nvfp4" if self.nvfp4 else "bf16"

    def weight_names(self) -> Iterator[str]:
        if self.nvfp4:
            return self._names(self.nvfp4.data, self.nvfp4.scale, self.nvfp4.global_scale)
        bias = [self.layout.bias] if self.layout.bias else []
        return self._names(self.layout.weight, *bias)

    def input_scale_names(self) -> Iterator[str]:
        return self._names(self.nvfp4.input_scale) if self.nvfp4 else iter(())

    def read(self, e: int) -> Expert:
        layout, H, I = self.layout, self.hidden, self.width
        gate: Weight | None
        if layout.gate == layout.up:
            gate, up = map(Weight, self._split(self._matrix(layout.up, e, 2 * I, H)))
        else:
            gate = self._weight(layout.gate, e, I, H) if layout.gate else None
            up = self._weight(layout.up, e, I, H)
        biases = None
        if layout.bias:
            gate_bias, up_bias = self._split(self._floats(layout.up + layout.bias, e, (2 * I,)))
            biases = gate_bias, up_bias, self._floats(layout.down + layout.bias, e, (H,))
        return Expert(gate, up, self._weight(layout.down, e, H, I), biases, self.weight_format)

    def input_scales(self) -> torch.Tensor | None:
        """[E, projections], with down last; None for weight-only and unquantized experts."""
        names = list(self.input_scale_names())
        if (
            not self.nvfp4
            or self.nvfp4.weight_only
            or self.tensors.shard_of.keys().isdisjoint(names)
        ):
            return None
        scales = [self.nvfp4.multiplier(self.tensors, name) for name in names]
        return torch.stack(scales).view(self.count, -1)

    def _names(self, *suffixes: str) -> Iterator[str]:
        for e in range(1 if self.layout.stacked else self.count):
            for projection in self.layout.projections:
                yield from (projection.format(e=e) + suffix for suffix in suffixes)

    def _weight(self, projection: str, e: int, rows: int, columns: int) -> Weight:
        if self.nvfp4:
            return self.nvfp4.read(self.tensors, projection.format(e=e), rows, columns)
        return Weight(self._matrix(projection, e, rows, columns).contiguous())

    def _matrix(self, projection: str, e: int, rows: int, columns: int) -> torch.Tensor:
        name = projection + self.layout.weight
        if self.layout.transposed:
            return self._floats(name, e, (columns, rows)).T
        return self._floats(name, e, (rows, columns))

    def _floats(self, name: str, e: int, shape: Shape) -> torch.Tensor:
        if self.layout.stacked:
            return self.tensors.read_floats(name, (self.count, *shape), e)
        return self.tensors.read_floats(name.format(e=e), shape)

    def _split(self, fused: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = (fused[0::2], fused[1::2]) if self.layout.interleaved else fused.chunk(2)
        return gate.contiguous(), up.contiguous()
