"""The main loop for weights that threads read from the ring and decode to bf16 or E4M3."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.fragments import for_each_part
from epmoe.kernels.hopper.ring import Ring, advanced, mma_layout, release, token_rows
from epmoe.kernels.hopper.tilings import Tiling


@gluon.constexpr_function
def _operand_layout(tokens: int, bits: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, mma_layout(tokens, bits), 32 // bits)


@gluon.constexpr_function
def _scale_layout(scales: int) -> gl.DistributedLinearLayout | gl.BlockedLayout:
    """The four lanes of a quad hold the same rows, so they share scales, unless each has blocks."""
    if scales == 256:
        return gl.BlockedLayout([1, 1, 2], [1, 1, 32], [1, 1, 4], [2, 1, 0])
    bits = [[0, 0, 1 << bit] for bit in range(scales.bit_length() - 1)]
    lanes = [[0, 0, 0], [0, 0, 0], *bits[-5:-2]]
    return gl.DistributedLinearLayout(bits[:-5], lanes, bits[-2:], [], [1, 1, scales])


@gluon.jit
def _read_unit(
    problem: shared.Problem,
    ring: Ring,
    stage: gl.tensor,
    UNIT: gl.constexpr,
    T: Tiling,
    INDEX: gl.constexpr,
) -> gl.tuple:
    """A thread's share of one packed block, as the arguments of `decode`."""
    BLOCK: gl.constexpr = INDEX * T.blocks + UNIT % T.blocks
    STEP: gl.constexpr = UNIT // T.blocks
    ROWS: gl.constexpr = 2 * problem.vectors
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [1, 2, 2], [2, 1, 0])
    THREADS: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [1, 4, 1, 1], [3, 2, 1, 0])
    words = ring.words.index(stage).slice(BLOCK, 1).slice(STEP * ROWS, ROWS, 1).load(WORDS)
    words = gl.convert_layout(words.reshape(problem.vectors, 32, 4, 4), THREADS, True)
    scales = ring.scales.index(stage).slice(BLOCK, 1).slice(STEP, 1, 1)
    scales = for_each_part(scales.load(_scale_layout(problem.scale_count)))
    return words, gl.convert_layout(scales, THREADS, True)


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
    """The main loop of one job: an accumulator for each block and piece.

    A unit is one step of one block. While one is multiplied, the next is decoded, and the one
    after that is read.
    """
    N: gl.constexpr = len(PIECES)
    UNITS: gl.constexpr = T.steps * T.blocks
    BITS: gl.constexpr = problem.operand.bits
    totals: gl.tuple = ()
    for i in gl.static_range(T.blocks * N):
        zeros = gl.full((64, PIECES[i % N][1]), 0, gl.float32, mma_layout(PIECES[i % N][1], BITS))
        totals += (zeros,)
    stage, parity = cursor
    mbarrier.wait(ring.full.index(stage), parity)
    weights = problem.decode(*_read_unit(problem, ring, stage, 0, T, INDEX))
    packed = _read_unit(problem, ring, stage, 1, T, INDEX)
    for left in range(gl.maximum(turns, 1), 0, -1):
        following, parity = advanced((stage, parity), T)
        for unit in gl.static_range(UNITS):
            for i in gl.static_range(N):
                a = (
                    weights
                    if BITS == 16
                    else ptx.word_bytes(weights).to(gl.float8e4nv, bitcast=True)
                )
                a = gl.convert_layout(a, _operand_layout(PIECES[i][1], BITS), True)
                step = stage * T.steps + unit // T.blocks
                b = token_rows(ring, step, PIECES[i][0], PIECES[i][1], BITS)
                total = hopper.warpgroup_mma(a, b.permute((1, 0)), totals[0], is_async=True)
                totals = totals[1:] + (total,)  # they take turns at the front
            # After the last stage this reads whatever is there, and nothing multiplies it.
            if unit + 2 == UNITS:
                mbarrier.wait(ring.full.index(following), parity, left > 1)
            source = stage if unit + 2 < UNITS else following
            later = _read_unit(problem, ring, source, (unit + 2) % UNITS, T, INDEX)
            if unit > 0:  # the unit before has ended, so its registers can take the next
                hopper.warpgroup_mma_wait(N, deps=(packed[0],))
            weights, packed = problem.decode(*packed), later
        # With a `wgmma` in flight across the loop's edge, ptxas would wait after every one.
        totals = hopper.warpgroup_mma_wait(0, deps=totals + (weights,))[:-1]
        release(ring, stage)
        stage = following
    return totals
