"""The grouped GEMM in plain Triton, for every GPU and for the interpreter."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.launch import Kernel, processors
from epmoe.kernels.main_loop import BoundGemm, MainLoop
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import BLOCK_SCALES, VECTOR_WORDS


@triton.jit
def _portable_gemm(tiles: tl.tensor, problem: shared.Problem, TOKENS: tl.constexpr) -> None:
    """Persistent: a job is one block of weight rows, times one tile of up to TOKENS tokens."""
    ptx.follow_previous_kernel()
    blocks, steps = shared.blocks_and_steps(problem)
    count = shared.count_tiles(tiles)
    VECTORS: tl.constexpr = problem.vectors
    word = tl.arange(0, VECTORS * VECTOR_WORDS)
    column = tl.arange(0, 64)
    for job in range(tl.program_id(0), count * blocks, tl.num_programs(0)):
        expert, first, size, block = shared.locate(tiles, count, blocks, job, 8)
        places = first + tl.arange(0, TOKENS)
        live = places < first + size
        rows = shared.source_rows(problem, places, live)
        x = problem.x + rows.to(tl.int64)[:, None] * problem.x_stride + column[None, :]
        start = (expert * blocks + block).to(tl.int64) * steps
        total = tl.zeros((64, TOKENS), tl.float32)
        for step in range(steps):
            words = tl.load(problem.words + (start + step) * (VECTORS * VECTOR_WORDS) + word)
            if problem.scales is None:
                scales = None
            else:
                at = problem.scales + (start + step) * BLOCK_SCALES + tl.arange(0, BLOCK_SCALES)
                scales = tl.reshape(tl.load(at), (1, 32, 1, 4))
            weights = problem.decode(tl.reshape(words, (VECTORS, 32, 4, 4)), scales)
            inside = live[:, None] & (64 * step + column < problem.depth)[None, :]
            total = ptx.dot(weights, tl.trans(tl.load(x + 64 * step, inside, 0.0)), total)
        if problem.row_scales is not None:
            total *= tl.load(problem.row_scales + rows, live, 0.0)[None, :]
        alphas = shared.load_alphas(problem, expert, column)
        outputs = shared.activate(problem, total, alphas, expert, 64 * block + column)
        feature = block * problem.outputs + tl.arange(0, problem.outputs)
        offsets = tl.multiple_of(shared.target_offsets(problem, places, live), 16)
        tl.store(
            problem.out + offsets[:, None] + feature[None, :],
            shared.finish(problem, outputs, expert),
            live[:, None] & (feature < problem.width)[None, :],
        )


@cache
def _kernel(tokens: int) -> Kernel:
    return Kernel(_portable_gemm, TOKENS=tokens, num_stages=4)


@dataclass(frozen=True)
class Portable(MainLoop):
    name = "portable"
    tokens: int

    @classmethod
    def every(cls) -> list[MainLoop]:
        return [cls(16), cls(64)]

    @classmethod
    def choose(cls, routes: int, fc1: Matrices, fc2: Matrices) -> list[MainLoop]:
        return [cls.every()[routes > 12 * len(fc1.words)]] * 2

    @property
    def widest(self) -> int:
        return self.tokens

    def bind(self, matrices: Matrices) -> BoundGemm:
        kernel, grid = _kernel(self.tokens), (4 * processors(matrices.words.device),)
        return lambda tiles, problem, _: kernel(grid, tiles, problem)
