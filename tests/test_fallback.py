"""A Triton release that breaks the Hopper kernels gives the portable ones, and says so."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from cases import Backend, Case, same_bits
from processes import PEER, run_ranks

from epmoe import compute, fallback, selfcheck
from epmoe.kernels.portable import Portable

# `pytest.warns` raises the interpreter's own warnings again, as from this module.
pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array:DeprecationWarning")

CASE = Case("nvfp4_a16", H=48, I=32, E=2)
SAID = "'nvfp4_a16' gets the slower portable kernels, since the hopper kernels fail "
FAULTS = {
    "import": "ModuleNotFoundError: .*epmoe.kernels.hopper",
    "compilation": "Assertion.*no such instruction",
    "results": "give wrong results",
}


@triton.jit
def _refused(problem, unit, x, rows, total):
    tl.static_assert(problem.vectors < 0, "no such instruction")
    return total


@triton.jit
def _idle(problem, unit, x, rows, total):
    return total


def on_a_new_triton(patch, fault):
    """Any device is now a Hopper GPU. Its loop is the portable one, but for the fault."""

    class Hopper(Portable):
        name = "hopper"

        def constants(self):
            step = {"compilation": _refused, "results": _idle}.get(fault)
            return super().constants() | ({"MULTIPLY": step} if step else {})

    loop = Hopper
    if fault == "import":
        patch.setitem(sys.modules, "epmoe.kernels.hopper", None)
        loop = compute._import_hopper()
        patch.setattr(loop, "obstacle", lambda *_: None)
    patch.setitem(compute.MAIN_LOOPS, "hopper", loop)
    patch.setattr(fallback, "_faults", {})
    small = {"_ROWS": (2,), "_HIDDEN": 48, "_INTERMEDIATE": 32}
    for name, value in {"platform": lambda _: "sm_90 with Triton 9.9", **small}.items():
        patch.setattr(selfcheck, name, value)
    patch.setattr(selfcheck, "_passed", set())


@pytest.mark.parametrize("fault", FAULTS)
def test_the_portable_kernels_stand_in_unless_hopper_was_asked_for(device, monkeypatch, fault):
    on_a_new_triton(monkeypatch, fault)
    with pytest.warns(RuntimeWarning, match=f"{SAID}with Triton .*{FAULTS[fault]}"):
        layer = CASE.layer(Backend(device, None))
    assert layer.kernels == "portable"
    CASE.verify(CASE.batch(3).through(layer), CASE.batch(3))
    with pytest.raises(Exception) as raised:
        CASE.layer(Backend(device, "hopper"))
    assert fallback._summary(raised.value) in fallback._faults.values()


def test_broken_kernels_are_tried_once_and_masked_batches_fall_back_too(device, monkeypatch):
    on_a_new_triton(monkeypatch, "results")
    x, counts = CASE.batch(2).x.view(2, 1, -1).to(device), torch.ones(2, device=device).int()
    with pytest.warns(RuntimeWarning, match=SAID):
        y = CASE.experts(device).masked(x, counts)
    monkeypatch.setattr(selfcheck, "_row_errors", pytest.fail)
    with pytest.warns(RuntimeWarning, match=SAID):
        assert CASE.layer(Backend(device, None)).kernels == "portable"
    assert same_bits(y, CASE.experts(device).masked(x, counts, main_loop="portable"))


def test_running_out_of_memory_is_no_fault_of_the_kernels(device, monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError

    on_a_new_triton(monkeypatch, None)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(selfcheck, "_row_errors", exhausted)
        CASE.layer(Backend(device, None))
    assert CASE.layer(Backend(device, None)).kernels == "hopper"


def _one_rank_is_broken(setup, rank, size):
    on_a_new_triton(pytest.MonkeyPatch(), "results" if rank == 1 else None)
    shared = Case("nvfp4_a16", H=48, I=16, E=1).experts(setup.backend.device)
    with setup.group() as group, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        layer = CASE.layer(setup.backend, group, shared=shared)
        assert layer.kernels == ("portable" if rank == 1 else "hopper")
        y = CASE.batch(2, rank).through(layer)
        assert layer.kernels == layer.shared.kernels == "portable"
    assert any(SAID + ("with" if rank else "on rank 1") in str(each.message) for each in said)
    alone = CASE.layer(setup.backend._replace(main_loop="portable"), shared=shared)
    assert same_bits(y, CASE.batch(2, rank).through(alone))


@pytest.mark.parametrize("setup", PEER)
def test_if_one_rank_falls_back_all_do(setup):
    run_ranks(2, setup, _one_rank_is_broken)


def test_the_package_imports_without_gluon():
    program = """
import triton.experimental.gluon
del triton.experimental.gluon.jit
from epmoe.compute import MAIN_LOOPS
print(MAIN_LOOPS["hopper"].import_error)
"""
    command, root = [sys.executable, "-c", program], Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=200)
    assert "has no attribute 'jit'" in done.stdout, done.stderr
