"""A multiplier decodes its blocks of each stage, multiplies them, and runs the epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels import problem as shared
from epmoe.kernels.hopper.ring import Ring, advanced, cursor_at, pieces, row_layout, token_rows
from epmoe.kernels.hopper.tilings import Tiling

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton renamed it


@gluon.constexpr_function
def _mma_layout(tokens: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 16])


@gluon.constexpr_function
def _operand_layout(tokens: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, _mma_layout(tokens), 2)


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
    # The four lanes of a quad hold the same rows, so they read the same scales.
    QUADS: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 0, 1], [0, 0, 2]],
        [[0, 0, 0], [0, 0, 0], [0, 0, 4], [0, 0, 8], [0, 0, 16]],
        [[0, 0, 32], [0, 0, 64]],
        [],
        [1, 1, 128],
    )
    words = ring.words.index(stage).slice(BLOCK, 1).slice(STEP * ROWS, ROWS, 1).load(WORDS)
    words = gl.convert_layout(words.reshape(problem.vectors, 32, 4, 4), THREADS, True)
    if problem.scales is None:
        return (words,)
    else:
        scales = ring.scales.index(stage).slice(BLOCK, 1).slice(STEP, 1, 1).load(QUADS)
        return words, gl.convert_layout(scales.reshape(1, 32, 1, 4), THREADS, True)


@gluon.jit
def _accumulate(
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
    totals: gl.tuple = ()
    for i in gl.static_range(T.blocks * N):
        totals += (gl.full((64, PIECES[i % N][1]), 0, gl.float32, _mma_layout(PIECES[i % N][1])),)
    stage, parity = cursor
    mbarrier.wait(ring.full.index(stage), parity)
    weights = problem.decode(*_read_unit(problem, ring, stage, 0, T, INDEX))
    packed = _read_unit(problem, ring, stage, 1, T, INDEX)
    for left in range(gl.maximum(turns, 1), 0, -1):
        following, parity = advanced((stage, parity), T)
        for unit in gl.static_range(UNITS):
            for i in gl.static_range(N):
                a = gl.convert_layout(weights, _operand_layout(PIECES[i][1]), True)
                b = token_rows(ring, stage * T.steps + unit // T.blocks, PIECES[i][0], PIECES[i][1])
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
        _barrier()  # one thread arrives for all four warps
        mbarrier.arrive(ring.empty.index(stage))
        stage = following
    return totals


@gluon.jit
def _store(
    problem: shared.Problem,
    ring: Ring,
    total: gl.tensor,
    alphas: gl.tensor,
    where: gl.tuple,
    INDEX: gl.constexpr,
) -> None:
    """The epilogue of one accumulator."""
    OUT: gl.constexpr = row_layout(problem.outputs)
    ROWS: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    expert, block, offsets, live = where
    alphas, rows = gl.convert_layout(alphas, ROWS, True), 64 * block + gl.arange(0, 64, ROWS)
    # `convert_layout` would transpose in many small rounds, with barriers in each.
    transposer = ring.outputs.index(INDEX).slice(0, total.shape[1])
    transposer.store(shared.activate(problem, total, alphas, expert, rows))
    outputs = gl.convert_layout(shared.finish(problem, transposer.load(OUT), expert), OUT, True)
    feature = block * problem.outputs + gl.arange(0, problem.outputs, gl.SliceLayout(0, OUT))
    inside = live[:, None] & (feature < problem.width)[None, :]
    gl.store(problem.out + offsets[:, None] + feature[None, :], outputs, inside)


@gluon.jit
def _run_job(
    problem: shared.Problem,
    ring: Ring,
    job: gl.tuple,
    cursor: gl.tuple,
    turns: gl.tensor,
    WIDTH: gl.constexpr,
    T: Tiling,
    INDEX: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = pieces(WIDTH)
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    TOKENS: gl.constexpr = gl.SliceLayout(1, row_layout(problem.outputs))
    expert, first, size, panel = job
    # What the epilogue reads is asked for now, in few registers, and arrives behind the main loop.
    rows = gl.arange(0, 64, gl.SliceLayout(1, _mma_layout(PIECES[0][1])))
    alphas = shared.load_alphas(problem, expert, rows)
    targets: gl.tuple = ()
    row_scales: gl.tuple = ()
    for i in gl.static_range(len(PIECES)):
        token = PIECES[i][0] + gl.arange(0, PIECES[i][1], ONE_EACH)
        targets += (shared.target_offsets(problem, first + token, token < size),)
        if problem.row_scales is not None:
            sources = shared.source_rows(problem, first + token, token < size)
            row_scales += (gl.load(problem.row_scales + sources, token < size, 0.0),)

    totals = _accumulate(problem, ring, cursor, turns, PIECES, T, INDEX)

    for i in gl.static_range(len(PIECES)):
        token = PIECES[i][0] + gl.arange(0, PIECES[i][1], TOKENS)
        if problem.targets is None:  # nothing was read
            offsets = shared.target_offsets(problem, first + token, token < size)
        else:
            offsets = gl.multiple_of(gl.convert_layout(targets[i], TOKENS), 16)
        if problem.row_scales is not None:
            factors = gl.convert_layout(row_scales[i], gl.SliceLayout(0, totals[i].type.layout))
        for b in gl.static_range(T.blocks):
            total = totals[b * len(PIECES) + i]
            if problem.row_scales is not None:
                total *= factors[None, :]
            block = (panel * T.multipliers + INDEX) * T.blocks + b
            _store(problem, ring, total, alphas, (expert, block, offsets, token < size), INDEX)


@gluon.jit
def multiply(
    tiles: gl.tensor, problem: shared.Problem, ring: Ring, T: Tiling, INDEX: gl.constexpr
) -> None:
    """Runs each job at the narrowest width that holds its tokens."""
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, T.multipliers * T.blocks), shared.count_tiles(tiles)
    turn, turns = 0, gl.cdiv(steps, T.steps)
    for index in range(gl.program_id(0), count * panels, gl.num_programs(0)):
        job = shared.locate(tiles, count, panels, index, T.band)
        for i in gl.static_range(len(T.widths)):
            if (job[2] <= T.widths[i]) & (job[2] > (T.widths[i - 1] if i > 0 else 0)):
                _run_job(problem, ring, job, cursor_at(turn, T), turns, T.widths[i], T, INDEX)
        turn += turns
