"""The Hopper kernels' own source on a model of the GPU, in which any part may be late."""

import pytest
import torch
from cases import Batch, Case, same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.errors import InterpreterError

from epmoe import compute
from epmoe.formats import FAMILIES
from epmoe.kernels.hopper import Hopper, decoding, direct, loader, multiplier, ring, tilings
from epmoe.kernels.main_loop import Share

pytestmark = pytest.mark.interpreter

# One family for each main loop, and for each kind of operand that it takes.
LOOPS = ["nvfp4_a16", "nvfp4_a8", "bf16", "fp8", "fp8_block"]


def tilings_of(family):
    return tilings.every(Hopper.packing(FAMILIES[family]), Share(3, False))


def force(patch, tiling, sms, stages=None):
    fitted = tilings.fitted
    patch.setattr(Hopper, "choose", lambda *_: [Hopper(tiling)] * 2)
    patch.setattr(compute, "processors", lambda _: sms)
    if stages:  # so that short jobs go round the ring
        patch.setattr(tilings, "fitted", lambda *each: fitted(*each)._replace(stages=stages))


def batch_of(case, rows):
    """So many rows for each expert."""
    ids = torch.repeat_interleave(torch.tensor(rows, dtype=torch.int32))[:, None]
    x, _, weights = case.batch(len(ids))
    return Batch(x, ids, weights)


@pytest.mark.parametrize(
    ("family", "tiling"),
    [
        pytest.param(family, tiling, id=f"{family}-{i}")
        for family in LOOPS
        for i, tiling in enumerate(tilings_of(family))
    ],
)
def test_every_width_of_every_tiling(hopper, monkeypatch, family, tiling):
    force(monkeypatch, tiling, sms=1)
    case = Case(family, H=144, I=48, E=len(tiling.widths), K=1)
    batch = batch_of(case, [width - 3 for width in tiling.widths])
    case.verify(batch.through(case.layer(hopper, poison=True)), batch)


@pytest.mark.parametrize("kind", ["nvfp4", "calibrated", "fp8_static", "mxfp8", "mxfp4"])
def test_the_other_formats(hopper, kind):
    case = Case(kind, H=80, I=48, E=2, activation="swigluoai", biased=True)
    batch = case.batch(5)
    case.verify(batch.through(case.layer(hopper, poison=True)), batch)


@settings(max_examples=12)
@given(data=st.data(), family=st.sampled_from(["bf16", "fp8_block", "nvfp4_a8"]))
def test_each_job_is_done_once_whoever_is_free_first(hopper, data, family):
    rows = data.draw(st.lists(st.integers(0, 70), min_size=1, max_size=3))
    case = Case(family, H=16 * data.draw(st.integers(1, 17)), I=16, E=len(rows), K=1)
    tiling = data.draw(st.sampled_from(tilings_of(family)))
    sms, stages = data.draw(st.integers(1, 4)), data.draw(st.integers(2, 4))
    batch, done, run_job = batch_of(case, rows), [], multiplier._run_job

    def counted(problem, stages, job, *rest):
        done.append((rest[-2].early, rest[-1], *map(int, job)))
        run_job(problem, stages, job, *rest)

    with pytest.MonkeyPatch.context() as patch:
        force(patch, tiling, sms, stages)
        patch.setattr(multiplier, "_run_job", counted)
        case.verify(batch.through(case.layer(hopper, poison=True)), batch)
    assert len(done) == len(set(done))


def test_a_launch_without_jobs_ends_and_the_next_counts_from_zero(hopper, monkeypatch):
    force(monkeypatch, tilings_of("bf16")[0], sms=1)
    case = Case("bf16", H=144, I=48, E=3)
    layer, batch = case.layer(hopper), case.batch(9)
    x, ids, weights = batch.x, batch.ids.clone(), batch.weights
    prepared = layer.prepare(x, topk_ids=ids, topk_weights=weights)
    want = prepared.launch().clone()
    case.verify(want, batch)
    ids.fill_(-1)
    assert not prepared.launch().any()
    ids.copy_(batch.ids)
    assert same_bits(prepared.launch(), want)


def _without_waiting(function):
    def mutant(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ring.mbarrier, "wait", lambda *_: patch.undo())
            return function(*arguments)

    return mutant


MUTATIONS = {
    "the loader overwrites a stage": (loader, "_start_weights", _without_waiting),
    "the loader overwrites a job": (loader, "announce", _without_waiting),
    "a multiplier takes a stale job": (multiplier, "announced", _without_waiting),
    "a stage is never released": (direct, "release", lambda _: lambda *_: None),
    "a stage is released twice": (decoding, "release", lambda f: lambda *x: (f(*x), f(*x))),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_model_notices_a_broken_protocol(hopper, monkeypatch, name):
    module, function, mutate = MUTATIONS[name]
    family = "nvfp4_a8" if module is decoding else "bf16"
    force(monkeypatch, tilings_of(family)[-1], sms=1, stages=2)
    monkeypatch.setattr(module, function, mutate(getattr(module, function)))
    case = Case(family, H=272, I=16, E=4, K=1)
    layer, batch = case.layer(hopper, poison=True), batch_of(case, [3] * 4)
    with pytest.raises(InterpreterError, match=r"too many arrivals|wait for ever|overwritten"):
        for _ in range(10):
            batch.through(layer)
