"""Tile shapes, as a pure function of the expected work. Figures are from an H100."""

import math
from statistics import fmean
from typing import NamedTuple

from epmoe.kernels.main_loop import Share
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import SIDE, STEP_BYTES, Packing
from epmoe.kernels.plan import GRANULE

_SHARED_MEMORY = 228 * 1024  # of an SM
_REGISTERS = 65536
_MEMORY_RATE = 12.5  # bytes a cycle: an SM's share of the memory's bandwidth
_CACHE_RATE = 46  # and of L2's
_REREAD = 0.45  # of the first tile's time: a second finds the weights in L2, but idles the memory


class Tiling(NamedTuple):
    widths: tuple[int, ...]  # tokens: each job runs at the first of these that holds its tile
    box: int  # tokens are loaded in multiples of this
    multipliers: int
    blocks: int  # of 64 weight rows, for each multiplier
    steps: int  # in a stage
    registers: int  # for each thread of a multiplier
    programs: int = 1  # on each SM
    band: int = 1  # see `problem.locate`
    chunk: int = 128  # the most tokens that the epilogue transposes at once
    early: bool = False  # only tokens and their scales wait for the kernel before
    stages: int = 0  # filled in by `fitted`

    @property
    def panel(self) -> int:
        """Blocks of weight rows in a job."""
        return self.multipliers * self.blocks

    def launch_registers(self) -> int:
        return _REGISTERS // (128 * (self.multipliers + 1) * self.programs) // 8 * 8


# Bound by memory. Small jobs spread evenly, and a second program hides the first one's latencies.
NARROW = Tiling((8, 16), box=16, multipliers=1, blocks=1, steps=4, registers=168, programs=2)
# With no more jobs than SMs, two programs on one SM would leave another idle.
LONE = NARROW._replace(steps=8, registers=200, programs=1)
# A width that is no power of two takes two instructions, so 48 would be slower than 64.
MEDIUM = Tiling((16, 32, 64), box=32, multipliers=2, blocks=2, steps=2, registers=216)
# The same as two programs. Each reads the tokens, but one runs while the other changes jobs, which
# gains 3 to 8% where jobs are short and many.
PAIRED = MEDIUM._replace(multipliers=1, registers=200, programs=2)
_SHORT_JOB = 48  # steps
# 160 is the most that the registers hold. It lets 128 +- 20 rows be one tile, not two.
WIDE = Tiling(
    (32, 64, 96, 128, 144, 160), box=32, multipliers=2, blocks=2, steps=1, registers=224, band=8
)


class Menu(NamedTuple):
    """The tilings of one main loop, and the cycles of an SM for one step of one block, by width."""

    narrow: Tiling
    lone: Tiling
    others: tuple[Tiling, ...]
    cycles: dict[int, int]


_DECODING = Menu(
    NARROW,
    LONE,
    (MEDIUM, WIDE),
    {8: 130, 16: 140, 32: 170, 64: 210, 96: 260, 128: 280, 144: 320, 160: 350},
)
# A second instruction for a width reads the weights again, so many rows are best cut at 128.
_DIRECT = Menu(
    NARROW._replace(widths=(16, 32, 64), box=32, steps=1),
    LONE._replace(widths=(16, 32, 64), box=32, steps=2),
    (WIDE._replace(widths=(32, 64, 96, 128), chunk=64), WIDE._replace(chunk=64)),
    {16: 90, 32: 110, 64: 160, 96: 240, 128: 270, 144: 340, 160: 370},
)
_SCALED = Menu(
    NARROW._replace(widths=(64,), steps=1, chunk=64),
    LONE._replace(widths=(64,), steps=1, chunk=64),
    (WIDE._replace(widths=(64, 128), chunk=64, band=16),),
    {64: 200, 128: 300},
)
_SPREAD = (0.6, 1.1, 1.5)  # rows of a quiet, a typical and a busy expert, over the mean


def _menu(packing: Packing) -> Menu:
    return _DECODING if packing.decode else _SCALED if packing.format.block else _DIRECT


def every(packing: Packing, share: Share) -> list[Tiling]:
    narrow, lone, others, _ = _menu(packing)
    doubled = [narrow, PAIRED] if MEDIUM in others else [narrow]
    return sorted([*([] if share.partial else doubled), lone, *others], key=lambda t: t.widths[-1])


def fitted(tiling: Tiling, matrices: Matrices) -> Tiling:
    """With as many stages as shared memory holds."""
    widest = tiling.widths[-1]
    output_bytes = SIDE // matrices.parts * (2 if matrices.out_format is None else 4)
    chunk = min(tiling.chunk, 1 << widest.bit_length() - 1)
    # Each program costs 1 KiB, the barriers up to one, and each multiplier's shuffles one.
    others = 1024 * (2 + tiling.multipliers) + tiling.multipliers * chunk * output_bytes
    room = (_SHARED_MEMORY // tiling.programs - others) // _step_bytes(tiling, matrices, widest)
    steps = tiling.steps
    while room // steps < 4 and steps * tiling.blocks > 2:  # a stage needs two units to overlap
        steps //= 2
    return tiling._replace(steps=steps, stages=room // steps)


def choose(routes: int, fc1: Matrices, fc2: Matrices, share: Share) -> list[Tiling]:
    """The pair that a rough model finds quickest for so many routes."""
    count, sms, menu = len(fc1.words), share.sms, _menu(fc1.packing)
    hit = max(1, math.ceil(count * -math.expm1(-routes / count)))
    loads = [max(1, round(routes / hit * factor)) for factor in _SPREAD]

    def widths(tiling: Tiling) -> list[tuple[int, int]]:
        """For an expert of each load, numbers of tiles and their width, as the plan cuts them."""
        found = []
        for rows in loads:
            tiles = math.ceil(rows / tiling.widths[-1])
            granule = min(GRANULE, tiling.widths[0])
            each, extra = divmod(math.ceil(rows / granule), tiles)
            for number, granules in ((extra, each + 1), (tiles - extra, each)):
                fitting = (width for width in tiling.widths if width >= granules * granule)
                found += [(number, next(fitting))] if number else []
        return found

    def jobs(tiling: Tiling, matrices: Matrices) -> float:
        tiles = hit * sum(number for number, _ in widths(tiling)) / len(loads)
        return tiles * math.ceil(matrices.words.shape[1] / tiling.panel)

    def cycles(tiling: Tiling, matrices: Matrices) -> float:
        numbers, sizes = zip(*widths(tiling), strict=True)
        each = fmean([_step_cycles(tiling, matrices, size) for size in sizes], numbers)
        _, blocks, steps, _ = matrices.words.shape
        reads = 1 + _REREAD * (min(sum(numbers) / len(loads), 2) - 1)
        reading = reads * hit * blocks * _block_bytes(matrices) / _MEMORY_RATE / sms
        # When memory is the limit, the last jobs still have to run after their weights arrive.
        return steps * max(reading + each / 2, math.ceil(jobs(tiling, matrices) / sms) * each)

    narrow = menu.lone if share.partial else menu.narrow
    best = min((narrow, *menu.others), key=lambda each: cycles(each, fc1) + cycles(each, fc2))

    def variant(matrices: Matrices) -> Tiling:
        rounds, is_short = jobs(best, matrices) / sms, matrices.words.shape[2] <= _SHORT_JOB
        if best is MEDIUM and is_short and rounds > 2 and not share.partial:
            return PAIRED
        return menu.lone if best is narrow and rounds <= 1 else best

    return [variant(fc1), variant(fc2)]


def _step_cycles(tiling: Tiling, matrices: Matrices, width: int) -> float:
    multiplying = tiling.panel * _menu(matrices.packing).cycles[width]
    return max(multiplying, _step_bytes(tiling, matrices, width) / _CACHE_RATE)


def _step_bytes(tiling: Tiling, matrices: Matrices, width: int) -> int:
    token_scales = 4 if matrices.packing.operand.block else 0
    return (STEP_BYTES + token_scales) * width + tiling.panel * _block_bytes(matrices)


def _block_bytes(matrices: Matrices) -> int:
    parts = (matrices.words, matrices.scales)
    return sum(part.shape[3] * part.itemsize for part in parts if part is not None)
