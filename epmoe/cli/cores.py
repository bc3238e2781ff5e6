"""Sharing a host's cores among the ranks that run on it."""

import os
import socket
from pathlib import Path

import torch

from epmoe.comm.ranks import Ranks


def share_cores(ranks: Ranks, own_ranks: bool) -> None:
    """Set torch's number of threads, which the CPU's kernels use too. Collective.

    A number that the user has set is each rank's under a launcher, and is divided among ranks
    that we start. torchrun sets OMP_NUM_THREADS to 1 by itself, so that value says nothing there.
    """
    host, usable = socket.gethostname(), os.sched_getaffinity(0)
    places = ranks.gather((host, usable))
    sharers = sum(other == host and bool(theirs & usable) for other, theirs in places)
    threads = torch.get_num_threads()
    if not own_ranks:
        unset = (None, "1") if "TORCHELASTIC_RUN_ID" in os.environ else (None,)
        if os.environ.get("OMP_NUM_THREADS") not in unset or "MKL_NUM_THREADS" in os.environ:
            return
        threads = len(set(map(_core, usable)))
    torch.set_num_threads(max(1, threads // sharers))


def _core(cpu: int) -> str:
    """The hardware threads of one core share its vector units, so they count once."""
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return path.read_text() if path.exists() else str(cpu)
