"""The signal and wait between ranks that map each other's heaps. No wait lasts for ever.

A step has two barriers. Past the first, every peer's tokens and routes are in this rank's inbox,
and every peer has summed its returns of the step before, so they may be overwritten. Past the
second, every peer's results are in this rank's returns, and every peer is done with its inbox.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.comm import failure as failures
from epmoe.formats.tensors import Allocator
from epmoe.kernels import ptx
from epmoe.kernels.launch import Kernel
from epmoe.staging.row import moved

EPOCHS = tl.constexpr(1 << 15)  # a peer is never more than one barrier away, so this may wrap
MAX_LAYERS = (1 << 16) - 1  # the number after the last stands for closing
_LATE = tl.constexpr(int(failures.Cause.LATE))
_OUT_OF_STEP = tl.constexpr(int(failures.Cause.OUT_OF_STEP))


class Control(NamedTuple):
    """The start of each heap. Peers write the first two."""

    signals: Tensor  # int64 [2, R], by phase and sender: epoch << 48 | layer << 32 | tokens
    abort: Tensor  # int64 [1]: some rank's failure
    failure: Tensor  # int64 [1]: this rank's verdict, which only the barrier changes
    epoch: Tensor  # int64 [1]: barriers passed. It lives here so that graphs can be replayed
    starts: Tensor  # int32 [lanes + 1]: see `Segments`

    @classmethod
    def allocate(cls, size: int, empty: Allocator) -> "Control":
        words = [empty(shape, torch.int64) for shape in ((2, size), (1,), (1,), (1,))]
        return cls._make([*words, empty((triton.next_power_of_2(size) + 1,), torch.int32)])


@triton.jit
def _wait(
    control: Control,
    peer: tl.tensor,
    phase: tl.tensor,
    mine: tl.tensor,
    timeout: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Every peer's signal and 0, or why there will be none."""
    deadline = ptx.nanoseconds() + timeout
    seen = tl.zeros(peer.shape, tl.int64)
    failure = tl.zeros((), tl.int64)
    late = tl.zeros((), tl.int32)
    while (late < SIZE) & (failure == 0):
        # Read before the signals: a rank that fails after its signal does not spoil this step.
        failure = tl.load(control.abort, volatile=True)
        expired = ptx.nanoseconds() > deadline
        seen = ptx.load_acquire(control.signals + phase * SIZE + peer)
        late = tl.min(tl.where(seen >> 48 == mine >> 48, SIZE, peer))
        if (failure == 0) & expired:
            failure = failures.word(_LATE, phase, late, 0).to(tl.int64)
    if late == SIZE:
        stray = tl.min(tl.where(seen >> 32 == mine >> 32, SIZE, peer))
        layer = tl.max(tl.where(peer == stray, seen >> 32 & 0xFFFF, 0))
        failure = tl.where(stray == SIZE, 0, failures.word(_OUT_OF_STEP, phase, stray, layer))
    return seen, failure


@triton.jit(do_not_specialize=["rank", "phase", "layer", "tokens", "timeout", "refusal"])
def _barrier_kernel(
    control: Control,
    peers: tl.tensor,
    host_word: tl.tensor,
    rank: tl.int32,
    phase: tl.int32,
    layer: tl.int64,
    tokens: tl.int64,
    timeout: tl.int64,
    refusal: tl.int64,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One warp. The kernel before it has ended, so the signal follows all of its stores."""
    lane = tl.arange(0, LANES)
    peer = tl.minimum(lane, SIZE - 1)
    distance = tl.load(peers + peer)
    ptx.wait_for_previous_kernel()
    seen = tl.zeros((LANES,), tl.int64)
    failure = tl.load(control.failure)
    if failure == 0:
        failure += refusal
        if failure == 0:
            epoch = (tl.load(control.epoch) + 1) % EPOCHS
            mine = epoch << 48 | layer.to(tl.int64) << 32 | tokens
            ptx.store_release(moved(control.signals + phase * SIZE + rank, distance), mine + seen)
            seen, failure = _wait(control, peer, phase, mine, timeout, SIZE)
            tl.store(control.epoch, epoch)
        if failure != 0:
            tl.store(moved(control.abort, distance), failure)
            tl.store(control.failure, failure)
            tl.store(host_word, failure)
    # After a failure there are no rows, so the experts store nothing in any peer.
    counts = tl.where((lane < SIZE) & (failure == 0), seen.to(tl.int32), 0)
    tl.store(control.starts + 1 + lane, tl.cumsum(counts, 0))
    # Only now: kernels that started early would hold the SMs that a rank on this GPU needs.
    ptx.release_next_kernel()


class Barrier:
    def __init__(self, control: Control, peers: Tensor, rank: int, timeout: float) -> None:
        """`control` is zero on all ranks. `peers` has the distance in bytes to each rank's heap."""
        self.control, self.peers = control, peers
        # The host reads this word without waiting for the device.
        self.host_word = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=peers.is_cuda)
        self._rank, self._timeout = rank, int(timeout * 1e9)
        self._kernel = Kernel(
            _barrier_kernel, SIZE=len(peers), LANES=len(control.starts) - 1, num_warps=1
        )

    def __call__(self, phase: int, layer: int, tokens: int, refusal: int = 0) -> None:
        """Signal and wait; or, given a failure word as `refusal`, abort every rank with it."""
        arguments = (self._rank, phase, layer, tokens, self._timeout, refusal)
        self._kernel((1,), self.control, self.peers, self.host_word, *arguments)
