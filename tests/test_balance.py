"""The planner. Its plans are judged by `loads_of`, which shares no code with it."""

import itertools
import random
import time
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epmoe.comm.balance import TOLERANCE, balance

E, K, SLOTS = 256, 8, [34] * 8  # 16 spare
IN_ORDER = [[*range(32 * rank, 32 * rank + 32), 32 * rank, 32 * rank + 1] for rank in range(8)]


def loads_of(load, placement):
    replicas = Counter(itertools.chain(*placement))
    return [sum(float(load[id]) / replicas[id] for id in ids) for ids in placement]


def imbalance(load, placement):
    loads = loads_of(load, placement)
    return max(loads) * len(loads) / sum(loads)


def arrivals(old, new):
    return sum(len(set(after) - set(before)) for before, after in zip(old, new, strict=True))


def assert_complete(placement, experts, slots):
    assert [len(ids) for ids in placement] == slots
    assert set(itertools.chain(*placement)) == set(range(experts))


def zipf(experts=E, shuffle=None):
    load = 1 / torch.arange(1, experts + 1, dtype=torch.float64)
    if shuffle is None:
        return load
    return load[torch.randperm(experts, generator=torch.Generator().manual_seed(shuffle))]


def sample(weights, seed, tokens=4096):
    """The counts when each token draws K distinct experts."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.multinomial(weights.expand(tokens, -1), K, generator=generator)
    return ids.flatten().bincount(minlength=len(weights))


@pytest.mark.parametrize("shuffle", [None, 0, 1])
def test_zipf_loads(shuffle):
    load = zipf(shuffle=shuffle)
    plan = balance(load, SLOTS)
    assert_complete(plan, E, SLOTS)
    assert imbalance(load, plan) <= 1.01 and imbalance(load, IN_ORDER) > 1.5
    assert all(len(set(ids)) == len(ids) for ids in plan)


@pytest.mark.parametrize("current", [None, IN_ORDER], ids=["new", "repaired"])
@pytest.mark.parametrize("shuffle", [None, 0, 1])
def test_zipf_routing_planned_on_one_sample_and_judged_on_others(shuffle, current):
    seen, *unseen = (sample(zipf(shuffle=shuffle), seed) for seed in range(4))
    plan = balance(seen, SLOTS, current)
    assert imbalance(seen, plan) <= 1.025
    assert max(imbalance(load, plan) for load in unseen) <= 1.10


@pytest.mark.parametrize(
    ("load", "slots", "peak"),
    [
        ([5], [1], 5),
        ([6], [1, 0, 1, 1], 2),
        ([8, 1, 1, 2, 4], [4, 1], 8),  # the hot expert goes where nothing else fits
        ([3, 3, 2, 2, 2, 0], [3, 3], 6),
        ([4, 4, 0], [2, 2], 4),  # a replica of the idle expert is the only one that does no harm
        ([1, 1], [3, 1], 1),
        ([1e308, 1e308, 1e308, 0], [2, 1, 1], 1e308),
    ],
)
def test_known_optima(load, slots, peak):
    assert max(loads_of(load, balance(load, slots))) == pytest.approx(peak)


def test_small_plans_are_near_the_optimum():
    rng, ratios = random.Random(0), []
    for _ in range(40):
        slots = rng.choice([[3, 3], [2, 2, 2], [1, 2, 3], [4, 2]])
        load = [rng.expovariate(1) for _ in range(rng.randint(4, 6))]
        bounds = list(itertools.pairwise([0, *itertools.accumulate(slots)]))
        spares = itertools.combinations_with_replacement(range(len(load)), 6 - len(load))
        orders = {o for s in spares for o in itertools.permutations([*range(len(load)), *s])}
        best = min(max(loads_of(load, [order[a:b] for a, b in bounds])) for order in orders)
        ratios.append(max(loads_of(load, balance(load, slots))) / best)
    assert max(ratios) <= 1.10 and sum(ratios) / len(ratios) <= 1.01


def test_no_load_spreads_replicas_or_moves_nothing():
    plan = balance(torch.zeros(6), [4, 4, 4])
    assert all(len(set(ids)) == 4 for ids in plan)
    assert Counter(itertools.chain(*plan)) == dict.fromkeys(range(6), 2)
    assert balance([0, 0, 0], [2, 2], [[2, 2], [1, 0]]) == [[2, 2], [1, 0]]


def test_noise_moves_nothing():
    first, second = (sample(zipf(shuffle=0), seed, tokens=32768) for seed in range(2))
    plan = balance(first, SLOTS)
    assert balance(second, SLOTS, plan) == plan != balance(second, SLOTS)


@pytest.mark.parametrize(("changed", "most"), [(1, 24), (E, 64)])
def test_new_hot_experts_move_few(changed, most):
    old, load = balance(zipf(), SLOTS), zipf(shuffle=0)
    if changed == 1:
        load = zipf()
        load[200] = 1
    new = balance(load, SLOTS, old)
    assert imbalance(load, new) <= 1.025 < imbalance(load, old)
    assert arrivals(old, new) <= most < arrivals(old, balance(load, SLOTS))


@pytest.mark.parametrize(("slots", "bound"), [([18] * 256, 1.05), ([2048] * 2, 1.03)])
def test_the_largest_problem_is_quick(slots, bound):
    old, load = balance(zipf(4096), slots), zipf(4096, shuffle=0)
    start = time.process_time()
    new = balance(load, slots, old)
    assert time.process_time() - start < 3  # it takes under 1 s on an idle core
    assert_complete(new, 4096, slots)
    assert imbalance(load, new) <= bound


@st.composite
def problems(draw):
    """A load, slots, and some complete placement."""
    slots = draw(st.lists(st.integers(0, 7), min_size=1, max_size=6).filter(any))
    experts = sum(slots) - draw(st.integers(0, sum(slots) - 1))
    value = st.integers(0, 20) | st.floats(1e-6, 1e9)
    load = draw(st.lists(value, min_size=experts, max_size=experts))
    spares = [draw(st.integers(0, experts - 1)) for _ in range(sum(slots) - experts)]
    ids = iter(draw(st.permutations([*range(experts), *spares])))
    return load, slots, [list(itertools.islice(ids, size)) for size in slots]


@settings(max_examples=100)
@given(problems())
def test_plans_are_complete_and_depend_only_on_proportions(problem):
    load, slots, _ = problem
    plan = balance(load, slots)
    assert_complete(plan, len(load), slots)
    assert balance(4 * torch.tensor(load, dtype=torch.float64), tuple(slots)) == plan


@settings(max_examples=100)
@given(problems())
def test_a_repair_is_good_keeps_slots_and_is_final(problem):
    load, slots, old = problem
    new, fresh = balance(load, slots, old), balance(load, slots)
    assert_complete(new, len(load), slots)
    peak = max(loads_of(load, new))
    assert peak <= max(loads_of(load, old))
    assert peak <= max(loads_of(load, fresh)) * TOLERANCE * (1 + 1e-12)
    for before, after in zip(old, new, strict=True):
        in_place = Counter(a for a, b in zip(before, after, strict=True) if a == b)
        assert in_place == Counter(before) & Counter(after)
    assert balance(load, slots, new) == new
    assert balance(load, slots, fresh) == fresh


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, -1], [2]), r"load\[1\] is -1"),
        (([torch.nan], [2]), r"load\[0\] is nan"),
        ((torch.tensor([1, torch.inf]), [2]), r"load\[1\] is inf"),
        (([], [2]), r"load has shape \[0\]"),
        ((torch.ones(2, 2), [4]), r"load has shape \[2, 2\]"),
        ((["hot"], [1]), "load is not a list of numbers"),
        (([1, 1, 1], [1, 1]), "got 2 slots for 3 experts"),
        (([1], []), "the number of ranks in slots is 0"),
        (([1], [2, -1]), r"slots\[1\] is -1"),
        (([1], [1.5]), r"slots\[0\] is 1.5"),
        (([1, 1], [1, 1], [[0, 1], []]), r"current has \[2, 0\] experts .* slots is \[1, 1\]"),
        (([1, 1], [1, 1], [[0], [2]]), r"an id in current\[1\] is 2"),
        (([1, 1], [1, 1], [[0], [0]]), "expert 1 is on no rank of current"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        balance(*arguments)
