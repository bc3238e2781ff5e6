"""The grouped GEMM on `wgmma`: persistent, warp-specialized, with weights decoded in registers.

One warpgroup copies tokens and packed weights into a ring of stages in shared memory. The others
each own some blocks of weight rows, and decode one block while the tensor cores multiply the last.
A step is 64 columns. Steps are always summed in order, so no tiling changes a bit of the result.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels import problem as shared
from epmoe.kernels import ptx
from epmoe.kernels.packing import BLOCK_SCALES, VECTOR_WORDS
from epmoe.kernels.tilings import Tiling


class Ring(NamedTuple):
    tokens: Any  # for each of `_pieces(widest)`: bf16 [stages * steps, its tokens, 64]
    words: Any  # int32 [stages, blocks, steps * words of a block]
    scales: Any  # int16 [stages, blocks, steps * 128]
    outputs: Any  # [multipliers, tokens of the largest piece, outputs of a block]
    full: Any  # a stage's barrier: the loader's 128 threads arrive as their copies land
    empty: Any  # a stage's barrier: each multiplier arrives when it has read the stage


@gluon.constexpr_function
def _pieces(width: int) -> tuple[tuple[int, int], ...]:
    """A width as (start, size) powers of two, largest first: tensors have no other sizes."""
    sizes = [1 << bit for bit in reversed(range(9)) if width >> bit & 1]
    return tuple((sum(sizes[:i]), size) for i, size in enumerate(sizes))


@gluon.constexpr_function
def _row_layout(rows: int, columns: int, vector: int) -> gl.BlockedLayout:
    """Four warps over a tile, each thread holding `vector` neighbours in a row."""
    lanes = min(columns // vector, 32)
    warps = min(columns // vector // lanes, 4)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4 // warps, warps], [1, 0])


@gluon.constexpr_function
def _mma_layout(tokens: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 16])


@gluon.jit
def _copy_blocks(
    stage: gl.shared_memory_descriptor, source: gl.tensor, pitch: gl.tensor, blocks: gl.tensor, length: gl.tensor
) -> None:
    """Copy `length` elements of each of `blocks` rows; the rest of the stage becomes zero."""
    LAYOUT: gl.constexpr = _row_layout(
        stage.shape[0], stage.shape[1], 128 // stage.dtype.primitive_bitwidth
    )
    block = gl.arange(0, stage.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    at = gl.arange(0, stage.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (block < blocks) & (at < length)
    async_copy.async_copy_global_to_shared(stage, source + (block * pitch + at), inside)


@gluon.jit
def _load(tiles: gl.tensor, problem: shared.Problem, ring: Ring, T: Tiling) -> None:
    """The loader: fills each stage as soon as every multiplier has left it."""
    BLOCKS: gl.constexpr = T.multipliers * T.blocks
    WORDS: gl.constexpr = problem.vectors * VECTOR_WORDS
    PIECES: gl.constexpr = _pieces(T.widths[-1])
    LAYOUT: gl.constexpr = _row_layout(16, 64, 8)
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, BLOCKS), shared.count_tiles(tiles)
    column = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    turn = 0
    for job in range(gl.program_id(0), count * panels, gl.num_programs(0)):
        expert, first, size, panel = shared.locate(tiles, count, panels, job, T.band)
        gathers = ()
        for i in gl.static_range(len(PIECES)):
            token = PIECES[i][0] + gl.arange(0, PIECES[i][1], gl.SliceLayout(1, LAYOUT))
            rows = shared.source_rows(problem, first + token, token < size)
            starts = problem.x + rows.to(gl.int64)[:, None] * problem.x_stride
            gathers += ((starts + column, token[:, None] < size),)
        start = (expert * blocks + panel * BLOCKS).to(gl.int64) * steps
        present = blocks - panel * BLOCKS
        for step in range(0, steps, T.steps):
            stage = turn % T.stages
            mbarrier.wait(ring.empty.index(stage), (turn // T.stages & 1) ^ 1)
            words = problem.words + (start + step) * WORDS
            left = steps - step
            _copy_blocks(ring.words.index(stage), words, steps * WORDS, present, left * WORDS)
            if problem.scales is not None:
                scales = problem.scales + (start + step) * BLOCK_SCALES
                pitch, length = steps * BLOCK_SCALES, left * BLOCK_SCALES
                _copy_blocks(ring.scales.index(stage), scales, pitch, present, length)
            for s in gl.static_range(T.steps):
                at = 64 * (step + s)
                for i in gl.static_range(len(PIECES)):
                    async_copy.async_copy_global_to_shared(
                        ring.tokens[i].index(stage * T.steps + s),
                        gathers[i][0] + at,
                        gathers[i][1] & (at + column < problem.depth),
                    )
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _read_block(
    problem: shared.Problem, ring: Ring, stage: gl.tensor, BLOCK: gl.constexpr, STEP: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """A thread's share of one packed block, shaped for `decode`."""
    WORDS: gl.constexpr = problem.vectors * VECTOR_WORDS
    THREADS: gl.constexpr = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [1, 4, 1, 1], [3, 2, 1, 0])
    # The four lanes of a quad hold the same rows, so they read the same scales.
    QUADS: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2]], [[0, 0], [0, 0], [0, 4], [0, 8], [0, 16]], [[0, 32], [0, 64]], [], [1, 128]
    )
    words = ring.words.index(stage).slice(BLOCK, 1).slice(STEP * WORDS, WORDS, 1)
    words = words.load(_row_layout(1, WORDS, 4)).reshape(problem.vectors, 32, 4, 4)
    words = gl.convert_layout(words, THREADS, True)
    if problem.scales is None:
        return (words,)
    else:
        scales = ring.scales.index(stage).slice(BLOCK, 1).slice(STEP * BLOCK_SCALES, BLOCK_SCALES, 1)
        return words, gl.convert_layout(scales.load(QUADS).reshape(1, 32, 1, 4), THREADS, True)


@gluon.jit
def _tokens(ring: Ring, index: gl.tensor, START: gl.constexpr, SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    """The right operand, [64, tokens], for a piece of a tile."""
    FIRST: gl.constexpr = ring.tokens[0].shape[1]
    buffer = ring.tokens[START // FIRST].index(index)
    return buffer.slice(START % FIRST, SIZE).permute((1, 0))


@gluon.jit
def _read_stage(
    problem: shared.Problem,
    ring: Ring,
    turn: gl.tensor,
    exists: gl.tensor,
    FIRST_BLOCK: gl.constexpr,
    T: Tiling,
) -> gl.tuple:
    """Wait for a stage and read this multiplier's packed blocks, step by step."""
    stage = turn % T.stages
    mbarrier.wait(ring.full.index(stage), turn // T.stages & 1, exists)
    packed = ()
    for unit in gl.static_range(T.steps * T.blocks):
        block = _read_block(problem, ring, stage, FIRST_BLOCK + unit % T.blocks, unit // T.blocks)
        packed += (block,)
    return packed


@gluon.jit
def _accumulate(
    problem: shared.Problem,
    ring: Ring,
    turn: gl.tensor,
    turns: gl.tensor,
    PIECES: gl.constexpr,
    FIRST_BLOCK: gl.constexpr,
    T: Tiling,
) -> gl.tuple:
    """The main loop of one job: an accumulator for each block and piece."""
    N: gl.constexpr = len(PIECES)
    UNITS: gl.constexpr = T.steps * T.blocks
    totals = ()
    for i in gl.static_range(T.blocks * N):
        totals += (gl.full((64, PIECES[i % N][1]), 0, gl.float32, _mma_layout(PIECES[i % N][1])),)
    packed = _read_stage(problem, ring, turn, True, FIRST_BLOCK, T)
    weights = problem.decode(*packed[0])
    for left in range(gl.maximum(turns, 1), 0, -1):
        stage = turn % T.stages
        turn += 1
        for unit in gl.static_range(UNITS):
            for i in gl.static_range(N):
                a = gl.convert_layout(weights, gl.DotOperandLayout(0, _mma_layout(PIECES[i][1]), 2), True)
                b = _tokens(ring, stage * T.steps + unit // T.blocks, PIECES[i][0], PIECES[i][1])
                # The accumulators take turns at the front.
                totals = totals[1:] + (hopper.warpgroup_mma(a, b, totals[0], is_async=True),)
            if unit > 0:  # the unit before has ended, so its registers can take the next
                hopper.warpgroup_mma_wait(N, deps=(packed[unit][0],))
            if unit == UNITS - 1:
                packed = _read_stage(problem, ring, turn, left > 1, FIRST_BLOCK, T)
            weights = problem.decode(*packed[(unit + 1) % UNITS])
        if T.fence:
            mbarrier.wait(ring.full.index(turn % T.stages), turn // T.stages & 1, left > 1)
        # With a `wgmma` in flight across the loop's edge, ptxas would wait after every one.
        totals = hopper.warpgroup_mma_wait(0, deps=totals + (packed[0][0],))[:-1]
        gl.thread_barrier()  # one thread arrives for all four warps
        mbarrier.arrive(ring.empty.index(stage))
    return totals


@gluon.jit
def _run_job(
    problem: shared.Problem,
    ring: Ring,
    job: gl.tuple,
    turn: gl.tensor,
    turns: gl.tensor,
    WIDTH: gl.constexpr,
    FIRST_BLOCK: gl.constexpr,
    T: Tiling,
) -> None:
    expert, first, size, panel = job
    PIECES: gl.constexpr = _pieces(WIDTH)
    OUT: gl.constexpr = _row_layout(16, problem.outputs, 8)
    # Asked for before the main loop, one to a thread, these arrive behind it.
    early = ()
    for i in gl.static_range(len(PIECES)):
        token = PIECES[i][0] + gl.arange(0, PIECES[i][1], gl.BlockedLayout([1], [32], [4], [0]))
        offsets = shared.target_offsets(problem, first + token, token < size)
        if problem.row_scales is None:
            early += ((offsets,),)
        else:
            rows = shared.source_rows(problem, first + token, token < size)
            early += ((offsets, gl.load(problem.row_scales + rows, token < size, 0.0)),)

    totals = _accumulate(problem, ring, turn, turns, PIECES, FIRST_BLOCK, T)

    for i in gl.static_range(len(PIECES)):
        token = PIECES[i][0] + gl.arange(0, PIECES[i][1], gl.SliceLayout(1, OUT))
        if problem.targets is None:
            offsets = shared.target_offsets(problem, first + token, token < size)
        else:
            offsets = gl.multiple_of(gl.convert_layout(early[i][0], gl.SliceLayout(1, OUT)), 16)
        if problem.row_scales is not None:
            row_scales = gl.convert_layout(early[i][1], gl.SliceLayout(0, totals[i].type.layout))
        for b in gl.static_range(T.blocks):
            total = totals[b * len(PIECES) + i]
            if problem.row_scales is not None:
                total *= row_scales[None, :]
            block = panel * (T.multipliers * T.blocks) + (FIRST_BLOCK + b)
            weight_rows = 64 * block + gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))
            # `convert_layout` would transpose in many small rounds, with barriers in each.
            transposer = ring.outputs.index(FIRST_BLOCK // T.blocks).slice(0, PIECES[i][1])
            transposer.store(shared.activate(problem, total, expert, weight_rows))
            outputs = transposer.load(OUT)
            feature = block * problem.outputs + gl.arange(0, problem.outputs, gl.SliceLayout(0, OUT))
            gl.store(
                problem.out + offsets[:, None] + feature[None, :],
                gl.convert_layout(shared.finish(problem, outputs, expert), OUT, True),
                (token < size)[:, None] & (feature < problem.width)[None, :],
            )


@gluon.jit
def _multiply(
    tiles: gl.tensor, problem: shared.Problem, ring: Ring, T: Tiling, INDEX: gl.constexpr
) -> None:
    """A multiplier: runs each job at the narrowest width that holds its tokens."""
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, T.multipliers * T.blocks), shared.count_tiles(tiles)
    turn, turns = 0, gl.cdiv(steps, T.steps)
    if INDEX > 0 and T.stagger > 0:
        if gl.program_id(0) < count * panels:
            mbarrier.wait(ring.full.index(0), 0)
            ptx.sleep(T.stagger * INDEX)
    for index in range(gl.program_id(0), count * panels, gl.num_programs(0)):
        job = shared.locate(tiles, count, panels, index, T.band)
        for i in gl.static_range(len(T.widths)):
            if (job[2] <= T.widths[i]) & (job[2] > (T.widths[i - 1] if i > 0 else 0)):
                _run_job(problem, ring, job, turn, turns, T.widths[i], INDEX * T.blocks, T)
        turn += turns


@gluon.jit
def _role(
    tiles: gl.tensor, problem: shared.Problem, ring: Ring, T: Tiling, INDEX: gl.constexpr
) -> None:
    # Were the loader a worker, ptxas would count the multipliers' registers against its few.
    if INDEX == 0:
        _load(tiles, problem, ring, T)
    else:
        _multiply(tiles, problem, ring, T, INDEX - 1)


@gluon.jit
def _prefetch(tiles: gl.tensor, problem: shared.Problem, size: gl.tensor, T: Tiling) -> None:
    """Bring up to `size` bytes of the first job's weights into L2, a block to a thread."""
    BLOCKS: gl.constexpr = T.multipliers * T.blocks
    WORDS: gl.constexpr = problem.vectors * VECTOR_WORDS
    blocks, steps = shared.blocks_and_steps(problem)
    panels, count = gl.cdiv(blocks, BLOCKS), shared.count_tiles(tiles)
    if gl.program_id(0) < count * panels:
        expert, _, _, panel = shared.locate(tiles, count, panels, gl.program_id(0), T.band)
        thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        block, step = panel * BLOCKS + thread % BLOCKS, thread // BLOCKS
        wanted = ((block < blocks) & (step < steps) & (thread * (4 * WORDS) < size)).to(gl.int32)
        at = (expert * blocks + block).to(gl.int64) * steps + step
        ptx.prefetch(problem.words + at * WORDS, wanted * (4 * WORDS))
        if problem.scales is not None:
            ptx.prefetch(problem.scales + at * BLOCK_SCALES, wanted * (2 * BLOCK_SCALES))


@gluon.jit(do_not_specialize=["prefetch_bytes"])
def gemm_kernel(
    tiles: gl.tensor, problem: shared.Problem, prefetch_bytes: gl.tensor, T: Tiling
) -> None:
    """`T` is a `tilings.Tiling`. `prefetch_bytes` must be 0 if the last kernel wrote `tiles`."""
    BLOCKS: gl.constexpr = T.multipliers * T.blocks
    WORDS: gl.constexpr = problem.vectors * VECTOR_WORDS
    PIECES: gl.constexpr = _pieces(T.widths[-1])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    OUTPUT: gl.constexpr = gl.bfloat16 if problem.out_scales is None else gl.float32
    BITS: gl.constexpr = OUTPUT.primitive_bitwidth
    tokens = ()
    for i in gl.static_range(len(PIECES)):
        tokens += (
            gl.allocate_shared_memory(
                gl.bfloat16, [T.stages * T.steps, PIECES[i][1], 64], gl.NVMMASharedLayout(128, 16, 2)
            ),
        )
    ring = Ring(
        tokens,
        gl.allocate_shared_memory(gl.int32, [T.stages, BLOCKS, T.steps * WORDS], FLAT),
        gl.allocate_shared_memory(gl.int16, [T.stages, BLOCKS, T.steps * BLOCK_SCALES], FLAT),
        gl.allocate_shared_memory(
            OUTPUT,
            [T.multipliers, PIECES[0][1], problem.outputs],
            gl.NVMMASharedLayout(min(128, problem.outputs * BITS // 8), BITS, 2),
        ),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(T.stages):
        mbarrier.init(ring.full.index(stage), count=128)
        mbarrier.init(ring.empty.index(stage), count=T.multipliers)
    if prefetch_bytes > 0:
        _prefetch(tiles, problem, prefetch_bytes, T)
    ptx.follow_previous_kernel()
    gl.warp_specialize(
        [(_role, (tiles, problem, ring, T, i)) for i in (0, 1, 2, 3, 4)[: T.multipliers + 1]],
        [4] * T.multipliers,
        [T.registers] * T.multipliers,
    )
