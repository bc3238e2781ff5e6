"""The peer transport at full speed, with ranks as streams of one GPU."""

import random

import pytest
import torch
from cases import KINDS, Backend, Case, same_bits
from streams import StreamWorld

pytestmark = pytest.mark.gpu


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


def test_many_steps_with_delays_and_no_host_synchronization(device):
    cases, gpu = [Case("nvfp4", 1040, 720, 24, 4), Case("nvfp4_a16")], Backend(device, None)
    world, chance = StreamWorld(4, max_tokens=64), random.Random(0)
    layers = [[case.layer(gpu, group) for group in world.groups] for case in cases]
    batches = [[case.batch(n).to(device) for n in (0, 1, 17, 64)] for case in cases]
    want = [
        [b.through(case.layer(gpu)) for b in each]
        for case, each in zip(cases, batches, strict=True)
    ]
    world.warmup()
    torch.cuda._sleep(1)  # loading a kernel waits for the device, so do it while no rank waits

    results = []
    for step in range(400):
        for rank, stream in enumerate(world.streams):
            which = chance.randrange(4)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(chance.choice([0, 0, 0, 10**4, 10**6]))
                y = batches[step % 2][which].through(layers[step % 2][rank])
            results.append((y, want[step % 2][which]))
    world.check()
    assert all(same_bits(*pair) for pair in results)
