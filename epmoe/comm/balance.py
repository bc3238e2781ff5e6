"""The planner: from each expert's load to a placement whose busiest rank has little to do.

The problem is NP-hard, so this is a heuristic. Spare slots go to the hottest experts, replicas
are dealt out from the heaviest down, and then the busiest rank swaps while that helps.

Every rank must reach the same plan. So sorts are stable, sums have a fixed order, and searches
are bounded by steps, never by time.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epmoe.comm.placement import check_ids
from epmoe.errors import check_integer
from epmoe.limits import MAX_EXPERTS, MAX_RANKS

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

TOLERANCE = 1.02  # a placement this close to a new plan is not worth moving weights for
_REPAIRED = 1.01  # a repair goes further, or noise in the counts would soon call for the next
_EVEN = 1.001  # the search ends this close to the mean
_SWAPS_PER_RANK = 4
_TRIAL_SLOTS = 4096  # other replica counts are tried until this many slots have been dealt


def balance(
    load: Tensor | Sequence[float],
    slots: Sequence[int],
    current: Sequence[Sequence[int]] | None = None,
) -> list[list[int]]:
    """The id for each slot of each rank, given each expert's routes [E] and each rank's slots.

    Every expert is held, and spare slots hold replicas, which share their expert's routes evenly.
    Given the `current` placement, few experts move, and those that stay keep their slots. It is
    returned unchanged if its busiest rank is within `TOLERANCE` of a new plan's.
    """
    routes = _checked_load(load)
    sizes = _checked_slots(slots, len(routes))
    held = None if current is None else _checked_placement("current", current, len(routes))
    if held is not None and list(map(len, held)) != sizes.tolist():
        raise ValueError(
            f"current has {list(map(len, held))} experts on its ranks but slots is "
            f"{sizes.tolist()}; name the expert in every slot"
        )
    if not routes.any():
        return held or _plan(np.ones_like(routes), sizes).placement()
    routes = routes / routes.max()  # so that no sum overflows
    plan = _plan(routes, sizes)
    if held is None:
        return plan.placement()
    repaired = _repair(_Layout(routes, sizes, _flatten(held)), plan).placement()
    return [_keep_slots(new, old) for new, old in zip(repaired, held, strict=True)]


class _Layout:
    """A placement with the S slots of all ranks end to end. It changes only by swaps."""

    def __init__(self, load: Floats, sizes: Integers, ids: Integers) -> None:
        self.load, self.sizes, self.ids = load, sizes, ids.copy()
        self.starts = np.concatenate([[0], sizes.cumsum()])  # [R + 1]
        self.rank = np.repeat(np.arange(len(sizes)), sizes)  # [S]
        self.replicas = np.bincount(ids, minlength=len(load))  # [E]
        self.shares = (load / self.replicas)[ids]  # [S]
        self.copies = np.zeros((len(sizes), len(load)), np.int16)  # [R, E]
        np.add.at(self.copies, (self.rank, ids), 1)

    @property
    def totals(self) -> Floats:
        return np.bincount(self.rank, self.shares, len(self.sizes)).astype(np.float64)

    @property
    def peak(self) -> float:
        return float(self.totals.max())

    def slots_of(self, rank: int) -> Integers:
        return np.arange(self.starts[rank], self.starts[rank + 1])

    def placement(self) -> list[list[int]]:
        return [ids.tolist() for ids in np.split(self.ids, self.starts[1:-1])]

    def arrivals(self, before: "_Layout") -> int:
        """How many experts' weights a change from `before` brings to a rank that lacks them."""
        return int((before.copies[self.rank, self.ids] == 0).sum())

    def separate(self) -> "_Layout":
        """Part replicas that share a rank, each by the swap that changes the loads least."""
        for slot in np.flatnonzero(self.copies[self.rank, self.ids] > 1):
            if self.copies[self.rank[slot], self.ids[slot]] > 1:
                others = np.flatnonzero(self._may_swap(self.rank[slot], self.ids[slot]))
                if len(others):
                    change = abs(self.shares[others] - self.shares[slot])
                    self._swap(slot, others[change.argmin()])
        return self

    def level(self, goal: float) -> "_Layout":
        """Make the busiest rank's best swap, until no rank is above `goal` or no swap helps."""
        for _ in range(64 + _SWAPS_PER_RANK * len(self.sizes)):
            totals = self.totals
            busiest = int(totals.argmax())
            if totals[busiest] <= goal:
                break
            own = self.slots_of(busiest)
            own = own[np.argsort(self.shares[own], kind="stable")]
            # A swap with a slot is best if it shifts half of the gap to that slot's rank. So only
            # the two own shares nearest to that are candidates: [2, S].
            gap = (totals[busiest] - totals)[self.rank]
            above = np.searchsorted(self.shares[own], self.shares + gap / 2)
            candidates = own.take([above - 1, above], mode="clip")
            shift = self.shares[candidates] - self.shares
            gain = np.minimum(shift, gap - shift) * self._may_swap(busiest, self.ids[candidates])
            side, other = divmod(int(gain.argmax()), len(self.ids))
            if gain[side, other] <= 1e-9 * totals[busiest]:
                break
            self._swap(candidates[side, other], other)
        return self

    def _may_swap(self, rank: int, id: Integers) -> NDArray[np.bool_]:
        """For each slot, whether trading it for `rank`'s `id` brings both ranks something new."""
        return (self.copies[rank][self.ids] == 0) & (self.copies[self.rank, id] == 0)

    def _swap(self, first: int, second: int) -> None:
        pair, crossed = [first, second], [second, first]
        self.copies[self.rank[pair], self.ids[pair]] -= 1
        self.ids[pair], self.shares[pair] = self.ids[crossed], self.shares[crossed]
        self.copies[self.rank[pair], self.ids[pair]] += 1


def _plan(load: Floats, sizes: Integers) -> _Layout:
    mean = float(load.cumsum()[-1]) / int(np.count_nonzero(sizes))

    def attempt(replicas: Integers) -> _Layout:
        ids = _deal(load, sizes, replicas, np.full(sizes.sum(), -1))
        apart = _Layout(load, sizes, ids).separate().level(mean * _EVEN)
        if apart.peak <= mean * _REPAIRED:
            return apart
        # A rank with many slots and little to do is better off with replicas of one expert.
        together = _Layout(load, sizes, _deal(load, sizes, replicas, np.full_like(ids, -1), False))
        return together if together.level(mean * _EVEN).peak * _EVEN < apart.peak else apart

    best = attempt(_count_replicas(load, sizes))
    # The smallest shares are not always those that pack best, if ranks have few slots.
    trials = _recounts(best)
    for _ in range(min(64, _TRIAL_SLOTS // len(best.ids))):
        if best.peak <= mean * _REPAIRED or (replicas := next(trials, None)) is None:
            break
        if (trial := attempt(replicas)).peak * _EVEN < best.peak:
            best, trials = trial, _recounts(trial)
    return best


def _count_replicas(load: Floats, sizes: Integers) -> Integers:
    """Each spare slot splits the largest share, of an expert that some rank still lacks."""
    ranks, routes = np.count_nonzero(sizes), load.tolist()
    queue = [(False, -share, 1, id) for id, share in enumerate(routes)]
    heapq.heapify(queue)
    replicas = np.ones(len(load), np.int64)
    for _ in range(sizes.sum() - len(load)):
        _, _, count, id = queue[0]
        replicas[id] = count = count + 1
        heapq.heapreplace(queue, (bool(count >= ranks), -routes[id] / count, count, id))
    return replicas


def _recounts(layout: _Layout) -> Iterator[Integers]:
    """The replica counts after one slot passes to another expert, the most promising first."""
    shares = layout.load / layout.replicas
    order = np.argsort(shares, kind="stable").tolist()
    busiest = layout.ids[layout.slots_of(int(layout.totals.argmax()))].tolist()
    givers = [id for id in order if layout.replicas[id] > 1]
    takers = dict.fromkeys([order[0], *sorted(busiest, key=lambda id: -shares[id]), *order[::-1]])
    for taker, giver in itertools.product(takers, givers):
        if taker != giver:
            replicas = layout.replicas.copy()
            replicas[[taker, giver]] += 1, -1
            yield replicas


def _deal(
    load: Floats, sizes: Integers, replicas: Integers, ids: Integers, spread: bool = True
) -> Integers:
    """Fill the slots that hold -1 with the missing replicas, the heaviest first. With `spread`,
    each goes to a rank that lacks its expert, if one has room."""
    ids, shares, taken = ids.copy(), load / replicas, ids >= 0
    rank = np.repeat(np.arange(len(sizes)), sizes)
    totals = np.bincount(rank[taken], shares[ids[taken]], len(sizes)).astype(np.float64)
    free = np.bincount(rank[~taken], minlength=len(sizes))
    empty, ends = np.flatnonzero(~taken), free.cumsum()
    missing = replicas - np.bincount(ids[taken], minlength=len(load))
    holds = np.zeros((len(load), len(sizes)), bool)
    holds[ids[taken], rank[taken]] = True
    order = np.argsort(-shares, kind="stable")
    queue = np.repeat(order, missing[order])
    typical = shares[queue][::-1].cumsum()[::-1] / np.arange(len(queue), 0, -1)  # of the rest
    for id, share in zip(queue.tolist(), typical.tolist(), strict=True):
        # A rank must fill its free slots, so they count as load already.
        expected = np.where(free > 0, totals + free * share, np.inf)
        apart = np.where(holds[id], np.inf, expected)
        chosen = apart.argmin()
        if not spread or apart[chosen] == np.inf:
            chosen = expected.argmin()
        ids[empty[ends[chosen] - free[chosen]]] = id
        holds[id, chosen] = True
        totals[chosen] += shares[id]
        free[chosen] -= 1
    return ids


def _repair(current: _Layout, plan: _Layout) -> _Layout:
    """Of several ways to come close to the plan's peak, the one that moves the fewest experts."""
    load, sizes, goal = plan.load, plan.sizes, plan.peak * _REPAIRED
    if current.peak <= plan.peak * TOLERANCE:
        return current
    ways = [_Layout(load, sizes, current.ids).level(goal)]
    limits = (goal, max(goal / 2, plan.shares.max()))
    for replicas in (*(_split_to(limit, current, plan) for limit in limits), plan.replicas):
        ids = _deal(load, sizes, replicas, _without_surplus(current, replicas))
        ways.append(_Layout(load, sizes, ids).separate().level(goal))
    good = [way for way in ways if way.peak * _EVEN <= plan.peak * TOLERANCE]
    return min([*good, _renumbered(plan, current)], key=lambda way: way.arrivals(current))


def _split_to(limit: float, current: _Layout, plan: _Layout) -> Integers:
    """The current replica counts, changed just so that no share is above `limit`."""
    load = plan.load
    needed = np.clip(np.ceil(load / limit).astype(np.int64), 1, plan.replicas)
    replicas = np.maximum(current.replicas, needed)
    for _ in range(replicas.sum() - len(plan.ids)):
        grown_shares = np.where(replicas > needed, load / np.maximum(replicas - 1, 1), np.inf)
        replicas[grown_shares.argmin()] -= 1
    return replicas


def _without_surplus(layout: _Layout, replicas: Integers) -> Integers:
    """The ids, with -1 for those beyond `replicas`. The busiest ranks give theirs up."""
    ids, surplus = layout.ids.copy(), layout.replicas - replicas
    for slot in np.argsort(-layout.totals[layout.rank], kind="stable").tolist():
        if surplus[ids[slot]] > 0:
            surplus[ids[slot]] -= 1
            ids[slot] = -1
    return ids


def _renumbered(plan: _Layout, current: _Layout) -> _Layout:
    """The plan, with each rank's experts on a rank of that size that holds many of them now."""
    held, holds = plan.placement(), current.copies > 0
    common = np.array([holds[:, ids].sum(1) for ids in held])  # [the plan's rank, the current]
    common[plan.sizes[:, None] != plan.sizes] = -1
    moved = list(held)
    for _ in held:
        source, target = divmod(int(common.argmax()), len(held))
        moved[target] = held[source]
        common[source] = common[:, target] = -1
    return _Layout(plan.load, plan.sizes, _flatten(moved))


def _keep_slots(new: list[int], old: list[int]) -> list[int]:
    """`new`, ordered so that what is also in `old` has the same slot."""
    staying = Counter(new) & Counter(old)
    arriving = (Counter(new) - staying).elements()
    ordered = []
    for id in old:
        ordered.append(id if staying[id] > 0 else next(arriving))
        staying[id] -= 1
    return ordered


def _flatten(placement: list[list[int]]) -> Integers:
    return np.fromiter(itertools.chain.from_iterable(placement), np.int64)


def _checked_load(load: Tensor | Sequence[float]) -> Floats:
    if isinstance(load, Tensor):
        load = load.detach().to("cpu", torch.float64).tolist()
    try:
        routes = np.array(load, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"load is not a list of numbers ({error}); pass one per expert") from None
    if routes.ndim != 1 or not 1 <= len(routes) <= MAX_EXPERTS:
        raise ValueError(
            f"load has shape {list(routes.shape)}; pass one of shape [E], with E from 1 to "
            f"{MAX_EXPERTS}"
        )
    if len(bad := np.flatnonzero(~np.isfinite(routes) | (routes < 0))):
        raise ValueError(f"load[{bad[0]}] is {routes[bad[0]]}; pass finite counts of at least 0")
    return routes


def _checked_slots(slots: Sequence[int], experts: int) -> Integers:
    check_integer("the number of ranks in slots", len(slots), 1, MAX_RANKS)
    sizes = [check_integer(f"slots[{rank}]", n, 0, MAX_EXPERTS) for rank, n in enumerate(slots)]
    if sum(sizes) < experts:
        raise ValueError(
            f"got {sum(sizes)} slots for {experts} experts; add at least {experts - sum(sizes)}"
        )
    return np.array(sizes)


def _checked_placement(
    name: str, placement: Sequence[Sequence[int]], experts: int
) -> list[list[int]]:
    held = [list(check_ids(f"{name}[{rank}]", ids, experts)) for rank, ids in enumerate(placement)]
    if absent := set(range(experts)).difference(*held):
        raise ValueError(f"expert {min(absent)} is on no rank of {name}; give each expert a slot")
    return held
