"""Load counters, replicas, and moving or updating experts in place."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from cases import KINDS, Backend, Case, assert_rows_close, same_bits
from hypothesis import given
from hypothesis import strategies as st
from processes import CPU, NCCL, PADDED, PEER, PUTS, run_ranks
from test_balance import loads_of

import epmoe
from epmoe.comm.placement import Placement
from epmoe.upkeep import _transfers

START = [[0, 1, 2, 5], [3, 4, 5]]
MOVED = [[2, 1, 4, 0], [5, 3, 4]]  # swaps within a rank and between ranks, and another replica


def addresses(layer):
    return [
        t.data_ptr() for m in (layer.experts.fc1, layer.experts.fc2) for t in m.tensors.values()
    ]


def _moves(setup, rank, size, kinds):
    limits = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    cases = [Case(k, H=48, I=32, activation="swigluoai", limits=limits, biased=True) for k in kinds]
    with setup.group(max_tokens=4, placement=START) as group:
        for case, layer in [(case, case.layer(setup.backend, group)) for case in cases]:
            batch = case.batch(4, rank).to(setup.backend.device)
            batch.ids[:] = (torch.arange(8).view(4, 2) + 4 * rank) % 6
            batch.ids[0, 0] = -1
            prepared = layer.prepare(batch.x, topk_ids=batch.ids, topk_weights=batch.weights)
            want, before = prepared.launch().clone(), addresses(layer)
            case.verify(want, batch.to("cpu"))
            assert layer.expert_load().tolist() == [2, 3, 2, 2, 2, 3]
            assert layer.placement == START
            layer.move_experts(MOVED)
            assert (layer.placement, list(layer.held)) == (MOVED, MOVED[rank])
            assert addresses(layer) == before and not layer.expert_load().any()
            fresh = case.experts(setup.backend.device, MOVED[rank]).dequantize()
            assert all(map(torch.equal, layer.experts.dequantize(), fresh))
            assert_rows_close(prepared.launch(), want, case.family)
            assert setup.kernels == "torch" or same_bits(prepared.output, want)


@pytest.mark.parametrize("setup", [CPU, PADDED, *PEER, *PUTS, NCCL[0]])
def test_moving_experts_changes_no_output(setup):
    run_ranks(2, setup, _moves, KINDS if setup.kernels == "torch" else ["calibrated"])


def _rebalance(setup, rank, size):
    case = Case("nvfp4_a16", H=48, I=16)
    with setup.group(placement=[[0, 1, 2, 3], [], [4, 5, 4, 5]]) as group:
        layer, batch = case.layer(setup.backend, group), case.batch(32, rank)
        batch.ids[:, 0], batch.ids[:, 1] = 0, torch.arange(32) % 6
        case.verify(batch.through(layer), batch)
        load = layer.expert_load()
        assert load.tolist() == [114, 18, 15, 15, 15, 15]
        layer.rebalance()
        assert max(loads_of(load, layer.placement)) <= 105
        case.verify(batch.through(layer), batch)
        assert layer._connection.load.sum() <= 108  # what this rank has really served


@pytest.mark.parametrize("setup", [CPU])
def test_rebalancing_spreads_a_hot_expert(setup):
    run_ranks(3, setup, _rebalance)


def _refused_moves(setup, rank, size):
    case = Case("nvfp4_a16", H=48, I=16)
    with setup.group(placement=START) as group:
        layer, batch = case.layer(setup.backend, group), case.batch(6, rank)
        refusals = [
            ([[0, 1, 2, 5], [3, 3, 5]], "expert 4 is held by no rank"),
            ([[0, 1, 2], [3, 4, 5]], r"fills \[3, 3\] slots but the ranks have \[4, 3\]"),
            ([[0, 1, 2, 6], [3, 4, 5]], "an id in the placement is 6"),
            (START[:1], "pass 2 lists"),
            ([START, MOVED][rank], "has the placement .* on rank 0 but"),
            ([START, None][rank], "on rank 1: the placement is None"),
        ]
        for placement, message in refusals:
            with pytest.raises((ValueError, epmoe.GroupError), match=message):
                layer.move_experts(placement)
        twin = epmoe.MoE(layer.experts, layer.experts.count, 1)
        with pytest.raises(epmoe.GroupError, match="another layer uses the same Experts"):
            layer.move_experts(MOVED)
        case.verify(batch.through(layer), batch)
        with pytest.raises(ValueError, match="another layer uses the same Experts"):
            layer.update_experts(case.experts("cpu", START[rank]))
        batch.through(layer)
        with pytest.raises(epmoe.GroupError, match="another layer"):
            layer.rebalance()
        assert layer.expert_load().any()
        del twin
        layer.move_experts(MOVED)
        case.verify(batch.through(layer), batch)

    with setup.group() as group:  # the moved experts know where they are
        again = epmoe.MoE(deepcopy(layer.experts).to("cpu"), 6, 2, group=group)
        case.verify(batch.through(again), batch)
        again = epmoe.MoE(layer.experts, 6, 2, group=group)
        again.move_experts(START)
        case.verify(batch.through(again), batch)
    with pytest.raises(ValueError, match="these experts have been moved"):
        epmoe.MoE(layer.experts, 6, 2, local_expert_offset=0)


@pytest.mark.parametrize("setup", [CPU])
def test_a_refused_move_loses_nothing_and_moved_experts_can_be_used_again(setup):
    run_ranks(2, setup, _refused_moves)


@given(st.data(), st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any))
def test_transfers_turn_any_placement_into_any_other(data, slots):
    count = data.draw(st.integers(1, sum(slots)))

    def placement():
        spare = [data.draw(st.integers(0, count - 1)) for _ in range(sum(slots) - count)]
        ids = iter(data.draw(st.permutations([*range(count), *spare])))
        return Placement(count, [[next(ids) for _ in range(n)] for n in slots])

    old, new = placement(), placement()
    held = [list(ids) for ids in old.held]
    for source, source_slot, target, target_slot in _transfers(old, new):
        id = old.held[source][source_slot]
        assert id != old.held[target][target_slot] and (
            source == target or id not in old.held[target]
        )
        held[target][target_slot] = id
    assert held == new.held


@pytest.mark.parametrize("kind", ["calibrated", "fp8", "fp8_block"])
def test_updated_experts_are_those_of_a_new_layer(backend, kind):
    old = Case(kind, H=48, I=32, biased=True)
    new, batch = replace(old, seed=1), old.batch(4).to(backend.device)
    layer = old.layer(backend)
    prepared = layer.prepare(batch.x, topk_ids=batch.ids, topk_weights=batch.weights)
    stale = prepared.launch().clone()
    layer.update_experts(new.experts("cpu", [4, 1]), [4, 1])
    rest = torch.tensor([0, 2, 3, 5])
    layer.update_experts(new.experts(backend.device, rest.tolist()), rest)
    assert same_bits(prepared.launch(), batch.through(new.layer(backend)))
    assert not same_bits(prepared.output, stale)


def test_an_update_that_does_not_fit_is_refused():
    case = Case("calibrated", H=48, I=32)
    layer = case.layer(Backend(torch.device("cpu"), None))
    want, louder = case.batch(3).through(layer), Case(H=48, I=32, seed=1).experts("cpu")
    refusals = [
        (replace(case, I=16).experts("cpu"), None, r"\(H, I\) \(48, 16\), not \(48, 32\)"),
        (replace(case, biased=True).experts("cpu"), None, "in FC1 the tensors .*'biases'"),
        (louder, None, "in FC1 the tensors"),
        (louder.calibrated(1.0, torch.ones(6)), None, "token_scale is 1.0, above the layer's"),
        (case.experts("cpu", [0]), None, "got 1 experts but 6 ids"),
        (case.experts("cpu", [0]), [6], "an id in ids is 6"),
    ]
    for experts, ids, message in refusals:
        with pytest.raises(ValueError, match=message):
            layer.update_experts(experts, ids)
    with pytest.raises(ValueError, match="the layer has no group"):
        layer.expert_load()
    assert same_bits(case.batch(3).through(layer), want)
