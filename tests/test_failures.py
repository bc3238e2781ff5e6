"""Ranks that die or stall, in each phase of a step."""

import os
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist
from cases import Case
from processes import CPU, PADDED, PEER, PUTS, run_ranks

import epmoe
from epmoe.comm.barrier import Half

TIMEOUT = 1.5
CASE = Case("nvfp4_a16", H=48, I=16)
# Where the victim stops, and the wait that the others then miss it in.
PHASES = {"before dispatch": "dispatch", "before experts": "combine", "before combine": "dispatch"}


def _step(layer, batch, stop=lambda phase: None):
    x, ids, weights = batch.to(layer.experts.device)
    stop("before dispatch")
    handle = layer.dispatch(x, topk_ids=ids, topk_weights=weights)
    stop("before experts")
    handle.run_experts()
    stop("before combine")
    return layer.combine(handle)


def _survive(group, layer, batch, victim, phase):
    if phase == "before combine":  # it had sent all that this step needs
        CASE.verify(_step(layer, batch), batch)
    start, message = time.monotonic(), f"rank {victim} did not reach {PHASES[phase]} within 1.5 s"
    with pytest.raises(epmoe.GroupError, match=message):
        assert _step(layer, batch).isnan().all()
        group.check()
    assert time.monotonic() - start < 3 * TIMEOUT + 5  # not one deadline after another for ever


def _stopped_by(group, phase, number):
    def stop(now):
        if now == phase:
            group.check()
            os.kill(os.getpid(), number)

    return stop


def _stalled(setup, rank, size):
    batch = CASE.batch(1, rank)
    for victim, phase in enumerate(PHASES):  # each new group is built by the same processes
        with setup.group(timeout=TIMEOUT) as group:
            layer, pids = CASE.layer(setup.backend, group), group.ranks.gather(os.getpid())
            group.warmup()
            if rank != victim:
                _survive(group, layer, batch, victim, phase)
                threading.Timer(0.5, os.kill, (pids[victim], signal.SIGCONT)).start()
            else:
                with pytest.raises(epmoe.GroupError, match=f"rank {victim} did not reach"):
                    _step(layer, batch, _stopped_by(group, phase, signal.SIGSTOP))
                    _step(layer, batch)
                    group.check()
            group.ranks.gather(None)
    with setup.group() as group:
        CASE.verify(_step(CASE.layer(setup.backend, group), batch), batch)


@pytest.mark.parametrize("setup", [*PEER, *PUTS])
def test_a_stalled_rank_is_named_in_each_phase_and_the_group_is_built_again(setup):
    run_ranks(3, setup, _stalled)


def _killed(setup, rank, size, phase):
    with setup.group(timeout=TIMEOUT) as group:
        layer, batch = CASE.layer(setup.backend, group), CASE.batch(1, rank)
        group.warmup()
        if rank == 1:
            _step(layer, batch, _stopped_by(group, phase, signal.SIGKILL))
        _survive(group, layer, batch, 1, phase)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("setup", PEER)
def test_a_killed_rank_is_named_by_all_others(setup, phase):
    run_ranks(3, setup, _killed, phase, killed=1)


def _amid_its_signals(setup, rank, size):
    with setup.group(timeout=4) as group:
        CASE.layer(setup.backend, group).placement  # noqa: B018 (it warms the group up)
        barrier, both = group._fabric.barriers[0], Half.SIGNAL | Half.WAIT
        if rank == 2:  # its signal reaches rank 0 only
            barrier.links.peers[1] = 0
            barrier(Half.SIGNAL, 0, 0)
        elif rank == 1:
            barrier(Half.SIGNAL, 0, 0)
            group.check()
            time.sleep(0.8)  # so that rank 0's deadline comes first
            barrier(Half.WAIT, 0, 0)
        else:
            barrier(both, 0, 0)
            barrier(both, 1, 0)
        if rank < 2:
            with pytest.raises(epmoe.GroupError, match="rank 2 did not reach combine"):
                group.check()
        group.ranks.gather(None)


@pytest.mark.parametrize("setup", PEER)
def test_a_rank_that_waits_for_the_dead_one_is_not_blamed(setup):
    run_ranks(3, setup, _amid_its_signals)


def _replica_is_absent(setup, rank, size):
    with setup.group(timeout=TIMEOUT, replicated_over=dist.group.WORLD) as group:
        layer = CASE.layer(setup.backend, group)
        group.warmup()
        if rank == 0:
            with pytest.raises(epmoe.GroupError, match="rank 1 did not reach dispatch"):
                CASE.batch(2).through(layer)
        group.ranks.gather(None)


@pytest.mark.parametrize("setup", PEER[:1])
def test_a_step_that_is_known_to_have_failed_is_not_gathered(setup):
    run_ranks(2, setup, _replica_is_absent)


def _skips_a_call(setup, rank, size):
    hasty = dist.new_group(timeout=timedelta(seconds=2 * TIMEOUT))
    with setup.group(process_group=hasty) as group:
        layer = CASE.layer(setup.backend, group)
        CASE.batch(1).through(CASE.layer(setup.backend))  # compiles, with no deadline running
        dist.barrier()
        group.warmup()
        if rank == 0:
            with pytest.raises(epmoe.GroupError, match="another rank is dead or late"):
                CASE.batch(0).through(layer)
        dist.barrier()


@pytest.mark.parametrize("setup", [CPU, PADDED])
def test_a_collective_ends_at_its_deadline_if_a_rank_skips_a_call(setup):
    run_ranks(2, setup, _skips_a_call)


def _padded_lanes(setup, rank, size):
    with setup.group(max_tokens=2, lanes=2) as group:
        layer, (x, ids, weights) = CASE.layer(setup.backend, group), CASE.batch(2 + rank)
        with pytest.raises((epmoe.GroupError, ValueError)[rank], match=("dead", "got 3")[rank]):
            routes = {"topk_ids": ids, "topk_weights": weights}
            handles = [layer.dispatch(x, **routes, lane=lane) for lane in range(2)]
            layer.combine(handles[0])


@pytest.mark.parametrize("setup", [PADDED])
def test_a_refusal_sends_no_slab_that_peers_may_not_expect(setup):
    run_ranks(2, setup, _padded_lanes)


def _collectives_after_a_refusal(setup, rank, size):
    hasty = dist.new_group(timeout=timedelta(seconds=10))
    for number in range(3):
        with setup.group(process_group=hasty) as group:
            layer = CASE.layer(setup.backend, group)
            placement = layer.placement
            CASE.layer(setup.backend, group)  # for the next warm-up
            if rank == 1:
                with pytest.raises(TypeError, match="x is a NoneType"):
                    layer.prepare(None)
            dist.barrier()
            calls = [layer.expert_load, partial(layer.move_experts, placement), group.warmup]
            with pytest.raises(epmoe.GroupError, match="rank 1 stopped on an error of its own"):
                calls[number]()
            dist.barrier()


@pytest.mark.parametrize("setup", PEER)
def test_no_rank_enters_a_collective_of_a_group_that_has_failed(setup):
    run_ranks(2, setup, _collectives_after_a_refusal)
