"""Weights as vLLM holds them after loading, with gate and up in one matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe import Weight, reference
from epmoe.cli.workload import Dense
from epmoe.formats import BF16, Family, Matrix, codec
from epmoe.formats.families import FP8
from epmoe.weights import converted

Quantizer = Callable[[Tensor], Matrix]


class Fused(NamedTuple):
    """FC1 [E, 2 I, H], gate first, or FC2 [E, H, I]. A value is `data * scales * factors`."""

    data: Tensor  # bf16, E4M3, or two E2M1 codes in each uint8
    scales: Tensor | None  # of blocks, row-major
    factors: Tensor  # float32 [E], or [E, rows, 1]

    def copy(self) -> "Fused":
        return Fused._make(None if part is None else part.clone() for part in self)

    @property
    def bytes_of_an_expert(self) -> int:
        return sum(part[0].nbytes for part in self if part is not None)


def as_in(family: Family, values: Tensor) -> Matrix:
    """As epmoe quantizes a matrix."""
    return converted("a matrix", Weight(values), BF16, family, values.device)


def per_tensor_fp8(values: Tensor) -> Matrix:
    factor = codec.tensor_scale(values.abs().max().float(), FP8)
    return Matrix(FP8, *codec.encode(values.float(), FP8, factor), factor)


def quantize(dense: Dense, quantizer: Quantizer) -> tuple[Fused, Fused, reference.DenseExperts]:
    """FC1, FC2, and the layer that they stand for, with activations in bf16."""
    gate, up, down = dense
    fc1, first = _fused([quantizer(torch.cat(pair)) for pair in zip(gate, up, strict=True)])
    fc2, second = _fused([quantizer(matrix) for matrix in down])
    return fc1, fc2, reference.DenseExperts(*first.chunk(2, 1), second, "bf16")


def _fused(matrices: list[Matrix]) -> tuple[Fused, Tensor]:
    """And its values in float32."""
    fmt, scales = matrices[0].format, None
    data = torch.stack([codec.to_bytes(matrix.codes, fmt) for matrix in matrices])
    if fmt.bits > 4:
        data = data.view(fmt.code_dtype if fmt.quantized else torch.bfloat16)
    if fmt.block:  # a Matrix repeats a block's scale for each of its rows
        scales = torch.stack([m.scales[:: fmt.block_rows] for m in matrices]).view(fmt.scale_dtype)
    values = torch.stack([matrix.products() * matrix.factor for matrix in matrices])
    return Fused(data, scales, torch.stack([matrix.factor for matrix in matrices])), values
