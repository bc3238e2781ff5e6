"""Timing under CUDA-graph replay, and the GPU's own limits."""

import statistics
from collections.abc import Callable, Sequence

import torch
import triton


def graph_seconds(calls: Sequence[Callable[[], object]], budget: float = 0.05) -> float:
    """The median time of one call, over about `budget` seconds of replays of them all."""
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()

    def replays(count: int) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for mark in marks:  # the first replay is not timed, and lets the host run ahead
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [marks[i].elapsed_time(marks[i + 1]) / 1e3 for i in range(count)]

    count = min(max(int(budget / replays(1)[0]), 5), 200)
    return statistics.median(replays(count)) / len(calls)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written each second, by the quicker of torch's two ways to copy."""
    source, sink = torch.randn(2, 4, 2**25, device="cuda")
    pairs = list(zip(source, sink, strict=True))
    copies = [lambda a=a, b=b: b.copy_(a) for a, b in pairs]
    kernels = [lambda a=a, b=b: torch.neg(a, out=b) for a, b in pairs]
    return 2 * source[0].nbytes / min(graph_seconds(copies), graph_seconds(kernels))


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
