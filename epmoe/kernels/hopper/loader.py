"""The loader fills each stage as soon as every multiplier has left it.

The copy engine brings the weights. Tokens lie anywhere, so threads copy them 16 bytes at a time.
At full speed the loader has little time to spare, so nothing is decided inside its loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.hopper.ring import (
    ONE_EACH,
    Maps,
    Ring,
    advanced,
    announce,
    cursor_at,
    pieces,
    row_layout,
    token_rows,
)
from epmoe.kernels.hopper.tilings import Tiling
from epmoe.kernels.packing import VECTOR_WORDS

# Triton renamed both.
_copy_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_copy_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def prefetch(tiles: gl.tensor, problem: shared.Problem, size: gl.tensor, T: Tiling) -> None:
    """Bring up to `size` bytes of the first job's weights into L2, a block to a thread."""
    BLOCKS: gl.constexpr = T.multipliers * T.blocks
    WORDS: gl.constexpr = problem.vectors * VECTOR_WORDS
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, BLOCKS), shared.count_tiles(tiles)
    if gl.program_id(0) < count * panels:
        expert, _, _, panel = shared.locate(tiles, count, panels, gl.program_id(0), T.band)
        thread = gl.arange(0, 128, ONE_EACH)
        block, step = panel * BLOCKS + thread % BLOCKS, thread // BLOCKS
        wanted = ((block < blocks) & (step < steps) & (thread * (4 * WORDS) < size)).to(gl.int32)
        at = (expert * blocks + block).to(gl.int64) * steps + step
        ptx.prefetch(problem.words + at * WORDS, wanted * (4 * WORDS))
        if problem.decode is not None:
            SCALES: gl.constexpr = problem.scale_count
            ptx.prefetch(problem.scales + at * SCALES, wanted * (2 * SCALES))


@gluon.jit
def _start_weights(
    maps: Maps, ring: Ring, cursor: gl.tuple, block: gl.tensor, step: gl.tensor, T: Tiling
) -> None:
    SCALE_BYTES: gl.constexpr = 0 if maps.scales is None else maps.scales.block_type.nbytes
    stage, parity = cursor
    full = ring.full.index(stage)
    mbarrier.wait(ring.empty.index(stage), parity ^ 1)
    mbarrier.expect(full, maps.words.block_type.nbytes + SCALE_BYTES)
    if maps.scales is None:
        _copy_box(maps.words, [step, block, 0, 0], full, ring.words.index(stage))
    else:
        ROWS: gl.constexpr = maps.words.block_shape[1] // T.steps
        _copy_box(maps.words, [block, step * ROWS, 0], full, ring.words.index(stage))
        _copy_box(maps.scales, [block, step, 0], full, ring.scales.index(stage))


@gluon.jit
def _find_scales(problem: shared.Problem, job: gl.tuple, T: Tiling) -> gl.tuple:
    """Where the float32 scales of a job's first step lie: the multipliers', and the tokens'."""
    block, last, steps, first, size = job
    run, token = gl.arange(0, 2 * T.multipliers, ONE_EACH), gl.arange(0, T.widths[-1], ONE_EACH)
    blocks = gl.minimum(block + run // 2 * T.blocks, last).to(gl.int64)
    rows = shared.source_rows(problem, first + gl.minimum(token, size - 1), True).to(gl.int64)
    of_tokens = problem.x_scales + rows * problem.x_scales_stride
    return problem.scales + 2 * steps * blocks + run % 2, of_tokens


@gluon.jit
def _start_scales(
    ring: Ring, stage: gl.tensor, of_weights: gl.tensor, of_tokens: gl.tensor
) -> None:
    _copy_rows(ring.scales.index(stage), of_weights)
    _copy_rows(ring.token_scales.index(stage), of_tokens)


@gluon.jit
def _start_tokens(
    ring: Ring, stage: gl.tensor, sources: gl.tuple, left: gl.tensor, WIDTH: gl.constexpr, T: Tiling
) -> None:
    """`sources` has addresses and a mask for each piece. `left` pairs of bytes remain."""
    PIECES: gl.constexpr = pieces(WIDTH)
    column = gl.arange(0, 64, gl.SliceLayout(0, row_layout(64)))[None, :]
    for s in gl.static_range(T.steps):
        for i in gl.static_range(len(PIECES)):
            # A large piece repeats the last token instead: a thread has too few predicates.
            wanted = sources[i][1] if PIECES[i][1] == T.box else None
            if left is not None:
                inside = 64 * s + column < left
                wanted = inside if wanted is None else wanted & inside
            start = sources[i][0].to(gl.pointer_type(gl.bfloat16))
            start = gl.max_contiguous(gl.multiple_of(start, [2, 16]), [1, 8])
            rows = token_rows(ring, stage * T.steps + s, PIECES[i][0], PIECES[i][1])
            _copy_rows(rows, start + 64 * s, wanted)
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def _load_job(
    problem: shared.Problem,
    maps: Maps,
    ring: Ring,
    cursor: gl.tuple,
    job: gl.tuple,
    WIDTH: gl.constexpr,
    T: Tiling,
) -> None:
    PIECES: gl.constexpr = pieces(WIDTH)
    block, _, steps, first, size = job
    column = gl.arange(0, 64, gl.SliceLayout(0, row_layout(64)))[None, :]
    sources: gl.tuple = ()
    for i in gl.static_range(len(PIECES)):
        token = PIECES[i][0] + gl.arange(0, PIECES[i][1], gl.SliceLayout(1, row_layout(64)))
        rows = shared.source_rows(problem, first + gl.minimum(token, size - 1), True)
        starts = problem.x + rows.to(gl.int64)[:, None] * problem.x_stride
        sources += ((starts.to(gl.int64) + 2 * column, token[:, None] < size),)
    if problem.x_scales is not None:
        gl.static_assert(T.steps == 1)
        of_weights, of_tokens = _find_scales(problem, job, T)
    pairs = problem.depth // (16 // problem.operand.bits)
    whole = pairs // (64 * T.steps) * T.steps
    if T.early:  # every store of a multiplier follows these tokens
        ptx.follow_previous_kernel()
    for step in range(0, whole, T.steps):
        _start_weights(maps, ring, cursor, block, step, T)
        if problem.x_scales is not None:
            _start_scales(ring, cursor[0], of_weights + 2 * step, of_tokens + step)
        _start_tokens(ring, cursor[0], sources, None, WIDTH, T)
        cursor = advanced(cursor, T)
        sources = [(ptx.advance(source[0], 128 * T.steps), source[1]) for source in sources]
    if whole < steps:
        _start_weights(maps, ring, cursor, block, whole, T)
        if problem.x_scales is not None:
            _start_scales(ring, cursor[0], of_weights + 2 * whole, of_tokens + whole)
        _start_tokens(ring, cursor[0], sources, pairs - 64 * whole, WIDTH, T)


@gluon.jit
def load(tiles: gl.tensor, problem: shared.Problem, maps: Maps, ring: Ring, T: Tiling) -> None:
    BLOCKS: gl.constexpr = T.multipliers * T.blocks
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, BLOCKS), shared.count_tiles(tiles)
    turn, index = 0, gl.program_id(0)
    while index < count * panels:
        expert, first, size, panel = shared.locate(tiles, count, panels, index, T.band)
        job = (expert * blocks + panel * BLOCKS, expert * blocks + blocks - 1, steps, first, size)
        for boxes in gl.static_range(1, T.widths[-1] // T.box + 1):
            if gl.cdiv(size, T.box) == boxes:
                _load_job(problem, maps, ring, cursor_at(turn, T), job, boxes * T.box, T)
        turn += gl.cdiv(steps, T.steps)
        # Tiles differ in width and SMs in speed, so later jobs go to whoever is free first.
        index = gl.num_programs(0) + gl.atomic_add(tiles + 4 + T.early, 1, sem="relaxed")
        announce(ring, cursor_at(turn, T), index, index < count * panels)
    if T.early:  # there may have been no job
        ptx.follow_previous_kernel()
    async_copy.commit_group()
    async_copy.wait_group(0)
