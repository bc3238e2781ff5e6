"""The main loops for weights that the tensor cores read straight from the ring: bf16 and E4M3."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.hopper.ring import (
    Ring,
    advanced,
    as_operands,
    halves,
    mma_layout,
    release,
    token_rows,
)
from epmoe.kernels.hopper.tilings import Tiling


@gluon.jit
def accumulate(
    problem: shared.Problem,
    ring: Ring,
    cursor: gl.tuple,
    turns: gl.tensor,
    PIECES: gl.constexpr,
    T: Tiling,
    INDEX: gl.constexpr,
) -> gl.tuple:
    """The main loop of one job: an accumulator for each block and piece."""
    N: gl.constexpr = len(PIECES)
    BITS: gl.constexpr = problem.operand.bits
    PANEL: gl.constexpr = T.multipliers * T.blocks
    weights = as_operands(ring.words, T.stages * T.steps * PANEL, 64, BITS)
    totals: gl.tuple = ()
    for i in gl.static_range(T.blocks * N):
        zeros = gl.full((64, PIECES[i % N][1]), 0, gl.float32, mma_layout(PIECES[i % N][1], BITS))
        totals += (zeros,)
    for _ in range(gl.maximum(turns, 1)):
        stage, parity = cursor
        mbarrier.wait(ring.full.index(stage), parity)
        for unit in gl.static_range(T.steps * T.blocks):
            step = stage * T.steps + unit // T.blocks
            a = weights.index(step * PANEL + INDEX * T.blocks + unit % T.blocks)
            for i in gl.static_range(N):
                b = token_rows(ring, step, PIECES[i][0], PIECES[i][1], BITS).permute((1, 0))
                total = hopper.warpgroup_mma(a, b, totals[0], is_async=True)
                totals = totals[1:] + (total,)  # they take turns at the front
        # The other multiplier fills this gap. One dependency alone would not come back as a tuple.
        totals = hopper.warpgroup_mma_wait(0, deps=totals + (zeros,))[:-1]
        release(ring, stage)
        cursor = advanced(cursor, T)
    return totals


@gluon.jit
def _scale(ring: Ring, step: gl.tensor, AT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return ring.scales.index(step).slice(AT, 1).load(LAYOUT)


@gluon.jit
def accumulate_scaled(
    problem: shared.Problem,
    ring: Ring,
    cursor: gl.tuple,
    turns: gl.tensor,
    PIECES: gl.constexpr,
    T: Tiling,
    INDEX: gl.constexpr,
) -> gl.tuple:
    """The same, where each step has float32 scales of its own. Pieces are 64 tokens.

    The operands change places. A thread then holds two tokens, not a quarter of them, so scaling
    a step's sums costs one instruction for each.
    """
    N: gl.constexpr = len(PIECES)
    ROWS: gl.constexpr = 64 * T.blocks  # these share one block of scales, for each run
    LAYOUT: gl.constexpr = mma_layout(ROWS, 8)
    TOKENS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    weights = as_operands(ring.words, T.stages * T.steps * T.multipliers, ROWS, 8)
    row = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    zeros = gl.full((64, ROWS), 0, gl.float32, LAYOUT)
    totals = (zeros,) * N
    for _ in range(gl.maximum(turns, 1)):
        stage, parity = cursor
        for unit in gl.static_range(T.steps * N):
            # Waiting again ends ptxas's block, and the last wait below keeps LLVM from moving the
            # products across. Otherwise they would hold two sets of partial sums, and spill.
            mbarrier.wait(ring.full.index(stage), parity)
            step = stage * T.steps + unit // N
            a = token_rows(ring, step, PIECES[unit % N][0], 64, 8)
            b = weights.index(step * T.multipliers + INDEX).permute((1, 0))
            pending = hopper.warpgroup_mma(a, b, zeros, use_acc=False, is_async=True)
            of_tokens = ring.token_scales.index(step).slice(PIECES[unit % N][0], 64).load(TOKENS)
            even = _scale(ring, step, 2 * INDEX, TOKENS)
            odd = even if problem.outputs == 64 else _scale(ring, step, 2 * INDEX + 1, TOKENS)
            # Shared memory is slow beside the tensor cores, and no `wgmma` is to wait for it.
            ptx.keep_order()
            even, odd = of_tokens * even, of_tokens * odd
            partial = hopper.warpgroup_mma_wait(0, deps=(pending,))
            if unit == T.steps * N - 1:
                release(ring, stage)
            factors = shared.by_run(row, even[:, None], odd[:, None])
            total = hopper.warpgroup_mma_wait(0, deps=(gl.fma(partial, factors, totals[0]),))
            totals = totals[1:] + (total,)
        cursor = advanced(cursor, T)
    by_block: gl.tuple = ()
    for i in gl.static_range(T.blocks * N):
        total = totals[i % N]
        if T.blocks == 2:
            total = halves(total)[i // N]
        by_block += (total.permute(1, 0),)
    return by_block
