"""Running a command on every rank: on those that torchrun started, or on our own."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import multiprocessing

from epmoe.cli.cores import share_cores
from epmoe.comm.ranks import CommonError, Ranks
from epmoe.errors import GroupError
from epmoe.limits import MAX_RANKS

Command = Callable[[argparse.Namespace, torch.device], int]

USAGE_ERROR = 2
_NO_HOST_MEMORY = "can't allocate memory"  # torch has an exception for this only on a GPU


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; pass a positive integer")
    return int(text)


def launch(command: Command, options: argparse.Namespace) -> int:
    """The exit status of the first rank that fails, or 0."""
    if options.device == "cuda" and not torch.cuda.is_available():
        return _complain("--device is cuda but torch finds no GPU; pass --device cpu")
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        if options.ranks not in (None, size):
            return _complain(f"--ranks is {options.ranks} but torchrun started {size}; drop it")
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        place = int(os.environ.get("LOCAL_RANK", 0)), neighbours
        return _run_rank(command, options, "env://", (int(os.environ["RANK"]), size), place)

    size = options.ranks or 1
    if size > MAX_RANKS:
        return _complain(f"--ranks is {size}; pass at most {MAX_RANKS}")
    for variable in ("GLOO", "NCCL"):  # all ranks are on this machine
        os.environ.setdefault(f"{variable}_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{Path(folder, 'store')}"
        if size == 1:
            return _run_rank(command, options, store, (0, 1), (0, 1))
        try:
            multiprocessing.spawn(_own_rank, (command, options, store, size), size)
        except multiprocessing.ProcessExitedException as error:
            return error.exit_code if error.exit_code > 0 else _complain(str(error))
        except multiprocessing.ProcessRaisedException as error:
            return _complain(str(error))
    return 0


def _own_rank(
    rank: int, command: Command, options: argparse.Namespace, store: str, size: int
) -> None:
    sys.exit(_run_rank(command, options, store, (rank, size), (rank, size)))


def _run_rank(
    command: Command,
    options: argparse.Namespace,
    store: str,
    in_world: tuple[int, int],
    on_node: tuple[int, int],
) -> int:
    """`in_world` and `on_node` are each this rank's number, and how many there are."""
    device, backend = torch.device("cpu"), "gloo"
    if options.device != "cpu" and torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", on_node[0] % gpus)
        torch.cuda.set_device(device)
        if on_node[1] <= gpus:  # NCCL refuses ranks that share a GPU
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store, rank=in_world[0], world_size=in_world[1])
    try:
        if in_world[1] > 1:
            share_cores(Ranks(None), own_ranks=store != "env://")
        try:
            status = command(options, device)
        except CommonError as error:
            status = _complain(str(error)) if on_node[0] == 0 else USAGE_ERROR
        dist.all_reduce(torch.zeros(1))  # rank 0 has printed before any rank exits
        return status
    except (ValueError, ImportError, OSError, GroupError) as error:
        return _complain(str(error))
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and _NO_HOST_MEMORY not in str(error):
            raise
        return _complain(f"out of memory; use fewer tokens or a smaller layer ({error})")
    finally:
        dist.destroy_process_group()


def _complain(message: str) -> int:
    sys.stderr.write(f"epmoe: error: {message}\n")  # in one piece, since other ranks write too
    return USAGE_ERROR
