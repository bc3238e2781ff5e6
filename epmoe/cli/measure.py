"""Checking a layer's answers, and then timing it."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe import reference
from epmoe.cli import timing, workload
from epmoe.cli.workload import Dense, Shape
from epmoe.selfcheck import is_acceptable

_CHECKED_ROWS = 64  # of each call

Row = dict[str, Any]
Layer = Callable[..., Tensor]  # takes a `workload.batch`


class Trial(NamedTuple):
    """Calls that have run once, each with its own tokens."""

    calls: timing.Calls
    errors: Tensor  # of rows of every call: the median of a single token would be its own error
    experts_hit: float  # by a call

    def microseconds(self) -> float:
        return 1e6 * timing.seconds(self.calls, self.errors.device)


def try_out(
    layers: Sequence[Layer], stored: reference.DenseExperts, shape: Shape, tokens: int
) -> Trial:
    """`layers` are equal, and hold the weights `stored`."""
    calls, samples, hit = [], [], []
    for layer in workload.in_turn(list(layers), tokens):
        given = workload.batch(tokens, shape, stored.up.device)
        calls.append(partial(layer, **given))
        samples.append([part[:_CHECKED_ROWS] for part in (calls[-1](), *given.values())])
        hit.append(len(given["topk_ids"].unique()))
    got, x, ids, weights = (torch.cat(parts) for parts in zip(*samples, strict=True))
    errors = reference.row_errors(got, reference.moe(x, ids, weights, stored))
    return Trial(calls, errors, statistics.mean(hit))


def measure_family(
    dense: Dense, shape: Shape, family: str, counts: list[int], main_loop: str | None = None
) -> Iterator[Row]:
    """A row for each token count. A wrong answer gets no time."""
    layers = workload.build(dense, family, shape.K, main_loop)
    experts = layers[0].experts
    stored = reference.DenseExperts(*experts.dequantize(as_multiplied=True), family)
    for tokens in counts:
        trial = try_out(layers, stored, shape, tokens)
        ok = is_acceptable(trial.errors, experts.family)
        yield {
            "shape": str(shape),
            "family": family,
            "kernels": layers[0].kernels,
            "tokens": tokens,
            "ok": ok,
            "bytes": round(trial.experts_hit * workload.expert_bytes(experts)),
            "flops": 6 * tokens * shape.K * shape.H * shape.I,
            "epmoe_us": trial.microseconds() if ok else None,
        }
