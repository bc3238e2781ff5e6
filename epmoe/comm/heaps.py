"""Symmetric heaps: equally many bytes on every rank, each mapped into all the others."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epmoe.comm.ranks import Ranks


@dataclass(frozen=True)
class Heap:
    views: list[Tensor]  # uint8: each rank's memory, as this rank reaches it
    release: Callable[[], None] | None = None  # collective; None if dropping the views suffices


HeapProvider = Callable[[Ranks, int, torch.device], Heap]


def torch_heap(ranks: Ranks, size: int, device: torch.device) -> Heap:
    from torch._C._distributed_c10d import _SymmetricMemory
    from torch.distributed import _symmetric_memory

    # torch refuses ranks that share a GPU unless it is told that they mean to.
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    # Not `_symmetric_memory.empty`, whose pool would hand the heap of a failed group, which a
    # stalled peer may still write to, to the next one.
    memory = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
    handle = _symmetric_memory.rendezvous(memory, ranks.process_group)
    views = [handle.get_buffer(rank, (size,), torch.uint8) for rank in range(ranks.size)]
    views[ranks.rank] = memory
    return Heap(views)


def nvshmem_heap(ranks: Ranks, size: int, device: torch.device) -> Heap:
    """Starts NVSHMEM on these ranks, unless the process has done so already."""
    try:
        import nvshmem.core as nvshmem
        from cuda.core import Device
    except ImportError as error:
        raise ImportError(
            f"heap='nvshmem' needs nvshmem4py ({error}); install epmoe's extra 'nvshmem', "
            "or pass heap='torch'"
        ) from error

    if not _nvshmem_is_running():
        gpu = Device(device.index)
        gpu.set_current()
        uid = ranks.gather(nvshmem.get_unique_id() if ranks.rank == 0 else None)[0]
        nvshmem.init(gpu, uid, ranks.rank, ranks.size, initializer_method="uid")
        _NVSHMEM_HEAPS.started_here = True
    if nvshmem.n_pes() != ranks.size:
        raise ValueError(
            f"NVSHMEM runs on {nvshmem.n_pes()} ranks in this process but the group has "
            f"{ranks.size}; pass heap='torch'"
        )
    pes = ranks.gather(nvshmem.my_pe())
    memory = nvshmem.tensor((size,), dtype=torch.uint8, except_on_del=False)
    views = [memory if pe == nvshmem.my_pe() else nvshmem.get_peer_tensor(memory, pe) for pe in pes]
    _NVSHMEM_HEAPS.open += 1

    def release() -> None:
        nvshmem.free_tensor(memory)
        _NVSHMEM_HEAPS.open -= 1
        if _NVSHMEM_HEAPS.started_here and not _NVSHMEM_HEAPS.open:
            nvshmem.finalize()
            _NVSHMEM_HEAPS.started_here = False

    return Heap(views, release)


@dataclass
class _NvshmemUse:
    """NVSHMEM is one for the whole process: the last of our heaps ends it, if we started it."""

    started_here: bool = False
    open: int = 0


_NVSHMEM_HEAPS = _NvshmemUse()


def _nvshmem_is_running() -> bool:
    from nvshmem.core._internal_tracking import InternalInitStatus, _is_initialized

    return bool(_is_initialized["status"] == InternalInitStatus.INITIALIZED)


HEAPS: dict[str, HeapProvider] = {"torch": torch_heap, "nvshmem": nvshmem_heap}
