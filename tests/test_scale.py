"""Large sizes and long lives: offsets past 2^31, memory that grows with T, and leaks.

A GPU runs them in full, within 20 GB. The CPU runs them shrunken.
"""

import ctypes
import fcntl
import gc
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch
from cases import KINDS, Backend, Case, same_bits
from processes import CPU, PADDED, PEER, run_ranks
from streams import lone_peer_group, tensor_heap

import epmoe
from epmoe import reference

PERIOD = 7  # of repeated tokens. It is odd, so an offset that wraps finds another token
# One for each way in which a GEMM reads its weights and tokens.
PATHS = [("nvfp4", None), ("nvfp4_a8", None), ("fp8_block", None), ("nvfp4", "portable")]


class Scale(NamedTuple):
    device: torch.device
    far: int  # the offset to pass, in elements
    wide: int  # H or I


@pytest.fixture(params=["shrunken", pytest.param("full", marks=pytest.mark.gpu)])
def scale(request, device, monkeypatch, tmp_path_factory):
    if request.param == "shrunken":
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        yield Scale(torch.device("cpu"), 2**14, 144)
        return
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers take turns
        yield Scale(device, 2**31, 8192)
        gc.collect()
        torch.cuda.empty_cache()


def assert_far_rows(case, backend, far_tokens, grouped=False):
    """A few tokens, repeated until a whole period of them lies past `far_tokens`."""
    few, repeats = case.batch(PERIOD), far_tokens // PERIOD + 2
    few.ids.abs_()  # every route takes a row
    want = few.through(case.layer(backend, plan=16))
    # Only a rough check of the near rows: with 16 channels, one tipped code is a large error.
    assert reference.row_errors(want.cpu(), reference.moe(*few, case.dense)).median() < 0.1
    many = few.to(backend.device).rows(torch.arange(repeats * PERIOD) % PERIOD)
    with lone_peer_group(len(many.x)) if grouped else nullcontext() as group:
        layer = case.layer(backend, group, plan=16, poison=True)
        y = many.through(layer, out=many.x)
        layer.check()
    # The extremes over all repeats need no large temporary, and keep a NaN.
    for extreme in y.view(repeats, PERIOD, case.H).aminmax(dim=0):
        assert torch.equal(extreme, want)


@pytest.mark.parametrize(("kind", "main_loop"), PATHS)
@pytest.mark.parametrize("rows", ["tokens", "middle", "returns"])
def test_rows_at_far_offsets(scale, rows, kind, main_loop):
    H, I = (16, scale.wide) if rows == "middle" else (scale.wide, 16)
    case = Case(kind, H, I, E=3, K=1 if rows == "tokens" else 8)
    assert_far_rows(case, Backend(scale.device, main_loop), scale.far // scale.wide // case.K)


def test_rows_at_far_offsets_of_a_heap(scale, monkeypatch):
    if scale.device.type == "cpu":
        if torch.cuda.is_available():
            pytest.skip("runs only without a GPU")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        scale = scale._replace(far=0, wide=16)
    case = Case("nvfp4_a16", scale.wide, 16, E=3, K=1)
    assert_far_rows(case, Backend(scale.device, None), scale.far // scale.wide, grouped=True)


@pytest.mark.parametrize(("kind", "main_loop"), PATHS)
def test_weights_at_far_offsets(scale, kind, main_loop):
    """Copies of one expert fill 2^31 words of FC1. After them comes the only other one."""
    case = Case(kind, scale.wide, scale.wide // 256 * 16 or 16, E=2, K=2)
    two, batch = case.experts(scale.device), case.batch(9)
    slots = [0] * -(-scale.far // two.fc1.words[0].numel()) + [1]
    many = replace(
        two, fc1=two.fc1.select(slots), fc2=two.fc2.select(slots), moved=two.moved[slots]
    )
    near, far = (epmoe.MoE(e, e.count, 2, main_loop=main_loop, plan=16) for e in (two, many))
    want = batch.through(near)
    assert want.isfinite().all() and want.any(1).all() and (batch.ids == 1).any()
    ids = batch.ids.where(batch.ids != 1, many.count - 1)
    assert same_bits(batch._replace(ids=ids).through(far), want)


def test_three_tokens_that_lie_2_to_the_30_elements_apart(backend):
    """On a CPU too, since only the pages that are touched take memory."""
    case, apart = Case(), (2**30, 1)
    layer, batch = case.layer(backend, plan=16), case.batch(3).to(backend.device)
    x = torch.empty_strided(batch.x.shape, apart, dtype=batch.x.dtype, device=backend.device)
    batch._replace(x=x.copy_(batch.x)).through(layer, out=x)
    case.verify(x, batch.to("cpu"))


def bytes_taken(layer, batch):
    """By one call: at its peak on a GPU, and in all on a CPU."""
    batch.through(layer)
    if batch.x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        batch.through(layer)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        batch.through(layer)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


@pytest.mark.parametrize(("kind", "main_loop"), PATHS[:3])
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(scale, kind, main_loop):
    case, tokens = Case(kind, scale.wide, 16, E=3, K=8), scale.wide // 4
    layer = case.layer(Backend(scale.device, main_loop), plan=16)
    few = case.batch(PERIOD).to(scale.device)
    usual, tenfold = (
        bytes_taken(layer, few.rows(torch.arange(n * tokens) % PERIOD)) for n in (1, 10)
    )
    assert usual < tenfold <= 10 * usual


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("node_size", [None, 8])
def test_ten_times_max_tokens_take_at_most_ten_times_the_heap_and_scratch(kind, node_size):
    case = Case(kind)
    options = {"ranks": 16, "node_size": node_size, "calibrated": case.token_scale is not None}
    for tokens in (1, 128, 4096):
        usual, tenfold = (
            epmoe.memory_needed(case.family, 7168, 2048, 256, 8, max_tokens=n * tokens, **options)
            for n in (1, 10)
        )
        assert all(a < b <= 10 * a for a, b in zip(usual, tenfold, strict=True))


def test_a_heap_grows_with_neither_the_experts_nor_the_layers(device):
    """An inbox has a row for each token of each rank, and the returns one for each own route."""
    sizes = {"ranks": 16, "max_tokens": 2048}
    few, many = (epmoe.memory_needed("bf16", 5120, 1536, E, 8, **sizes).heap for E in (16, 448))
    assert few == many == pytest.approx((320 + 160) * 2**20, rel=0.01)

    provider = Mock(wraps=tensor_heap, __name__="heap")
    experts = Case("bf16", H=16, I=16, E=2).experts(device)
    with lone_peer_group(8, provider) as group:
        layers = [epmoe.MoE(experts, 2, 2, group=group, plan=16) for _ in range(60)]
        group.warmup()
        assert layers[-1].placement == [[0, 1]]
    needed = epmoe.memory_needed("bf16", 16, 16, 2, 2, ranks=1, max_tokens=8)
    assert [call.args[1] for call in provider.call_args_list] == [needed.heap]


def is_mapped(address):
    """Asked of the driver: torch's allocator does not count a symmetric heap, and the GPU's free
    memory changes with what other processes do."""
    memory_type, answer = 2, ctypes.c_uint64()
    query = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    return query(ctypes.byref(answer), memory_type, ctypes.c_uint64(address)) == 0


def holdings(device, heaps):
    """What this process has: Python objects by type, and its other resources by name."""
    gc.collect()
    held = Counter(type(each).__qualname__ for each in gc.get_objects())
    held["file descriptors"] = len(os.listdir("/proc/self/fd"))
    held["threads"] = len(os.listdir("/proc/self/task"))
    if device.type == "cuda":
        torch.cuda.synchronize()
        held["device bytes"] = torch.cuda.memory_allocated()
        held["pinned words"] = torch.cuda.host_memory_stats()["allocated_bytes.current"] // 8
        held["mapped heaps"] = sum(map(is_mapped, heaps))
    return dict(held)


def _cycles(setup, rank, size, cycles):
    # This layer has the fewest kinds of call, each of which every warm-up goes through.
    case, device, heaps = Case("bf16", H=16, I=16, E=1, K=2), setup.backend.device, set()
    experts, batch, outputs = case.experts(device), case.batch(1).to(device), set()

    def cycle():
        with setup.group(max_tokens=1) as group:
            y = batch.through(epmoe.MoE(experts, case.E, case.K, group=group, plan=16))
            outputs.add(tuple(y[0].tolist()))
            if y.is_cuda:
                heaps.add(address := group._fabric._heap.views[rank].data_ptr())
                assert is_mapped(address)

    def after(count):
        for _ in range(count):
            cycle()
        return holdings(device, heaps)

    cycle()
    gc.freeze()  # what is there by now need not be counted, nor searched by each collection
    start, middle, end = after(1), after(cycles // 2), after(cycles // 2)
    # A leak goes on growing. A cache fills once.
    grown = {n: min(middle.get(n, 0) - start.get(n, 0), end[n] - middle.get(n, 0)) for n in end}
    assert not (leaks := {name: n for name, n in grown.items() if n > cycles // 4}), leaks
    case.verify(torch.tensor(list(outputs)), batch.to("cpu"))


@pytest.mark.parametrize(
    ("setup", "cycles"),
    [
        pytest.param(*setup.values, cycles, id=setup.id, marks=setup.marks)
        for setup, cycles in ((CPU, 50), (PADDED, 50), (PEER[0], 6), (PEER[1], 1000))
    ],
)
def test_building_and_closing_a_group_leaks_nothing(setup, cycles):
    run_ranks(1, setup, _cycles, cycles)
