"""Tile shapes, as a pure function of the expected work. None of them changes a result."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """How the Hopper kernel cuts its work."""

    widths: tuple[int, ...]  # tokens: each job runs at the first of these that holds its tile
    multipliers: int  # warpgroups that multiply
    blocks: int  # blocks of 64 weight rows for each of them
    steps: int  # steps of 64 columns in a stage
    registers: int  # for each thread of a multiplier
    band: int = 1  # see `problem.locate`
    programs: int = 1  # on each SM
    stagger: int = 0
    fence: int = 1
    stages: int = 0  # 0: as many as fit


HOPPER = (
    Tiling((8, 16), 1, 1, 4, 168, programs=2),
    Tiling((8, 16, 32), 2, 1, 4, 168),
    Tiling((16, 32, 48, 64), 2, 2, 2, 216),
    Tiling((32, 64, 96, 128, 144, 160), 2, 2, 1, 232, band=8),
)
PORTABLE = (16, 64)


def choose_hopper(routes: int, experts: int) -> Tiling:
    rows = routes / max(experts, 1)
    return HOPPER[0 if routes <= 16 else 1 if rows <= 16 else 2 if rows <= 48 else 3]


def choose_portable(routes: int, experts: int) -> int:
    return PORTABLE[routes > 16 * experts]
