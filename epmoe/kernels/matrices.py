"""One projection of every local expert, packed, with what its GEMM applies to the result."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from epmoe.formats import Activation, Format, Weight
from epmoe.kernels.packing import BLOCK_SCALES, PACKINGS, SIDE, VECTOR_WORDS

RUN = 8  # gate and up alternate in runs of this many rows


@dataclass(frozen=True)
class Matrices:
    """E matrices of `parts` x `width` rows and `depth` columns. See `Problem` for the tensors."""

    format: Format
    parts: int  # 2 for gate and up together
    width: int
    depth: int
    words: Tensor
    scales: Tensor | None
    alphas: Tensor
    biases: Tensor | None = None
    activation: Activation | None = None
    limits: Tensor | None = None
    in_scales: Tensor | None = None
    out_scales: Tensor | None = None

    @classmethod
    def allocate(
        cls, fmt: Format, shape: tuple[int, int, int, int], device: torch.device
    ) -> "Matrices":
        """`shape` is (experts, parts, width, depth)."""
        count, parts, width, depth = shape
        grid = (count, -(-parts * width // SIDE), -(-depth // SIDE))
        size = PACKINGS[fmt].vectors * VECTOR_WORDS.value
        with device:
            words = torch.empty(*grid, size, dtype=torch.int32)
            scales = (
                torch.empty(*grid, BLOCK_SCALES.value, dtype=torch.int16) if fmt.scaled else None
            )
            alphas = torch.empty(count, 2, dtype=torch.float32)
        return cls(fmt, parts, width, depth, words, scales, alphas)

    def store(self, expert: int, weights: list[Weight]) -> None:
        """Pack one expert's parts, which are on this device and in this format."""
        packing, columns = PACKINGS[self.format], self.words.shape[2] * SIDE
        data = self._joined([weight.data for weight in weights], columns)
        scales = [weight.scale.view(torch.uint8) for weight in weights if weight.scale is not None]
        words, scale_words = packing.pack(
            Weight(data, self._joined(scales, columns) if scales else None)
        )
        self.words[expert] = words
        if self.scales is not None and scale_words is not None:
            self.scales[expert] = scale_words
        for half in range(2):
            factor = weights[half % self.parts].global_scale
            self.alphas[expert, half] = (1.0 if factor is None else factor.float()) / packing.gain

    def with_bias(self, expert: int, parts: list[Tensor]) -> "Matrices":
        biases = self.biases
        if biases is None:
            biases = self.alphas.new_zeros(len(self.alphas), self.words.shape[1] * SIDE)
        biases[expert] = self._joined([part[:, None].float() for part in parts], self.depth)[:, 0]
        return replace(self, biases=biases)

    def _joined(self, parts: list[Tensor], columns: int) -> Tensor:
        """Interleave the parts' rows, and pad with zeros to whole blocks of `columns` values."""
        rows = torch.stack([part.unflatten(0, (-1, RUN)) for part in parts], 1).flatten(0, 2)
        missing = rows.shape[1] * columns // self.depth - rows.shape[1]
        return pad(rows, (0, missing, 0, self.words.shape[1] * SIDE - len(rows)))

    def split(self, rows: Tensor) -> list[Tensor]:
        """The inverse of the interleaving, along the first dimension."""
        runs = rows[: self.parts * self.width].unflatten(0, (-1, self.parts, RUN))
        return [runs[:, part].flatten(0, 1) for part in range(self.parts)]

    def decode(self, expert: int) -> list[Tensor]:
        """Each part as the tensor cores see it: float32 [width, depth], still without `alphas`."""
        scales = None if self.scales is None else self.scales[expert]
        return self.split(PACKINGS[self.format].unpack(self.words[expert], scales)[:, : self.depth])

    def dequantize(self, experts: range) -> list[Tensor]:
        """Each part as float32 [experts, width, depth]."""
        values = self.alphas.new_empty(self.parts, len(experts), self.width, self.depth)
        for at, expert in enumerate(experts):
            for part, matrix in enumerate(self.decode(expert)):
                values[part, at] = matrix * self.alphas[expert, part]
        return list(values)

    def to(self, device: torch.device) -> "Matrices":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: value.to(device) for name, value in tensors.items()})  # type: ignore[arg-type]
