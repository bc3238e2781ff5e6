"""What surrounds the CPU's kernels: imports, their cache, forks, and each rank's cores."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from epmoe.cli import cores
from epmoe.kernels import cpu

needs_kernels = pytest.mark.skipif(not cpu.supported(), reason=cpu.describe())

IMPORT_CALL_AND_FORK = """
import os, signal, sys, torch, epmoe
from cases import Backend, Case

assert "llvmlite" not in sys.modules
case = Case("nvfp4_a16", H=272, I=144, biased=True)
layer, batch = case.layer(Backend("cpu", None)), case.batch(99)
torch.set_num_threads(2)
want = batch.through(layer)
case.verify(want, batch)
for _ in range(2):
    child = os.fork()
    signal.alarm(100)
    assert torch.equal(batch.through(layer), want)
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@needs_kernels
def test_importing_loads_no_llvm_and_a_fork_can_use_threads():
    paths = os.pathsep.join(str(path) for path in Path(__file__).parents[:2])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", IMPORT_CALL_AND_FORK], env=environment, check=True)


@needs_kernels
def test_a_kernel_may_be_both_launched_and_called():
    from epmoe.kernels.cpu.native.launch import Kernel

    inner, out = Kernel(lambda _, out, number: out.store(number)), torch.zeros(1, dtype=torch.int64)
    inner(1, out, 3)
    assert out == 3
    Kernel(lambda code, *given: code.call(*given))(1, inner.address(out, 0), out, 5)
    assert out == 5


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Runs a kernel as a new process would, and says whether that took the compiler."""
    from epmoe.kernels.cpu.native import compiler
    from epmoe.kernels.cpu.native.launch import Kernel

    calls, compile = [], compiler._compile
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_compile", lambda *given: calls.append(1) or compile(*given))

    def run(number=7):
        calls.clear()
        Kernel(lambda _, out: out.store(number))(1, out := torch.zeros(1, dtype=torch.int64))
        assert out == number
        return bool(calls)

    return run


@needs_kernels
def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    (path,) = (tmp_path / "cache/epmoe/cpu").iterdir()
    for damaged in (b"", path.read_bytes()[:-40]):
        path.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]
    assert [compiles(8), compiles(7)] == [True, False]


@needs_kernels
def test_kernels_run_where_no_cache_can_be_written(compiles, tmp_path):
    (tmp_path / "cache").touch()
    assert [compiles(), compiles()] == [True, True]


@needs_kernels
@pytest.mark.parametrize(
    ("level", "installed", "described"),
    [
        ("AVX2", True, "native kernels for AVX2"),
        ("DEFAULT", True, "plain torch, since torch uses neither"),
        ("SVE256", True, "plain torch, since torch uses neither"),
        ("AVX512", False, "plain torch, since llvmlite is not installed"),
    ],
)
def test_the_choice_of_kernels(monkeypatch, level, installed, described):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(cpu, "find_spec", lambda _: installed)
    monkeypatch.setattr(cpu, "supported", cpu.supported.__wrapped__)
    assert cpu.describe().startswith(described)
    assert (cpu.back_end() is cpu.plain) == described.startswith("plain")


@needs_kernels
@pytest.mark.parametrize(("granted", "name"), [(True, "AMX"), (False, "AVX-512 BF16")])
def test_amx_is_used_only_once_linux_has_granted_it(monkeypatch, granted, name):
    assert isinstance(torch.cpu._init_amx(), bool)
    features = dict.fromkeys(cpu.INSTRUCTION_SETS[0].features, True)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: granted)
    assert cpu.supported.__wrapped__()[0].name == name


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "OMP_NUM_THREADS": "1"}
ALL, HALF, REST = set(range(16)), set(range(8)), set(range(8, 16))


@pytest.mark.parametrize(
    ("environment", "own_ranks", "neighbours", "wanted"),
    [
        ({}, True, [ALL] * 3, 2),  # of the 6 that torch has
        ({}, True, [ALL] * 7, 1),
        (TORCHRUN, False, [ALL] * 2, 4),  # of 8 cores
        (TORCHRUN, False, [HALF, REST], 4),
        (TORCHRUN, False, [HALF, HALF, REST, REST], 2),
        ({}, False, [ALL] * 4, 2),
        (TORCHRUN | {"OMP_NUM_THREADS": "3"}, False, [ALL] * 2, None),
        (TORCHRUN | {"MKL_NUM_THREADS": "1"}, False, [ALL] * 2, None),
        ({"OMP_NUM_THREADS": "1"}, False, [ALL] * 2, None),
    ],
)
def test_ranks_share_the_cores_of_their_host(
    monkeypatch, environment, own_ranks, neighbours, wanted
):
    chosen = [None]
    places = [*((socket.gethostname(), each) for each in neighbours), ("elsewhere", ALL)]
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: neighbours[0])
    monkeypatch.setattr(cores, "_core", lambda cpu: cpu // 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    cores.share_cores(SimpleNamespace(gather=lambda _: places), own_ranks)
    assert chosen[-1] == wanted
