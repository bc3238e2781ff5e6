"""`kernels.finalize.finalize` as a kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from epmoe.formats import Norm
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel, jobs, threads_for
from epmoe.kernels.cpu.native.plan import load_slot, with_sizes
from epmoe.kernels.cpu.native.rows import gains, inverse_rms
from epmoe.kernels.routes import INVALID, Routes
from epmoe.limits import MAX_TOP_K

_SLOTS = MAX_TOP_K + 1  # an unfinalized shared expert has one too


@Kernel
def _finalize(
    code: Code,
    terms: tuple[Pointer, Pointer, Pointer | None],
    routes: tuple[Any, ...],
    bad_id: Pointer | None,
    norm: Any,
    out: tuple[Pointer, Value],
    sizes: tuple[Value, ...],
    indexed: bool,
) -> None:
    (rows, weights, shared), (ids, padding, *_) = terms, routes
    tokens, hidden, top_k, threads = sizes
    # Of a token's routes that lead somewhere: the row's start, its weight, and its norm's factor.
    starts = code.array(_SLOTS, torch.int64)
    shares, factors = (code.array(_SLOTS, torch.float32) for _ in range(2))
    for token in jobs(code, tokens, threads):
        live, first = Variable(code.integer(0)), Variable(code.real(0))
        for k in code.range(0, top_k):
            route, slot = token * top_k + k, load_slot(routes, token, k)
            with code.when(slot.equals(INVALID.value)):
                if bad_id is not None:
                    with code.when(first.get().equals(0)):
                        bad_id[0] = ids[route]
                first.set(math.nan)
            with code.when(slot >= 0):
                at, start = live.get(), (slot if indexed else route) * hidden
                starts[at], shares[at] = start, codec.load_floats(weights + route, 1)
                if norm is not None:
                    factors[at] = inverse_rms(rows + start, hidden, norm, gain_first=True)
                live.set(at + 1)
        for column in code.range(0, hidden, LANES):
            total = Variable(first.get().spread())
            for at in code.range(0, live.get()):
                values = codec.load_floats(rows + (starts[at] + column))
                if norm is not None:
                    values = values * gains(norm, column) * factors[at]
                total.set(total.get() + values * shares[at])
            result = total.get()
            if shared is not None:
                values = codec.load_floats(shared + (token * hidden + column))
                result += values if padding is None else values.where(padding[token].equals(0), 0)
            result = result.where(codec.is_finite(result), math.nan)
            codec.store_floats(out[0] + (token * out[1] + column), result)


def finalize(
    rows: Tensor,
    routes: Routes,
    weights: Tensor,
    shared: Tensor | None,
    bad_id: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    indexed: bool,
) -> None:
    (tokens, hidden), top_k = out.shape, weights.shape[1]
    threads = threads_for(tokens * hidden * top_k)
    if tokens:
        terms, sizes = (rows, weights, shared), (tokens, hidden, top_k, threads)
        target = out, out.stride(0)
        _finalize(threads, terms, with_sizes(routes), bad_id, norm, target, sizes, indexed)
