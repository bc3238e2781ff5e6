"""The grouped GEMM in plain Triton, for every GPU and for the interpreter."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
import triton.language as tl

from epmoe.formats import Family
from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.fragments import for_each_part
from epmoe.kernels.launch import Kernel
from epmoe.kernels.main_loop import BoundGemm, MainLoop, Share
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import STEP_BYTES, VECTOR_WORDS, Packing

_STEP_BYTES = tl.constexpr(STEP_BYTES)


@triton.jit
def plain_weights(problem: shared.Problem, units: tl.tensor) -> tl.tensor:
    """One step of weights that need no decoding. `units` has each row's block and step."""
    COLUMNS: tl.constexpr = _STEP_BYTES // (1 if problem.operand.bits < 16 else 2)
    rows = 64 * units + tl.arange(0, units.shape[0]) % 64
    start = problem.words.to(problem.x.dtype)
    return tl.load(start + rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _multiply(
    problem: shared.Problem, unit: tl.tuple, x: tl.tensor, rows: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Add one step. `unit` is the first block's number, the last one's, the steps and the step."""
    block, _, steps, step = unit
    at = block.to(tl.int64) * steps + step
    if problem.decode is None:
        weights = plain_weights(problem, at + tl.zeros((64,), tl.int64))
    else:
        WORDS: tl.constexpr = problem.vectors * VECTOR_WORDS
        words = tl.load(problem.words + at * WORDS + tl.arange(0, WORDS))
        scales = problem.scales + at * problem.scale_count + tl.arange(0, problem.scale_count)
        words = tl.reshape(words, (problem.vectors, 32, 4, 4))
        weights = problem.decode(words, for_each_part(tl.load(scales)))
        if problem.operand.bits == 8:
            weights = ptx.word_bytes(weights)
    if problem.x_scales is None:
        return ptx.dot(weights, tl.trans(x), total)
    else:  # a step is one block of scales
        of_rows = tl.load(problem.scales + 2 * at + (tl.arange(0, 64) >> 3 & 1))
        of_tokens = tl.load(problem.x_scales + rows * problem.x_scales_stride + step)
        partial = ptx.dot(weights, tl.trans(x), tl.zeros_like(total))
        return tl.fma(partial, of_rows[:, None] * of_tokens[None, :], total)


@triton.jit
def _store(start: tl.tensor, values: tl.tensor, where: tl.tuple, OUTPUTS: tl.constexpr) -> None:
    """`values` [tokens, n] stand for OUTPUTS outputs of each token."""
    offsets, live, panel, width = where
    N: tl.constexpr = values.shape[1]
    column = panel * N + tl.arange(0, N)
    inside = column < tl.cdiv(width, OUTPUTS // N)
    tl.store(start + offsets[:, None] + column[None, :], values, live[:, None] & inside[None, :])


@triton.jit
def _portable_gemm(
    tiles: tl.tensor,
    problem: shared.Problem,
    MULTIPLY: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Persistent: a job is BLOCKS blocks of weight rows, times one tile of up to TOKENS tokens."""
    ptx.follow_previous_kernel()
    ELEMENT: tl.constexpr = 8 if problem.operand.bits < 16 else 16
    COLUMNS: tl.constexpr = _STEP_BYTES * 8 // ELEMENT
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = tl.cdiv(blocks, BLOCKS), shared.count_tiles(tiles)
    column, length = tl.arange(0, COLUMNS), problem.depth // (ELEMENT // problem.operand.bits)
    for job in range(tl.program_id(0), count * panels, tl.num_programs(0)):
        expert, first, size, panel = shared.locate(tiles, count, panels, job, 8)
        places = first + tl.arange(0, TOKENS)
        live = places < first + size
        rows = shared.source_rows(problem, tl.minimum(places, first + size - 1), True).to(tl.int64)
        x = problem.x + rows[:, None] * problem.x_stride + column[None, :]
        block, last = expert * blocks + panel * BLOCKS, expert * blocks + blocks - 1
        total = tl.zeros((64 * BLOCKS, TOKENS), tl.float32)
        for step in range(steps):
            inside = live[:, None] & (column + step * COLUMNS < length)[None, :]
            tokens = tl.load(x + step * COLUMNS, inside, 0)
            total = MULTIPLY(problem, (block, last, steps, step), tokens, rows, total)
        if problem.row_scales is not None:
            total *= tl.load(problem.row_scales + rows)[None, :]
        weight_rows = panel * 64 * BLOCKS + tl.arange(0, 64 * BLOCKS)
        channels = shared.load_channels(problem, expert, weight_rows)
        factors = shared.load_alphas(problem, expert) + (channels,)
        outputs = shared.activate(problem, total, factors, expert, weight_rows)
        values, scales = shared.finish(problem, outputs, expert)
        offsets = tl.multiple_of(shared.target_offsets(problem, places, live), 16)
        where = (offsets, live, panel, problem.width)
        _store(problem.out, values, where, BLOCKS * problem.outputs)
        if problem.out_blocks is not None:
            _store(problem.out_blocks, scales, where, BLOCKS * problem.outputs)


@cache
def _kernel(**constants: Any) -> Kernel:
    return Kernel(_portable_gemm, **constants)


@dataclass(frozen=True)
class Portable(MainLoop):
    name = "portable"
    tokens: int

    @classmethod
    def obstacle(cls, capability: tuple[int, int], family: Family) -> str | None:
        return None

    @classmethod
    def every(cls, packing: Packing, share: Share) -> list[MainLoop]:
        return [cls(16), cls(64)]

    @classmethod
    def choose(cls, routes: int, fc1: Matrices, fc2: Matrices, share: Share) -> list[MainLoop]:
        *loops, widest = cls.every(fc1.packing, share)
        fitting = (loop for loop in loops if 4 * routes <= 3 * loop.widest * len(fc1.words))
        return [next(fitting, widest)] * 2

    @property
    def widest(self) -> int:
        return self.tokens

    def constants(self) -> dict[str, Any]:
        return {"MULTIPLY": _multiply, "BLOCKS": 1, "num_stages": 4}

    def bind(self, matrices: Matrices, share: Share, settled: bool) -> BoundGemm:
        kernel = _kernel(TOKENS=self.tokens, **self.constants())
        grid = (share.sms * (1 if share.partial else 4),)
        return lambda tiles, problem: kernel(grid, tiles, problem)
