"""The stages in shared memory that the loader fills and the multipliers empty."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels.hopper.tilings import Tiling
from epmoe.kernels.problem import Problem

# Triton renamed both.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_Memory = gl.shared_memory_descriptor
_reinterpret = getattr(_Memory, "reinterpret", None) or _Memory._reinterpret

ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_ARRIVALS = gl.constexpr(129)  # the loader's threads and the copy engine


class Maps(NamedTuple):
    """The weights, for the copy engine, which fills what lies outside a tensor with zeros."""

    words: Any  # [E * blocks, steps * vectors * 2, 256] to decode; else [steps, E * blocks, 64, 32]
    scales: Any  # [E * blocks, steps, n], if they are decoded too


class Ring(NamedTuple):
    tokens: Any  # for each of `pieces(widest)`: [stages * steps, its tokens, 128 bytes as bf16]
    words: Any  # [stages] boxes of `Maps.words`
    scales: Any  # [stages] boxes of `Maps.scales`, or float32 [stages * steps, 2 * multipliers]
    token_scales: Any  # float32 [stages * steps, widest], beside the second kind of `scales`
    outputs: Any  # [multipliers, tokens of a chunk, outputs of a block]
    jobs: Any  # int32 [stages, 1]: the job that starts in a stage
    full: Any  # a stage's barrier, passed when all its copies have landed
    empty: Any  # a stage's barrier, passed when every multiplier has read it


@gluon.constexpr_function
def pieces(width: int, largest: int = 256) -> tuple[tuple[int, int], ...]:
    """A width as (start, size) powers of two, largest first: tensors have no other sizes."""
    sizes = [largest] * (width // largest)
    sizes += [1 << bit for bit in reversed(range(9)) if width % largest >> bit & 1]
    return tuple((sum(sizes[:i]), size) for i, size in enumerate(sizes))


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def row_layout(columns: int) -> gl.BlockedLayout:
    """Four warps over rows of bf16, each thread holding 16 bytes."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _boxes(source: "Any", STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = _stacked(STAGES, source.block_shape)
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def allocate(problem: Problem, maps: Maps, T: Tiling) -> Ring:
    PIECES: gl.constexpr = pieces(T.widths[-1])
    OPERAND: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    OUTPUT: gl.constexpr = gl.bfloat16 if problem.rounding.bits == 16 else gl.float32
    BITS: gl.constexpr = OUTPUT.primitive_bitwidth
    OUTPUTS: gl.constexpr = gl.NVMMASharedLayout(min(128, problem.outputs * BITS // 8), BITS, 2)
    STEPS: gl.constexpr = T.stages * T.steps
    tokens: gl.tuple = ()
    for i in gl.static_range(len(PIECES)):
        tokens += (gl.allocate_shared_memory(gl.bfloat16, [STEPS, PIECES[i][1], 64], OPERAND),)
    if problem.x_scales is None:
        scales, token_scales = () if maps.scales is None else _boxes(maps.scales, T.stages), ()
    else:
        FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales = gl.allocate_shared_memory(gl.float32, [STEPS, 2 * T.multipliers], FLAT)
        token_scales = gl.allocate_shared_memory(gl.float32, [STEPS, T.widths[-1]], FLAT)
    CHUNK: gl.constexpr = pieces(T.widths[-1], T.chunk)[0][1]
    ring = Ring(
        tokens,
        _boxes(maps.words, T.stages),
        scales,
        token_scales,
        gl.allocate_shared_memory(OUTPUT, [T.multipliers, CHUNK, problem.outputs], OUTPUTS),
        gl.allocate_shared_memory(gl.int32, [T.stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(T.stages):
        mbarrier.init(ring.full.index(stage), count=_ARRIVALS)
        mbarrier.init(ring.empty.index(stage), count=T.multipliers)
    return ring


@gluon.jit
def as_operands(
    memory: gl.shared_memory_descriptor, COUNT: gl.constexpr, ROWS: gl.constexpr, BITS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """[COUNT, ROWS, 128 bytes], of bf16 or E4M3."""
    DTYPE: gl.constexpr = gl.bfloat16 if BITS == 16 else gl.float8e4nv
    return _reinterpret(
        memory, DTYPE, [COUNT, ROWS, 1024 // BITS], gl.NVMMASharedLayout(128, BITS, 2)
    )


@gluon.jit
def token_rows(
    ring: Ring, step: gl.tensor, START: gl.constexpr, SIZE: gl.constexpr, BITS: gl.constexpr = 16
) -> gl.shared_memory_descriptor:
    """A piece of a tile's tokens. `step` counts through all stages."""
    FIRST: gl.constexpr = ring.tokens[0].shape[1]
    rows = ring.tokens[START // FIRST]
    if BITS != 16:
        rows = as_operands(rows, rows.shape[0], rows.shape[1], BITS)
    return rows.index(step).slice(START % FIRST, SIZE)


@gluon.jit
def halves(total: gl.tensor) -> gl.tuple:
    """The left and the right half of an accumulator. It only renames registers."""
    return gl.split(total.reshape(64, 2, total.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    _barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.empty.index(stage))


@gluon.jit
def announce(ring: Ring, cursor: gl.tuple, job: gl.tensor, is_real: gl.tensor) -> None:
    """The loader names the job that starts at `cursor`. If it is not real, no copies follow."""
    stage, parity = cursor
    mbarrier.wait(ring.empty.index(stage), parity ^ 1)
    ring.jobs.index(stage).store(gl.full((1,), job, gl.int32, ONE_EACH))
    _barrier()  # whichever thread arrives next has seen that store
    mbarrier.arrive(ring.full.index(stage), count=_ARRIVALS, pred=~is_real)


@gluon.jit
def announced(ring: Ring, cursor: gl.tuple) -> gl.tensor:
    stage, parity = cursor
    mbarrier.wait(ring.full.index(stage), parity)
    return gl.max(ring.jobs.index(stage).load(ONE_EACH), 0)


@gluon.jit
def cursor_at(turn: gl.tensor, T: Tiling) -> gl.tuple:
    """The stage of the turn-th use of the ring, and the parity of its barriers then."""
    return turn % T.stages, turn // T.stages & 1


@gluon.jit
def advanced(cursor: gl.tuple, T: Tiling) -> gl.tuple:
    wraps = cursor[0] == T.stages - 1
    return gl.where(wraps, 0, cursor[0] + 1), gl.where(wraps, cursor[1] ^ 1, cursor[1])
