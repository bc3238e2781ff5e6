"""The peer transport at full speed, with ranks as streams of one GPU."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from cases import KINDS, Backend, Case, columns, same_bits
from probes import Probe
from streams import StreamWorld

import epmoe
from epmoe.kernels import ptx
from epmoe.kernels.launch import processors

pytestmark = pytest.mark.gpu
TWO_NODES = {"transport": "nvshmem", "node_size": 2}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_same_bits_on_any_number_of_ranks(device, kind, size):
    case, gpu = Case(kind, H=1040, I=720, E=24, K=4), Backend(device, None)
    alone, world = case.layer(gpu), StreamWorld(size, max_tokens=300)
    layers = [case.layer(gpu, group) for group in world.groups]
    case.verify(case.batch(9).through(alone), case.batch(9))
    world.warmup()

    uneven = [case.batch((130, 0, 1, 300, 0, 17)[rank % 6], rank) for rank in range(size)]
    crowded = [case.batch(300, rank) for rank in range(size)]
    for batch in crowded:
        batch.ids[:] = 5
    for batches in (uneven, crowded, [case.batch(2, rank) for rank in range(size)]):
        batches = [batch.to(device) for batch in batches]
        want = [batch.through(alone) for batch in batches]

        def step(rank, batches=batches):
            return batches[rank].through(layers[rank])

        assert all(map(same_bits, world.each(step), want))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = world.each(step)
        for _ in range(3):
            for y in got:
                y.zero_()
            graph.replay()
            assert all(map(same_bits, got, want))
    world.check()


@pytest.mark.parametrize("options", [{}, TWO_NODES], ids=["peer", "two nodes"])
def test_many_steps_with_delays_and_no_host_synchronization(device, options):
    """Two layers share the heap, and the epoch wraps six times."""
    cases, gpu = [Case("nvfp4", 272, 144, 24, 4), Case("nvfp4_a16")], Backend(device, None)
    world, chance, steps = StreamWorld(4, max_tokens=64, **options), random.Random(0), 100_000
    layers = [[case.layer(gpu, group) for group in world.groups] for case in cases]
    tally, keep = torch.zeros(4, 2, dtype=torch.int64, device=device), []
    world.warmup()

    def captured(case, layer, rank, tokens):
        batch = case.batch(tokens, rank).to(device)
        keep.append((batch, want := batch.through(alone[case.kind]).view(torch.int16)))

        def count(y):
            tally[rank, 0] += 1
            tally[rank, 1] += (y.view(torch.int16) != want).sum()

        count(want + 1)  # loading a kernel waits for the device, so do it while no rank waits
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count(batch.through(layer))
        return graph

    alone, counts = {case.kind: case.layer(gpu) for case in cases}, (0, 1, 2, 17, 40, 64)
    graphs = [
        [[captured(case, layer, rank, n) for n in counts] for rank, layer in enumerate(each)]
        for case, each in zip(cases, layers, strict=True)
    ]
    assert tally.all()
    tally.zero_()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for _ in range(steps):
        for stream, choices in zip(world.streams, chance.choice(graphs), strict=True):
            with torch.cuda.stream(stream):
                if chance.random() < 0.05:
                    torch.cuda._sleep(chance.choice([10**3, 10**4, 10**5, 10**6]))
                chance.choice(choices).replay()
    world.check()
    assert tally.tolist() == [[steps, 0]] * 4


@pytest.mark.parametrize("options", [{}, TWO_NODES], ids=["peer", "two nodes"])
def test_a_graph_of_two_lanes_survives_moves_and_updates(device, options):
    case, gpu = Case("calibrated", 272, 144, 24, 4), Backend(device, None)
    start = epmoe.balance(torch.ones(24), [7] * 4)
    world, alone = StreamWorld(4, 300, lanes=2, placement=start, **options), case.layer(gpu)
    layers = [case.layer(gpu, group) for group in world.groups]
    batches = [[case.batch(n, rank).to(device) for n in (300, rank)] for rank in range(4)]
    for first, _ in batches:
        first.ids[:, 0] = 3
    world.warmup()

    def step(rank):
        handles = [
            layers[rank].dispatch(x, topk_ids=ids, topk_weights=weights, lane=lane)
            for lane, (x, ids, weights) in enumerate(batches[rank])
        ]
        for handle in handles:
            handle.run_experts()
        return [layers[rank].combine(handle) for handle in handles]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = [y for each in world.each(step) for y in each]

    def check(reference):
        for y in got:
            y.zero_()
        graph.replay()
        assert all(map(same_bits, got, [b.through(reference) for each in batches for b in each]))

    check(alone)
    world.together(lambda rank: layers[rank].rebalance())
    assert sum(ids.count(3) for ids in layers[0].placement) > 1
    check(alone)
    other = replace(case, seed=1)
    for layer in layers:
        layer.update_experts(other.experts(device, layer.held))
    check(other.layer(gpu))
    world.check()


@pytest.mark.parametrize("options", [{}, TWO_NODES], ids=["peer", "two nodes"])
def test_split_experts(device, options):
    case, world = Case("bf16", 1040, 768, 8, 4), StreamWorld(4, 200, split=2, **options)

    def layer(group):
        ids, part = list(group.local_experts(8)), group.local_columns(768, "bf16")
        gate, up, down = (whole[ids].to(device) for whole in case.tensors[:3])
        parts = (gate[:, part], up[:, part], down[..., part])
        return epmoe.MoE(epmoe.Experts.from_dense(*parts, "bf16"), 8, 4, group=group)

    layers, batches = list(map(layer, world.groups)), [case.batch(n) for n in (200, 0, 1, 33)]
    moved = [batch.to(device) for batch in batches]
    world.warmup()
    for y, batch in zip(world.each(lambda r: moved[r].through(layers[r])), batches, strict=True):
        case.verify(y, batch)
    world.check()


@pytest.mark.parametrize("kind", KINDS)
def test_graphs_of_several_sizes_and_eager_calls_in_any_order(device, kind):
    """Each call takes new rows of one pool, so a token is seen alone and in 4096, on both ranks."""
    case, gpu, chance = Case(kind, H=48, I=16, E=8, K=8), Backend(device, None), random.Random(0)
    world, pool = StreamWorld(2, max_tokens=4096), case.batch(4096).to(device)
    layers = [case.layer(gpu, group, plan=16) for group in world.groups]
    want = pool.through(case.layer(gpu, plan=16))
    world.warmup()

    def captured(layer, tokens):
        static = pool.rows(torch.arange(tokens))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = static.through(layer)
        return static, lambda: graph.replay() or y

    def prepared(rank):
        tokens = chance.choice(list(graphs[rank]))
        rows = slice(first := chance.randrange(4096 - tokens), first + tokens)
        if chance.random() < 0.3:
            return rows, partial(pool.rows(rows).through, layers[rank])
        static, replay = graphs[rank][tokens]
        for target, source in zip(static, pool.rows(rows), strict=True):
            target.copy_(source)
        return rows, replay

    graphs = [{n: captured(layer, n) for n in (1, 2, 8, 128)} for layer in layers]
    assert all(same_bits(y, want) for y in world.each(lambda rank: pool.through(layers[rank])))
    canaries = [torch.full((2**n,), 7, device=device) for n in range(4, 22)]
    for _ in range(101):
        rows, calls = zip(*map(prepared, range(2)), strict=True)
        outputs = world.each(lambda rank, calls=calls: calls[rank]())
        assert all(same_bits(y, want[each]) for y, each in zip(outputs, rows, strict=True))
    assert all((canary == 7).all() for canary in canaries)
    world.check()


@pytest.mark.parametrize("kind", ["nvfp4", "bf16"])
def test_large_batches_of_one_rank_are_never_mixed_with_the_step_before(device, kind):
    probe, gpu, world = Probe(kind, H=7168), Backend(device, None), StreamWorld(4, max_tokens=1024)
    layers = [probe.layer(gpu, group, plan=256) for group in world.groups]
    routes = [[(-1, -1) if rank else (0, 1)] * 1024 for rank in range(4)]
    batches = [probe.tokens([1] * 1024, ids, (1.0, 1.0)).to(device) for ids in routes]
    v, tally = batches[0].x[:, -1:], torch.zeros(2, dtype=torch.int64, device=device)
    world.warmup()

    def count(busy, *idle):
        tally[0] += 1
        tally[1] += (busy != 3 * v).any() + sum(y.any() for y in idle)
        v.copy_(torch.where(v == 4, 1, 2 * v))

    count(*(batch.x for batch in batches))  # its kernels are loaded while no rank waits
    assert tally.all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count(*world.each(lambda rank: batches[rank].through(layers[rank])))
    tally.zero_()
    for _ in range(10_000):
        graph.replay()
    world.check()
    assert tally.tolist() == [10_000, 0]


@triton.jit
def _hold_an_sm(words, patience):
    """Stays until word 0 is set. If it gives up first, it sets word 1."""
    start, released = ptx.nanoseconds(), tl.load(words, volatile=True)
    while (released == 0) & (ptx.nanoseconds() - start < patience):
        released = tl.load(words, volatile=True)
    tl.store(words + 1, 1, released == 0)


@pytest.mark.parametrize("programs", [None, 1, 2])
def test_a_step_ends_while_another_stream_holds_half_of_the_sms(device, programs):
    probe, world, sms = Probe("nvfp4"), StreamWorld(2, max_tokens=2), processors(device)
    options = {"plan": 16, "reserved_sms": sms - programs if programs else 0}
    layers = [probe.layer(Backend(device, None), group, **options) for group in world.groups]
    batch, words = probe.tokens().to(device), torch.zeros(2, dtype=torch.int32, device=device)
    other = torch.cuda.Stream()
    world.warmup()
    for released in (1, 0):  # the first round loads every kernel, which waits for the device
        words.copy_(torch.tensor([released, 0]))
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            _hold_an_sm[(sms // 2,)](words, 5 * 10**9, num_warps=32)
        outputs = world.each(lambda rank: batch.through(layers[rank]))
        words[:1].fill_(1)
        world.check()
    assert [columns(y) for y in outputs] == [[1.5, 7.5]] * 2
    assert words.tolist() == [1, 0]
