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

from epmoe.formats import BF16, Activation, Format, Rows
from epmoe.kernels import activations, codec, ptx
from epmoe.kernels.launch import as_constants, row_stride
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import SIDE, Packing, step_columns


class Problem(NamedTuple):
    """For each place p of each tile: out[targets[p]] = activation(W[expert] @ x[sources[p]])."""

    x: Tensor  # [rows, depth] in the format `operand`
    x_stride: int
    x_scales: Tensor | None  # its block scales
    x_scales_stride: int
    row_scales: Tensor | None  # float32 [rows], multiplying x
    sources: Tensor | None  # int32 [places]; None means p itself
    out: Tensor  # bf16, or the bytes of `rounding`
    out_stride: int
    out_blocks: Tensor | None  # the block scales of those bytes, with the same stride
    targets: Tensor | None  # int64 [places], in elements from `out`; None means row p
    words: Tensor  # int32 [E, blocks, steps, vectors * 512], see `packing`
    scales: Tensor | None  # [E, blocks, steps, scale_count]
    alphas: Tensor  # float32 [E, 2]: factors of the even and the odd runs of 8 rows
    channel_scales: Tensor | None  # float32 [E, blocks * 64]: a factor for each row
    in_scales: Tensor | None  # float32 [E]: the tensor scale of x
    biases: Tensor | None  # float32 [E, blocks * 64]
    limits: Tensor | None  # float32 [E]
    out_scales: Tensor | None  # float32 [E]: the tensor scale of `rounding`
    depth: int
    width: int
    decode: Any
    activation: Any
    operand: Any  # from here on, constants
    rounding: Any  # the format that outputs are rounded to
    gain: Any
    columns: Any  # of a step
    vectors: Any
    scale_count: Any
    outputs: Any  # for each block of 64 rows: 32 if gated

    @classmethod
    def of(
        cls, matrices: Matrices, x: Rows, sources: Tensor | None, out: Rows, targets: Tensor | None
    ) -> "Problem":
        return cls(
            x.data,
            row_stride(x.data),
            x.scales,
            0 if x.scales is None else row_stride(x.scales),
            x.row_scales,
            sources,
            out.data,
            out.data.stride(0),
            out.scales,
            targets,
            matrices.words,
            matrices.scales,
            matrices.alphas,
            matrices.channel_scales,
            matrices.in_scales,
            matrices.biases,
            matrices.limits,
            matrices.out_scales,
            -(-matrices.depth // 64) * 64 if matrices.packing.operand.woven else matrices.depth,
            matrices.width,
            *_constants(
                matrices.packing,
                matrices.activation,
                matrices.out_format or BF16,
                0 if matrices.scales is None else matrices.scales.shape[3],
                matrices.parts,
            ),
        )


@cache
def _constants(
    packing: Packing, activation: Activation | None, rounding: Format, scales: int, parts: int
) -> tuple[Any, ...]:
    columns = step_columns(packing)
    vectors = packing.format.row_bytes(columns) // 32
    constants = (packing.operand, rounding, packing.gain, columns, vectors, scales, SIDE // parts)
    function = activation and getattr(activations, activation.name)
    return packing.decode, function, *as_constants(constants)


@triton.jit
def blocks_and_steps(problem: Problem) -> tuple[tl.tensor, tl.tensor]:
    blocks = (problem.width + problem.outputs - 1) // problem.outputs
    return blocks, (problem.depth + problem.columns - 1) // problem.columns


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
    record = tiles + 4 * (tile + 2)
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), panel


@triton.jit
def source_rows(problem: Problem, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if problem.sources is not None:
        places = tl.load(problem.sources + places, live, 0)
    return places


@triton.jit
def target_offsets(problem: Problem, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if problem.targets is None:
        offsets = places.to(tl.int64) * problem.out_stride
    else:
        offsets = tl.load(problem.targets + places, live, 0)
    return offsets


@triton.jit
def load_alphas(problem: Problem, expert: tl.tensor) -> tl.tuple:
    """This and `load_channels` only load, so a caller can have them arrive behind its main loop."""
    even = tl.load(problem.alphas + 2 * expert)
    odd = even if problem.outputs == 64 else tl.load(problem.alphas + 2 * expert + 1)
    return even, odd, 1.0 if problem.in_scales is None else tl.load(problem.in_scales + expert)


@triton.jit
def _of_rows(problem: Problem, table: tl.tensor, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    padded = 64 * blocks_and_steps(problem)[0]
    return tl.load(table + expert * padded + rows, rows < padded, 0.0)


@triton.jit
def load_channels(problem: Problem, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if problem.channel_scales is None:
        return 1.0
    else:
        return _of_rows(problem, problem.channel_scales, expert, rows)


@triton.jit
def by_run(rows: tl.tensor, even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.where(rows & 8 == 0, even, odd)


@triton.jit
def activate(
    problem: Problem, total: tl.tensor, factors: tl.tuple, expert: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """An accumulator of the given weight rows, to outputs [tokens, outputs].

    They are bf16, unless `finish` has yet to quantize them.
    """
    even, odd, in_scale, channels = factors
    total *= (by_run(rows, even, odd) * channels * (1 / problem.gain) * in_scale)[:, None]
    if problem.biases is not None:
        total += _of_rows(problem, problem.biases, expert, rows)[:, None]
    if problem.activation is not None:
        limit = None if problem.limits is None else tl.load(problem.limits + expert)
        if problem.outputs == 64:
            gate, up = None, total
        else:
            runs = tl.reshape(total, (total.shape[0] // 16, 2, 8, total.shape[1]))
            pairs = tl.permute(runs, (0, 2, 3, 1))
            gate, up = tl.split(tl.reshape(pairs, (total.shape[0] // 2, total.shape[1], 2)))
        # 0 * up keeps a non-finite token non-finite, whatever the activation clamps.
        total = tl.fma(up, 0.0, problem.activation(gate, up, limit))
    if problem.rounding.bits == 16:
        total = ptx.narrow(total, tl.bfloat16)
    return tl.permute(total, (1, 0))


@triton.jit
def finish(problem: Problem, outputs: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """Values as `out` holds them, and the block scales that `out_blocks` does."""
    if problem.rounding.bits == 16:
        return outputs, 0
    else:
        TOKENS: tl.constexpr = outputs.shape[0]
        EACH: tl.constexpr = problem.rounding.block if problem.rounding.block else 16
        blocks = tl.reshape(outputs, (TOKENS, outputs.shape[1] // EACH, EACH))
        scale = 1.0 if problem.out_scales is None else tl.load(problem.out_scales + expert)
        codes, scales = codec.quantize(blocks, ptx.amax(blocks), scale, problem.rounding)
        if ptx.holds_bytes(problem.out.dtype):
            data, stored = codec.to_bytes(codes, scales, problem.rounding)
            return tl.reshape(data, (TOKENS, data.numel // TOKENS)), stored
        else:
            values = codec.products(codes, scales, problem.rounding)
            return ptx.narrow(tl.reshape(values, outputs.shape), tl.bfloat16), 0
