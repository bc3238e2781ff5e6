"""Ranks as threads of one process, or as its streams, which run side by side on one GPU."""

import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch
from network import with_puts

import epmoe
from epmoe.comm.heaps import Heap
from epmoe.comm.ranks import Ranks


class ThreadRanks(Ranks):
    """Collectives between threads. The peer transport needs them only for warm-up."""

    groups_joined = 0

    def __init__(self, rank, values, barrier, identity):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier
        self.identity = identity

    @classmethod
    def among(cls, identities):
        shared = [None] * len(identities), threading.Barrier(len(identities), timeout=300)
        return [cls(rank, *shared, identity) for rank, identity in enumerate(identities)]

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def exchange(self, result, rows, received, sent):
        """Threads share the default stream, so copies follow the kernels that made their rows."""
        result.copy_(torch.cat([runs[self.rank] for runs in self.gather(rows.split(sent))]))
        return lambda: None


def tensor_heap(ranks, size, device):
    return Heap(ranks.gather(torch.full((size,), 0xFF, dtype=torch.uint8, device=device)))


def lone_peer_group(max_tokens, heap=tensor_heap):
    """One rank that pushes to itself and waits for itself. It needs no process group."""
    (alone,) = ThreadRanks.among([0])
    return epmoe.ExpertGroup(alone, max_tokens, transport="peer", heap=heap)


class ThreadWorld:
    """On a CPU it takes the collective transports only."""

    def __init__(self, size, max_tokens, transport="peer", split=1, **options):
        puts = transport == "nvshmem"
        heap = with_puts(tensor_heap, options.setdefault("node_size", 1)) if puts else tensor_heap
        options = {"transport": transport, "heap": heap, "timeout": 10, **options}
        ranks = ThreadRanks.among(range(size))
        runs = [range(first, first + split) for first in range(0, size, split)]
        teams = [member for run in runs for member in ThreadRanks.among(run)]
        self._ranks = ranks
        self.groups = self.together(
            lambda r: epmoe.ExpertGroup(ranks[r], max_tokens, split_over=teams[r], **options)
        )

    def together(self, call):
        """`call(rank)` in a thread for each rank, for what is collective on the host."""
        with ThreadPoolExecutor(len(self._ranks)) as pool:
            calls = [pool.submit(call, rank) for rank in range(len(self._ranks))]
            done, waiting = wait(calls, return_when=FIRST_EXCEPTION)
            if waiting and wait(waiting, timeout=5).not_done:  # for the one that failed
                self._ranks[0]._barrier.abort()
            for first in done:
                first.result()
            return [each.result() for each in calls]

    def warmup(self):
        self.together(lambda rank: self.groups[rank].warmup())

    def check(self):
        for group in self.groups:
            group.check()


class StreamWorld(ThreadWorld):
    def __init__(self, size, *arguments, **options):
        super().__init__(size, *arguments, **options)
        self.streams = [torch.cuda.Stream() for _ in range(size)]

    def each(self, call):
        """`call(rank)` on each rank's stream, forked from and joined to the current one."""
        current, results = torch.cuda.current_stream(), []
        for stream in self.streams:
            stream.wait_stream(current)
        for rank, stream in enumerate(self.streams):
            with torch.cuda.stream(stream):
                results.append(call(rank))
        for stream in self.streams:
            current.wait_stream(stream)
        return results
