"""The stages in shared memory that the loader fills and the multipliers empty."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels.hopper.tilings import Tiling
from epmoe.kernels.problem import Problem


class Maps(NamedTuple):
    """The weights, for the copy engine, which fills what lies outside a tensor with zeros."""

    words: Any  # [E * blocks, steps * vectors * 2, 256]
    scales: Any  # [E * blocks, steps, 128], if the format has scales


class Ring(NamedTuple):
    tokens: Any  # for each of `pieces(widest)`: bf16 [stages * steps, its tokens, 64]
    words: Any  # [stages] boxes of `Maps.words`
    scales: Any  # [stages] boxes of `Maps.scales`
    outputs: Any  # [multipliers, tokens of the largest piece, outputs of a block]
    full: Any  # a stage's barrier, passed when all its copies have landed
    empty: Any  # a stage's barrier, passed when every multiplier has read it


@gluon.constexpr_function
def pieces(width: int) -> tuple[tuple[int, int], ...]:
    """A width as (start, size) powers of two, largest first: tensors have no other sizes."""
    sizes = [1 << bit for bit in reversed(range(9)) if width >> bit & 1]
    return tuple((sum(sizes[:i]), size) for i, size in enumerate(sizes))


@gluon.constexpr_function
def row_layout(columns: int) -> gl.BlockedLayout:
    """Four warps over rows of bf16, each thread holding 16 bytes."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _boxes(source: "Any", STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    BOX: gl.constexpr = source.block_shape
    return gl.allocate_shared_memory(source.dtype, [STAGES, BOX[0], BOX[1], BOX[2]], source.layout)


@gluon.jit
def allocate(problem: Problem, maps: Maps, T: Tiling) -> Ring:
    PIECES: gl.constexpr = pieces(T.widths[-1])
    OPERAND: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    OUTPUT: gl.constexpr = gl.bfloat16 if problem.out_scales is None else gl.float32
    BITS: gl.constexpr = OUTPUT.primitive_bitwidth
    OUTPUTS: gl.constexpr = gl.NVMMASharedLayout(min(128, problem.outputs * BITS // 8), BITS, 2)
    STEPS: gl.constexpr = T.stages * T.steps
    tokens: gl.tuple = ()
    for i in gl.static_range(len(PIECES)):
        tokens += (gl.allocate_shared_memory(gl.bfloat16, [STEPS, PIECES[i][1], 64], OPERAND),)
    ring = Ring(
        tokens,
        _boxes(maps.words, T.stages),
        () if maps.scales is None else _boxes(maps.scales, T.stages),
        gl.allocate_shared_memory(OUTPUT, [T.multipliers, PIECES[0][1], problem.outputs], OUTPUTS),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(T.stages):
        mbarrier.init(ring.full.index(stage), count=129)  # the loader's threads and the copy engine
        mbarrier.init(ring.empty.index(stage), count=T.multipliers)
    return ring


@gluon.jit
def token_rows(
    ring: Ring, step: gl.tensor, START: gl.constexpr, SIZE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A piece of a tile's tokens. `step` counts through all stages."""
    FIRST: gl.constexpr = ring.tokens[0].shape[1]
    return ring.tokens[START // FIRST].index(step).slice(START % FIRST, SIZE)


@gluon.jit
def cursor_at(turn: gl.tensor, T: Tiling) -> gl.tuple:
    """The stage of the turn-th use of the ring, and the parity of its barriers then."""
    return turn % T.stages, turn // T.stages & 1


@gluon.jit
def advanced(cursor: gl.tuple, T: Tiling) -> gl.tuple:
    wraps = cursor[0] == T.stages - 1
    return gl.where(wraps, 0, cursor[0] + 1), gl.where(wraps, cursor[1] ^ 1, cursor[1])
