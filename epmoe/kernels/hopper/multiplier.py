"""A multiplier runs its blocks of each job through a main loop, and then through the epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.hopper import decoding, direct
from epmoe.kernels.hopper.ring import (
    ONE_EACH,
    Ring,
    announced,
    cursor_at,
    halves,
    mma_layout,
    pieces,
    row_layout,
)
from epmoe.kernels.hopper.tilings import Tiling


@gluon.jit
def _store(
    problem: shared.Problem,
    ring: Ring,
    total: gl.tensor,
    alphas: gl.tuple,
    channels: gl.tensor,
    where: gl.tuple,
    INDEX: gl.constexpr,
) -> None:
    """The epilogue of one accumulator."""
    OUT: gl.constexpr = row_layout(problem.outputs)
    ROWS: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    expert, block, offsets, live = where
    rows = 64 * block + gl.arange(0, 64, ROWS)
    if problem.channel_scales is not None:
        channels = gl.convert_layout(channels, ROWS, True)
    # `convert_layout` would transpose in many small rounds, with barriers in each.
    transposer = ring.outputs.index(INDEX).slice(0, total.shape[1])
    transposer.store(shared.activate(problem, total, alphas + (channels,), expert, rows))
    outputs = gl.convert_layout(shared.finish(problem, transposer.load(OUT), expert)[0], OUT, True)
    feature = block * problem.outputs + gl.arange(0, problem.outputs, gl.SliceLayout(0, OUT))
    inside = live[:, None] & (feature < problem.width)[None, :]
    gl.store(problem.out + offsets[:, None] + feature[None, :], outputs, inside)


@gluon.jit
def _accumulate(
    problem: shared.Problem,
    ring: Ring,
    cursor: gl.tuple,
    turns: gl.tensor,
    WIDTH: gl.constexpr,
    T: Tiling,
    INDEX: gl.constexpr,
) -> gl.tuple:
    """An accumulator [64 weight rows, tokens] for each block, and for each chunk of tokens."""
    if problem.decode is not None:
        totals = decoding.accumulate(problem, ring, cursor, turns, pieces(WIDTH), T, INDEX)
    elif problem.x_scales is None:
        totals = direct.accumulate(problem, ring, cursor, turns, pieces(WIDTH), T, INDEX)
    else:
        totals = direct.accumulate_scaled(problem, ring, cursor, turns, pieces(WIDTH, 64), T, INDEX)
    chunks: gl.tuple = ()
    for i in gl.static_range(len(totals)):
        chunks += halves(totals[i]) if totals[i].shape[1] > T.chunk else (totals[i],)
    return chunks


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
    CHUNKS: gl.constexpr = pieces(WIDTH, T.chunk)
    TOKENS: gl.constexpr = gl.SliceLayout(1, row_layout(problem.outputs))
    expert, first, size, panel = job
    # What the epilogue reads is asked for now, in few registers, and arrives behind the main loop.
    alphas = shared.load_alphas(problem, expert)
    block = (panel * T.multipliers + INDEX) * T.blocks
    rows = 64 * block + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(CHUNKS[0][1])))
    channels: gl.tuple = ()
    for b in gl.static_range(T.blocks):
        channels += (shared.load_channels(problem, expert, rows + 64 * b),)
    targets: gl.tuple = ()
    row_scales: gl.tuple = ()
    for i in gl.static_range(len(CHUNKS)):
        token = CHUNKS[i][0] + gl.arange(0, CHUNKS[i][1], ONE_EACH)
        targets += (shared.target_offsets(problem, first + token, token < size),)
        if problem.row_scales is not None:
            if T.early and i == 0:
                ptx.wait_for_previous_kernel()
            sources = shared.source_rows(problem, first + token, token < size)
            row_scales += (gl.load(problem.row_scales + sources, token < size, 0.0),)

    totals = _accumulate(problem, ring, cursor, turns, WIDTH, T, INDEX)

    for i in gl.static_range(len(CHUNKS)):
        token = CHUNKS[i][0] + gl.arange(0, CHUNKS[i][1], TOKENS)
        if problem.targets is None:  # nothing was read
            offsets = shared.target_offsets(problem, first + token, token < size)
        else:
            offsets = gl.multiple_of(gl.convert_layout(targets[i], TOKENS), 16)
        if problem.row_scales is not None:
            factors = gl.convert_layout(row_scales[i], gl.SliceLayout(0, totals[i].type.layout))
        for b in gl.static_range(T.blocks):
            total = totals[b * len(CHUNKS) + i]
            if problem.row_scales is not None:
                total *= factors[None, :]
            where = (expert, block + b, offsets, token < size)
            _store(problem, ring, total, alphas, channels[b], where, INDEX)


@gluon.jit
def multiply(
    tiles: gl.tensor, problem: shared.Problem, ring: Ring, T: Tiling, INDEX: gl.constexpr
) -> None:
    """Runs each job at the narrowest width that holds its tokens."""
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, T.multipliers * T.blocks), shared.count_tiles(tiles)
    turn, turns = 0, gl.cdiv(steps, T.steps)
    index = gl.program_id(0)
    while index < count * panels:
        job = shared.locate(tiles, count, panels, index, T.band)
        for i in gl.static_range(len(T.widths)):
            if (job[2] <= T.widths[i]) & (job[2] > (T.widths[i - 1] if i > 0 else 0)):
                _run_job(problem, ring, job, cursor_at(turn, T), turns, T.widths[i], T, INDEX)
        turn += turns
        index = announced(ring, cursor_at(turn, T))
