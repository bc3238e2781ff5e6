"""Reads experts one at a time, into one orientation whatever the checkpoint's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from epmoe.checkpoints.encodings import Encoding
from epmoe.checkpoints.files import Tensors
from epmoe.checkpoints.names import Layout
from epmoe.checkpoints.projection import Projection
from epmoe.checkpoints.quantized import data_shape, multiplier, read_weight
from epmoe.formats import BF16, NVFP4, Expert, Format, Weight


@dataclass(frozen=True)
class StoredExperts:
    """The routed experts of a layer, or its shared expert, as the checkpoint holds them."""

    tensors: Tensors
    layout: Layout
    count: int
    hidden: int
    width: int
    encoding: Encoding | None = None

    @property
    def format(self) -> Format:
        return self.encoding.format if self.encoding else BF16

    @property
    def family(self) -> str:
        """The one that runs the experts as they were quantized."""
        weight_only = self.format == NVFP4 and not self._is_calibrated()
        return "nvfp4_a16" if weight_only else self.format.name

    def weight_names(self) -> Iterator[str]:
        bias = [self.layout.bias] if self.layout.bias else []
        return self._names(
            *(self.encoding.required if self.encoding else [self.layout.weight]), *bias
        )

    def input_scale_names(self) -> Iterator[str]:
        suffix = self.encoding.input_scale if self.encoding else None
        return self._names(suffix) if suffix else iter(())

    def projections(self, e: int) -> list[Projection]:
        """Gate and up, which may be one, then down."""
        layout, H, I = self.layout, self.hidden, self.width
        first = (2 * I if layout.gate == layout.up else I, H)
        stack, index = ((self.count,), e) if layout.stacked else ((), None)
        found = []
        for name in layout.projections:
            sides = (H, I) if name == layout.down else first
            half = 0 if name == layout.gate == layout.up else None
            stored = name.format(e=e)
            found.append(
                Projection(self.tensors, stored, *sides, stack, index, layout.transposed, half)
            )
        return found

    def check_shapes(self, e: int) -> None:
        for each in self.projections(e):
            suffix, shape = self.layout.weight, each.stored_shape(each.rows, each.columns)
            if self.encoding:
                suffix, shape = self.encoding.data, data_shape(self.encoding, each)
            self.tensors.check_shape(each.name + suffix, shape)

    def read(self, e: int) -> Expert:
        *first, last = self.projections(e)
        if self.layout.gate == self.layout.up:
            *gate, up = self._halves(first[0])
        else:
            *gate, up = (_contiguous(self._weight(projection)) for projection in first)
        biases = None
        if suffix := self.layout.bias:
            fused, down_bias = (p.read(suffix, p.rows, floats=True) for p in (first[0], last))
            gate_bias, up_bias = (fused[rows].contiguous() for rows in self._split(len(fused)))
            biases = gate_bias, up_bias, down_bias
        down = _contiguous(self._weight(last))
        return Expert(gate[0] if gate else None, up, down, biases, self.format.name)

    def calibration(self) -> tuple[float, torch.Tensor] | None:
        """The largest input scale of any gate or up, and that of each down, [E]."""
        if not (self.encoding and self.encoding.input_scale and self._is_calibrated()):
            return None
        scales = [
            multiplier(self.encoding, part, self.encoding.input_scale)
            for e in range(self.count)
            for whole in self.projections(e)
            for part in ([whole] if whole.half is None else [whole, replace(whole, half=1)])
        ]
        table = torch.stack(scales).view(self.count, -1)
        return table[:, :-1].max().item(), table[:, -1].contiguous()

    def _is_calibrated(self) -> bool:
        if self.encoding is None or self.encoding.weight_only:
            return False
        return not self.tensors.shard_of.keys().isdisjoint(self.input_scale_names())

    def _names(self, *suffixes: str) -> Iterator[str]:
        for e in range(1 if self.layout.stacked else self.count):
            for projection in self.layout.projections:
                yield from (projection.format(e=e) + suffix for suffix in suffixes)

    def _weight(self, projection: Projection) -> Weight:
        if self.encoding:
            return read_weight(self.encoding, projection)
        sides = projection.rows, projection.columns
        return Weight(projection.read(self.layout.weight, *sides, floats=True))

    def _halves(self, fused: Projection) -> Iterator[Weight]:
        tile = self.format.block_rows
        if tile > 1 and (self.layout.interleaved or self.width % tile):
            raise ValueError(
                f"{fused.name} has blocks of {tile} rows that span both gate and up; "
                "use a checkpoint that stores the two apart"
            )
        weight = self._weight(fused)
        for half, rows in enumerate(self._split(fused.rows)):
            scale, factor = weight.scale, weight.global_scale
            if scale is not None and scale.dim():
                scale = scale[self._split(len(scale))[half]]
            if half and factor and self.encoding and (suffix := self.encoding.global_scale):
                factor = multiplier(self.encoding, replace(fused, half=half), suffix)
            yield _contiguous(Weight(weight.data[rows], scale, factor))

    def _split(self, rows: int) -> tuple[slice, slice]:
        """Which rows of a fused tensor are the gate's, and which are up's."""
        if self.layout.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(rows // 2), slice(rows // 2, None)


def _contiguous(weight: Weight) -> Weight:
    scale = None if weight.scale is None else weight.scale.contiguous()
    return Weight(weight.data.contiguous(), scale, weight.global_scale)
