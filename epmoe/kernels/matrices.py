"""One projection of every local expert, packed, with what its GEMM applies to the result."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from epmoe.formats import Activation, Format, Matrix, codec
from epmoe.kernels.packing import RUN, SIDE, Packing, step_columns


@dataclass(frozen=True)
class Matrices:
    """E matrices of `parts` x `width` rows and `depth` columns. See `Problem` for the tensors."""

    packing: Packing
    parts: int  # 2 for gate and up together
    width: int
    depth: int
    words: Tensor
    scales: Tensor | None
    alphas: Tensor
    channel_scales: Tensor | None = None
    biases: Tensor | None = None
    activation: Activation | None = None
    limits: Tensor | None = None
    in_scales: Tensor | None = None
    out_format: Format | None = None
    out_scales: Tensor | None = None

    @classmethod
    def allocate(
        cls, packing: Packing, shape: tuple[int, int, int, int], device: torch.device
    ) -> "Matrices":
        """`shape` is (experts, parts, width, depth)."""
        count, parts, width, depth = shape
        fmt, columns = packing.format, step_columns(packing)
        grid = (count, -(-parts * width // SIDE), -(-depth // columns))
        with torch.device("cpu"):  # one step of one block shows the sizes and types
            codes = codec.from_bytes(torch.zeros(SIDE, fmt.row_bytes(columns)).byte(), fmt)
            ones = torch.ones(SIDE, fmt.row_blocks(columns)) if fmt.block else None
            sample = packing.pack(codes, None if ones is None else ones.to(fmt.scale_storage))
        words, scales = (
            part if part is None else part.new_empty(*grid, part.numel(), device=device)
            for part in sample
        )
        assert words is not None
        alphas = torch.empty(count, 2, dtype=torch.float32, device=device)
        return cls(packing, parts, width, depth, words, scales, alphas)

    def with_expert(self, expert: int, parts: list[Matrix]) -> "Matrices":
        """Pack one expert's parts, which are on this device and in this format."""
        fmt, columns = self.packing.format, self.words.shape[2] * step_columns(self.packing)
        for rows in codec.pieces((self.width, self.parts, columns), self.words.device):
            cut = [part.rows(rows) for part in parts]
            codes = self._joined([part.codes for part in cut], columns)
            scales = [part.scales for part in cut if part.scales is not None]
            joined = self._joined(scales, fmt.row_blocks(columns)) if scales else None
            blocks = slice(rows.start * self.parts // SIDE, rows.stop * self.parts // SIDE)
            self.words[expert, blocks], packed = self.packing.pack(codes, joined)
            if self.scales is not None and packed is not None:
                self.scales[expert, blocks] = packed
        factors = [part.factor for part in parts]
        if all(factor.dim() == 0 for factor in factors):
            self.alphas[expert] = torch.stack(factors)
            return self
        self.alphas[expert] = 1
        each = [factor.flatten().expand(self.width) for factor in factors]
        return replace(self, channel_scales=self._with_rows(self.channel_scales, 1, expert, each))

    def with_bias(self, expert: int, parts: list[Tensor]) -> "Matrices":
        return replace(self, biases=self._with_rows(self.biases, 0, expert, parts))

    def _with_rows(self, table: Tensor | None, fill: int, at: int, parts: list[Tensor]) -> Tensor:
        """A float32 for each row of each expert."""
        if table is None:
            table = self.alphas.new_full((len(self.alphas), self.words.shape[1] * SIDE), fill)
        table[at] = self._joined([part[:, None].float() for part in parts], 1)[:, 0]
        return table

    def _joined(self, parts: list[Tensor], columns: int) -> Tensor:
        """Interleave the parts' rows, and pad with zeros to whole blocks and to `columns`."""
        rows = torch.stack([part.unflatten(0, (-1, RUN)) for part in parts], 1).flatten(0, 2)
        missing = (0, columns - rows.shape[1], 0, -len(rows) % SIDE)
        return pad(rows, missing) if any(missing) else rows

    def split(self, rows: Tensor) -> list[Tensor]:
        """The inverse of the interleaving, along the first dimension."""
        runs = rows[: self.parts * self.width].unflatten(0, (-1, self.parts, RUN))
        return [runs[:, part].flatten(0, 1) for part in range(self.parts)]

    def unpack(self, expert: int) -> list[Matrix]:
        """The parts that `with_expert` was given."""
        fmt, stored = self.packing.format, None if self.scales is None else self.scales[expert]
        codes, scales = self.packing.unpack(self.words[expert], stored)
        factors = list(self.alphas[expert, : self.parts])
        if self.channel_scales is not None:
            channels = self.split(self.channel_scales[expert, :, None])
            factors = [factor * rows for factor, rows in zip(factors, channels, strict=True)]
        blocks: list[Tensor | None] = [None] * self.parts
        if scales is not None:
            blocks[:] = self.split(scales[:, : fmt.row_blocks(self.depth)])
        each = zip(self.split(codes[:, : self.depth]), blocks, factors, strict=True)
        return [Matrix(fmt, *part) for part in each]

    def dequantize(self, experts: range, narrowed: bool = False) -> list[Tensor]:
        """Each part as float32 [experts, width, depth]."""
        values = self.alphas.new_empty(self.parts, len(experts), self.width, self.depth)
        for at, expert in enumerate(experts):
            for part, matrix in enumerate(self.unpack(expert)):
                products = matrix.narrowed() if narrowed else matrix.products()
                values[part, at] = products * matrix.factor
        return list(values)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Each has a row for each expert."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def select(self, experts: list[int]) -> "Matrices":
        return replace(self, **{name: each[experts] for name, each in self.tensors.items()})  # type: ignore[arg-type]

    def overwrite(self, experts: list[int], source: "Matrices") -> None:
        """In place, from matrices that have the same tensors, in any layout."""
        for name, rows in source.to(self.words.device, self.packing).tensors.items():
            self.tensors[name][experts] = rows

    def to(self, device: torch.device, packing: Packing) -> "Matrices":
        """The same values, there and in that layout. Nothing is copied needlessly."""
        tensors = self.tensors
        if packing != self.packing:
            shape = (len(self.words), self.parts, self.width, self.depth)
            packed = Matrices.allocate(packing, shape, device)
            for expert in range(0 if packed.words.is_meta else len(self.words)):
                arrived = self.select([expert]).to(device, self.packing)
                packed = packed.with_expert(expert, arrived.unpack(0))
            tensors |= {n: each for n, each in packed.tensors.items() if n in ("words", "scales")}
        moved = {name: value.to(device) for name, value in tensors.items()}
        return replace(self, packing=packing, **moved)  # type: ignore[arg-type]
