"""A router's projection. Each logit is summed in one order, whatever the batch."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from epmoe.errors import in_memory
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel, jobs, threads_for

_BAND = 16  # tokens in a job, which stay in the cache while a few experts meet them all


@Kernel
def _project(code: Code, x: Pointer, weight: Pointer, epilogue: Any, sizes: Any) -> None:
    (bias, scale, out), (tokens, experts, hidden, threads) = epilogue, sizes
    side = 4 if code.machine.wide else 2  # of a square of sums in registers
    panels, bands = (experts + (side - 1)) // side, (tokens + (_BAND - 1)) // _BAND
    for job in jobs(code, bands * panels, threads):
        band = job // panels * _BAND
        for first in code.range(band, (band + _BAND).at_most(tokens), side):
            # At an edge, the last token or expert is repeated.
            rows = [(first + at).at_most(tokens - 1) for at in range(side)]
            ids = [(job % panels * side + at).at_most(experts - 1) for at in range(side)]
            sums = [Variable(code.real(0, LANES)) for _ in range(side * side)]
            for column in code.range(0, hidden, LANES):
                left = [codec.load_floats(x + row * hidden + column) for row in rows]
                right = [codec.load_floats(weight + id * hidden + column) for id in ids]
                for own, (a, b) in zip(sums, product(left, right), strict=True):
                    own.set(a.fma(b, own.get()))
            for own, (row, id) in zip(sums, product(rows, ids), strict=True):
                logit = _sum_of_lanes(own.get()) * scale
                if bias is not None:
                    logit += codec.load_floats(bias + id, 1)
                out[row * experts + id] = logit


def _sum_of_lanes(vector: Value) -> Value:
    while (half := vector.lanes // 2) > 1:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector.reduce("fadd", vector.code.real(0))


def project(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if missing := -x.shape[1] % LANES:
        x, weight = (pad(each, (0, missing)) for each in (x, weight))
    tokens, (experts, hidden) = len(x), weight.shape
    out = x.new_empty(tokens, experts, dtype=torch.float32)
    threads = threads_for(tokens * experts * hidden // LANES)
    sizes = tokens, experts, hidden, threads
    *factors, bias = (t if t is None else in_memory(t.contiguous()) for t in (x, weight, bias))
    _project(threads, *factors, (bias, float(scale), out), sizes)
    return out
