"""Why a group stopped, in one 64-bit word that kernels can write and every rank can read."""

from enum import IntEnum

import triton
import triton.language as tl

PHASES = ("dispatch", "combine")


class Cause(IntEnum):
    LATE = 1
    OUT_OF_STEP = 2  # the detail is the culprit's layer
    TOO_MANY_TOKENS = 3  # the detail is their number
    REFUSED = 4
    CUT_OFF = 5  # the culprit is the rank that noticed


@triton.jit
def word(cause: tl.tensor, phase: tl.tensor, culprit: tl.tensor, detail: tl.tensor) -> tl.tensor:
    return culprit << 8 | detail << 20 | phase << 4 | cause


def encode(cause: Cause, culprit: int, detail: int = 0) -> int:
    """A failure that the host found."""
    return int(word.fn(cause, 0, culprit, detail))


def describe(failure: int, max_tokens: int, timeout: float) -> str:
    cause, phase = Cause(failure & 15), PHASES[failure >> 4 & 15]
    culprit, detail = failure >> 8 & 0xFFF, failure >> 20
    what = {
        Cause.LATE: f"did not reach {phase} within {timeout:g} s",
        Cause.OUT_OF_STEP: (
            f"was in {phase} of layer {detail} while others were in another layer; every rank "
            "must call every layer in the same order, with zero tokens if it has none"
        ),
        Cause.TOO_MANY_TOKENS: (
            f"was given {detail} tokens to {phase} but max_tokens is {max_tokens}"
        ),
        Cause.REFUSED: "stopped on an error of its own",
        Cause.CUT_OFF: "saw a collective fail, so another rank is dead or late",
    }[cause]
    return f"rank {culprit} {what}. The group is aborted: close it and build a new one"
