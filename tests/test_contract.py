"""The guarantees of docs/api.md as properties of any shape, family, routing, ranks and placement.

Ranks are threads on the CPU back end, or streams of a GPU.
"""

import math
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from cases import (
    CALIBRATED,
    KINDS,
    Backend,
    Batch,
    Case,
    assert_rows_close,
    no_compiling,
    same_bits,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from processes import run_without_the_interpreter
from streams import StreamWorld, ThreadWorld

import epmoe
from epmoe.formats import FAMILIES
from epmoe.kernels import cpu

HOST = Backend(torch.device("cpu"), None)
ROUTINGS = ("uniform", "zipf", "one expert", "mostly none")


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


class Job(NamedTuple):
    case: Case
    counts: list[int]  # the tokens of each rank
    routing: str = "uniform"
    placement: list[list[int]] | None = None
    transport: str = "collective"

    @property
    def max_tokens(self):
        return max(*self.counts, 1)

    def batches(self, seed=0):
        """Every token has an expert in its first slot."""
        batches = [self.case.batch(n, 300 * seed + rank) for rank, n in enumerate(self.counts)]
        for _, ids, weights in batches:
            if self.routing == "zipf":
                ids.copy_(self.case.E ** (weights - 0.1) - 1)
            elif self.routing == "one expert":
                ids.fill_(self.case.seed % self.case.E)
            elif self.routing == "mostly none":
                ids[:, 1:][weights[:, 1:] > 0.3] = -1
        return batches

    def start(self, backend=HOST, **options):
        kind = StreamWorld if backend.device.type == "cuda" else ThreadWorld
        world = kind(len(self.counts), self.max_tokens, self.transport, placement=self.placement)
        layers = [self.case.layer(backend, group, **options) for group in world.groups]
        return world, layers


def step(world, layers, batches, paddings=None):
    return world.together(
        lambda rank: batches[rank].through(layers[rank], is_padding=paddings and paddings[rank])
    )


WIDTHS = st.integers(1, 13).map(lambda n: 16 * n)
EXPERTS, TOP_K, RANKS = st.integers(1, 12), st.integers(1, 8), st.integers(1, 5)


@st.composite
def jobs(
    draw,
    widths=WIDTHS,
    experts=EXPERTS,
    top_k=TOP_K,
    ranks=RANKS,
    transports=("collective", "padded"),
):
    kind, size = draw(st.sampled_from(KINDS)), draw(ranks)
    case = Case(kind, *map(draw, (widths, widths, experts, top_k, st.integers(0, 999))))
    counts = [draw(st.sampled_from([5, 0, 1, 2, 17, 40])) for _ in range(size)]
    placement = None
    if draw(st.booleans()):  # any rank may get any number of experts, and replicas of some
        chance, placement = draw(st.randoms(use_true_random=True)), [[] for _ in range(size)]
        for id in chance.sample(range(case.E), case.E) + chance.choices(range(case.E), k=size):
            chance.choice(placement).append(id)
    routing, transport = (draw(st.sampled_from(each)) for each in (ROUTINGS, transports))
    return Job(case, counts, routing, placement, transport)


def some(batch, chance):
    return torch.tensor([chance.random() < 0.3 for _ in batch.x], dtype=torch.bool)


def assert_same(job, got, want):
    if got.is_cuda or cpu.supported():
        assert same_bits(got, want)
    else:  # plain torch's order of sums depends on the batch
        assert_rows_close(got, want, job.case.family)


chances = st.randoms(use_true_random=True)


@given(jobs(), chances)
def test_every_row_is_right_at_any_magnitude(job, chance):
    batches = job.batches()
    for batch in batches if job.case.kind not in CALIBRATED else ():
        batch.x[some(batch, chance)] *= chance.choice((1e-6, 1e6))
    for y, batch in zip(step(*job.start(), batches), batches, strict=True):
        job.case.verify(y, batch)


@given(jobs(), chances)
def test_bits_depend_on_neither_batch_ranks_placement_nor_transport(job, chance):
    batches = job.batches()
    got, pooled = (
        torch.cat(step(*job.start(), batches)),
        Batch(*map(torch.cat, zip(*batches, strict=True))),
    )
    order, alone = chance.sample(range(len(got)), len(got)), job.case.layer(HOST)
    for rows in (order, order[:1]):
        assert_same(job, pooled.rows(rows).through(alone), got[rows])


@given(jobs(), chances)
def test_non_finite_tokens_padding_and_stale_bytes_reach_no_other_token(job, chance):
    (world, layers), batches = job.start(poison=True), job.batches()
    clean = step(*job.start(), batches)
    spoiled, paddings = ([some(batch, chance) for batch in batches] for _ in range(2))
    for (x, ids, weights), bad, padding in zip(batches, spoiled, paddings, strict=True):
        x[bad, chance.randrange(job.case.H)] = chance.choice((math.nan, math.inf, -math.inf))
        x[padding], ids[padding], weights[padding] = math.nan, 2**30, math.inf
    outputs = step(world, layers, batches, paddings)
    for y, want, bad, padding in zip(outputs, clean, spoiled, paddings, strict=True):
        assert y[bad & ~padding].isnan().all() and (y[padding] == 0).all()
        assert_same(job, y[~bad & ~padding], want[~bad & ~padding])
    world.check()


@given(jobs(), chances, st.sampled_from([0, 1, 2**31, 2**32, 2**62]), st.booleans())
def test_minus_one_adds_nothing_and_other_ids_out_of_range_are_reported(job, chance, by, below):
    """2^32 would be a valid id if it were narrowed before it is tested."""
    (world, layers), batches = job.start(), [b._replace(ids=b.ids.long()) for b in job.batches()]
    clean, wrong = step(world, layers, batches), -max(by, 2) if below else max(by, job.case.E)
    spoiled = [some(batch, chance) for batch in batches]
    for (_, ids, weights), bad in zip(batches, spoiled, strict=True):
        weights[ids == -1] = math.nan
        ids[bad, chance.randrange(job.case.K)] = wrong
    outputs = step(world, layers, batches)
    for y, want, bad, layer in zip(outputs, clean, spoiled, layers, strict=True):
        assert y[bad].isnan().all()
        assert_same(job, y[~bad], want[~bad])
        if bad.any():
            with pytest.raises(ValueError, match=f"expert id {wrong},"):
                layer.check()
    world.check()


@given(jobs())
def test_every_route_is_served_when_all_ranks_are_full(job):
    job = job._replace(counts=[job.max_tokens] * len(job.counts))
    (world, layers), batches = job.start(), job.batches()
    for y, batch in zip(step(world, layers, batches), batches, strict=True):
        job.case.verify(y, batch)
    ids = torch.cat([batch.ids[batch.ids >= 0] for batch in batches])
    for load in world.together(lambda rank: layers[rank].expert_load()):
        assert torch.equal(load, ids.bincount(minlength=job.case.E))


@given(jobs(ranks=st.integers(2, 5)), chances, st.sampled_from(["overfull", "misshapen", "stray"]))
def test_one_ranks_mistake_ends_every_rank_without_an_answer(job, chance, mistake):
    (world, layers), batches = job.start(), job.batches()
    others, culprit = [job.case.layer(HOST, g) for g in world.groups], chance.randrange(len(layers))
    step(world, layers, batches)  # leaves answers that could be given again
    own_error, message = None, f"rank {culprit} "
    if mistake == "overfull":
        batches[culprit] = job.case.batch(job.max_tokens + 1)
        own_error = f"got {job.max_tokens + 1} tokens but max_tokens is {job.max_tokens}"
    elif mistake == "misshapen":
        batches[culprit], own_error = Case(H=job.case.H + 16).batch(1), "x has shape"
    else:
        layers[culprit], message = others[culprit], "in another layer"

    def fails(rank):
        refuses = rank == culprit and own_error
        with pytest.raises(ValueError if refuses else epmoe.GroupError, match=refuses or message):
            assert batches[rank].through(layers[rank]).isnan().all()
            layers[rank].check()
        with pytest.raises(epmoe.GroupError, match=message):
            job.case.batch(1).through(layers[rank])

    world.together(fails)


@pytest.mark.skipif(not cpu.supported(), reason=cpu.describe())
@settings(max_examples=10)
@given(jobs(), st.lists(st.integers(0, 40), min_size=2, max_size=2))
def test_no_token_count_needs_another_of_the_cpus_kernels(job, counts):
    from epmoe.kernels.cpu.native.launch import Kernel

    job, used, variant = job._replace(counts=[40] * len(job.counts)), set(), Kernel._variant

    def recorded(kernel, traits, *others):
        used.add((kernel, *traits))
        return variant(kernel, traits, *others)

    world, layers = job.start()
    with patch.object(Kernel, "_variant", recorded):
        step(world, layers, job._replace(routing="uniform").batches())
        first = set(used)
        for tokens in counts:
            step(world, layers, [batch.rows(slice(1, tokens)) for batch in job.batches()])
    assert used == first and first


@pytest.mark.interpreter
def test_no_token_count_needs_another_of_an_absent_gpus_kernels():
    run_without_the_interpreter("-m", "offline_token_counts")


@pytest.mark.gpu
@settings(max_examples=12)
@given(jobs(st.just(48), top_k=st.sampled_from([2, 8]), transports=("peer", "nvshmem")))
def test_a_step_is_captured_without_compiling_and_replays_any_routing(device, job):
    """Capturing fails if anything waits for the device."""
    gpu = Backend(device, None)
    (world, layers), alone = job.start(gpu, plan=16), job.case.layer(gpu, plan=16)
    static = [batch.to(device) for batch in job.batches()]
    world.warmup()
    with no_compiling(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = world.each(lambda rank: static[rank].through(layers[rank]))
    for seed, routing in enumerate(ROUTINGS):
        for targets, batch in zip(static, job._replace(routing=routing).batches(seed), strict=True):
            for target, source in zip(targets, batch, strict=True):
                target.copy_(source)
        graph.replay()
        assert all(map(same_bits, outputs, [batch.through(alone) for batch in static]))
    world.check()


@settings(max_examples=4)
@given(
    jobs(st.sampled_from([16, 48]), st.integers(13, 100), st.integers(9, 32), st.integers(6, 12))
)
@example(Job(Case("bf16", H=16, I=16, E=40, K=3), [1, 0, 2, 0] * 16))
def test_many_experts_slots_and_ranks(job):
    batches = job.batches()
    for y, batch in zip(step(*job.start(), batches), batches, strict=True):
        job.case.verify(y, batch)


@given(st.sampled_from(KINDS), WIDTHS, WIDTHS, st.integers(1, 3))
def test_a_layer_holds_its_weights_packed_and_once(device, kind, H, I, E):
    """Beyond a checkpoint's codes it takes scales, and padding to blocks of at most 128 x 128."""
    case = Case(kind, H, I, E)
    experts = case.experts(device)
    layer, bits = epmoe.MoE(experts, E, 2), FAMILIES[case.family].weights.bits
    every = (experts.fc1, experts.fc2, layer._compute.fc1, layer._compute.fc2)
    held = {
        each.data_ptr(): each.nbytes for matrices in every for each in matrices.tensors.values()
    }
    padded = 3 * E * math.ceil(H / 128) * math.ceil(I / 128) * 128**2
    assert 3 * E * H * I * bits / 8 <= sum(held.values()) <= 1.15 * padded * bits / 8
