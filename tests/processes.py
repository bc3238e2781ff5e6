"""Ranks as real processes on loopback, with each transport and heap that this machine has."""

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import interpreter
import pytest
import torch
import torch.distributed as dist
import triton
from cases import Backend
from network import with_puts

import epmoe
from epmoe.comm.heaps import Heap
from epmoe.kernels import ptx


def host_heap(ranks, size, device):
    """Shared host memory, so that the interpreter can run the peer transport's own kernels."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"\xff" * size)  # NaN in every format
        file.flush()
        paths = ranks.gather(file.name)
        views = [torch.from_file(path, shared=True, size=size, dtype=torch.uint8) for path in paths]
        ranks.gather(None)
    return Heap(views)


class Setup(NamedTuple):
    transport: str
    heap: object = "torch"
    kernels: str = "gpu"  # or "interpreter", or "torch"
    process_group: str = "gloo"
    node_size: int | None = None

    @property
    def backend(self):
        return Backend(torch.device("cuda:0" if self.kernels == "gpu" else "cpu"), None)

    def group(self, max_tokens=40, **options):
        heap = with_puts(host_heap, self.node_size) if self.heap == "host puts" else self.heap
        options = {
            "transport": self.transport,
            "heap": heap,
            "node_size": self.node_size,
            **options,
        }
        return epmoe.ExpertGroup(max_tokens=max_tokens, **options)


_no_nvshmem = pytest.mark.skipif(not importlib.util.find_spec("nvshmem"), reason="needs nvshmem4py")
CPU = pytest.param(Setup("auto", kernels="torch"), id="collective-cpu")
PEER = [
    pytest.param(
        Setup("peer", host_heap, "interpreter"), id="peer-host", marks=pytest.mark.interpreter
    ),
    pytest.param(Setup("peer"), id="peer-torch", marks=pytest.mark.gpu),
]
PADDED = pytest.param(Setup("padded", kernels="torch"), id="padded-cpu")
PUTS = [
    pytest.param(
        Setup("nvshmem", "host puts", "interpreter", node_size=1),
        id="puts-host",
        marks=pytest.mark.interpreter,
    ),
    pytest.param(
        Setup("nvshmem", node_size=1), id="puts-nvshmem", marks=[pytest.mark.gpu, _no_nvshmem]
    ),
]
NCCL = [
    pytest.param(Setup(name, process_group="nccl"), id=f"{name}-nccl", marks=pytest.mark.gpu)
    for name in ("collective", "padded")
]
OTHERS = [
    pytest.param(Setup("peer", "nvshmem"), id="peer-nvshmem", marks=[pytest.mark.gpu, _no_nvshmem]),
    pytest.param(Setup("collective"), id="collective-gloo", marks=pytest.mark.gpu),
    *NCCL,
    *PUTS,
    PADDED,
    pytest.param(
        Setup("collective", kernels="interpreter"),
        id="collective-kernels",
        marks=pytest.mark.interpreter,
    ),
]


def _rank_main(folder, rank, size, setup, function, arguments):
    os.environ.update(
        NCCL_HOSTID=f"rank{rank}",  # NCCL lets ranks share a GPU if they seem to be on two hosts
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo",
        NVSHMEM_REMOTE_TRANSPORT="none",
    )
    warnings.filterwarnings("ignore", module="triton")
    torch.set_num_threads(1)
    triton.knobs.runtime.interpret = setup.kernels == "interpreter"
    interpreter.quicken()
    try:
        if setup.kernels == "gpu":
            torch.cuda.set_device(0)
        dist.init_process_group(
            setup.process_group, f"file://{folder}/store", timedelta(seconds=240), size, rank
        )
        function(setup, rank, size, *arguments)
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def _quick_context():
    """Forks from a process that has imported torch already. CUDA does not survive that."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["epmoe", "epmoe.kernels.cpu.native", "pytest"])
    # The server defines the kernels once for all tests, whatever this one has set.
    with patch.dict(os.environ, TRITON_INTERPRET=str(int(ptx.INTERPRETED.value))):
        forkserver.ensure_running()
    return context


def run_ranks(size, setup, function, *arguments, killed=None):
    """Call `function(setup, rank, size, *arguments)` in each of `size` processes."""
    context = multiprocessing.get_context("spawn") if setup.kernels == "gpu" else _quick_context()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=_rank_main, args=(folder, rank, size, setup, function, arguments)
            )
            for rank in range(size)
        ]
        # A GPU has hardware queues for only a few processes that take the most.
        with patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="2"):
            for process in ranks:
                process.start()
        deadline = time.monotonic() + 300
        others = [process for rank, process in enumerate(ranks) if rank != killed]
        while time.monotonic() < deadline and not any(process.exitcode for process in others):
            if not any(process.is_alive() for process in ranks):
                break
            time.sleep(0.05)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
        errors = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        expected = [-signal.SIGKILL if rank == killed else 0 for rank in range(size)]
        assert codes == expected, f"exit codes {codes}\n{errors}"


def run_without_the_interpreter(*arguments, **environment):
    """Run Python with these arguments in a new process, which can import the tests' modules."""
    paths = os.pathsep.join([*map(str, Path(__file__).parents[:2]), *sys.path])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths, **environment}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)
