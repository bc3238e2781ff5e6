"""One grouped GEMM as its kernels see it, and the steps that every main loop shares.

Weights are the left operand, 64 rows to a block, and tokens are the narrow side, so an
accumulator is [64 weight rows, tokens]. In a gated matrix every 8 gate rows are followed by
their 8 up rows: one thread then holds both halves of an output.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import Activation, Format, Rows
from epmoe.kernels import activations, nvfp4, ptx
from epmoe.kernels.launch import row_stride
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import PACKINGS, SIDE


class Problem(NamedTuple):
    """For each place p of each tile: out[targets[p]] = activation(W[expert] @ x[sources[p]])."""

    x: Tensor  # bf16 [rows, depth]
    x_stride: int
    row_scales: Tensor | None  # float32 [rows], multiplying x
    sources: Tensor | None  # int32 [places]; None means p itself
    out: Tensor  # bf16
    targets: Tensor | None  # int64 [places], in elements from `out`; None means p * width
    words: Tensor  # int32 [E, blocks, steps, vectors * 512], see `packing`
    scales: Tensor | None  # int16 [E, blocks, steps, 128]
    alphas: Tensor  # float32 [E, 2]: factors of the even and the odd runs of 8 rows
    in_scales: Tensor | None  # float32 [E]: the tensor scale of x
    biases: Tensor | None  # float32 [E, blocks * 64]
    limits: Tensor | None  # float32 [E]
    out_scales: Tensor | None  # float32 [E]: round the output to NVFP4 with this tensor scale
    depth: int
    width: int
    decode: Any
    activation: Any
    vectors: Any  # constexpr
    outputs: Any  # constexpr: outputs for each block of 64 rows, 32 if gated

    @classmethod
    def of(
        cls,
        matrices: Matrices,
        x: Rows,
        sources: Tensor | None,
        out: Tensor,
        targets: Tensor | None,
    ) -> "Problem":
        return cls(
            x.data,
            row_stride(x.data),
            x.row_scales,
            sources,
            out,
            targets,
            matrices.words,
            matrices.scales,
            matrices.alphas,
            matrices.in_scales,
            matrices.biases,
            matrices.limits,
            matrices.out_scales,
            matrices.depth,
            matrices.width,
            *_constants(matrices.format, matrices.activation, matrices.parts),
        )


@cache
def _constants(fmt: Format, activation: Activation | None, parts: int) -> tuple[Any, ...]:
    packing, function = PACKINGS[fmt], activation and getattr(activations, activation.name)
    return packing.decode, function, tl.constexpr(packing.vectors), tl.constexpr(SIDE // parts)


@triton.jit
def blocks_and_steps(problem: Problem) -> tuple[tl.tensor, tl.tensor]:
    """The size of a matrix, in blocks of 64 x 64."""
    return (problem.width + problem.outputs - 1) // problem.outputs, (problem.depth + 63) // 64


@triton.jit
def count_tiles(tiles: tl.tensor) -> tl.tensor:
    return tl.load(tiles + 2)


@triton.jit
def locate(
    tiles: tl.tensor, count: tl.tensor, panels: tl.tensor, job: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A job's expert, first place, number of places, and panel of weight rows.

    Jobs sweep the panels for BAND tiles at a time, so programs that run together share both
    their tokens and their weights in L2.
    """
    if BAND == 1:
        tile, panel = job // panels, job % panels
    else:
        first = job // (BAND * panels) * BAND
        size = tl.minimum(count - first, BAND)
        within = job - first * panels
        tile, panel = first + within % size, within // size
    record = tiles + 4 * (tile + 1)
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), panel


@triton.jit
def source_rows(problem: Problem, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if problem.sources is not None:
        places = tl.load(problem.sources + places, live, 0)
    return places


@triton.jit
def target_offsets(problem: Problem, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if problem.targets is None:
        offsets = places.to(tl.int64) * problem.width
    else:
        offsets = tl.load(problem.targets + places, live, 0)
    return offsets


@triton.jit
def load_alphas(problem: Problem, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The factor of each weight row, which is the same in every block."""
    alphas = tl.load(problem.alphas + 2 * expert + (rows >> 3 & 1))
    if problem.in_scales is not None:
        alphas *= tl.load(problem.in_scales + expert)
    return alphas


@triton.jit
def activate(
    problem: Problem, total: tl.tensor, alphas: tl.tensor, expert: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """An accumulator of the given weight rows, to outputs [tokens, outputs].

    They are bf16, unless `finish` has yet to quantize them.
    """
    total *= alphas[:, None]
    if problem.biases is not None:
        padded = 64 * blocks_and_steps(problem)[0]
        total += tl.load(problem.biases + expert * padded + rows, rows < padded, 0.0)[:, None]
    if problem.activation is not None:
        limit = None if problem.limits is None else tl.load(problem.limits + expert)
        if problem.outputs == 64:
            gate, up = None, total
        else:
            pairs = tl.permute(tl.reshape(total, (4, 2, 8, total.shape[1])), (0, 2, 3, 1))
            gate, up = tl.split(tl.reshape(pairs, (32, total.shape[1], 2)))
        # 0 * up keeps a non-finite token non-finite, whatever the activation clamps.
        total = tl.fma(up, 0.0, problem.activation(gate, up, limit))
    if problem.out_scales is None:
        total = ptx.narrow(total, tl.bfloat16)
    return tl.permute(total, (1, 0))


@triton.jit
def finish(problem: Problem, outputs: tl.tensor, expert: tl.tensor) -> tl.tensor:
    if problem.out_scales is not None:
        outputs = nvfp4.round_trip(outputs, tl.load(problem.out_scales + expert))
    return outputs
