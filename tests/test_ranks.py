"""Groups of real processes: the same bits as one rank, and no hangs."""

import os
import time
import weakref
from contextlib import suppress
from itertools import product
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from cases import KINDS, Backend, Case, assert_rows_close, probe_batch, probe_weights, same_bits
from processes import CPU, NCCL, OTHERS, PADDED, PEER, PUTS, run_ranks
from torch.distributed.device_mesh import init_device_mesh

import epmoe
from epmoe.comm.barrier import EPOCHS
from epmoe.comm.choice import HEAPS
from epmoe.comm.heaps import Heap
from epmoe.kernels import cpu
from epmoe.staging import prepare_megamoe_nvfp4_inputs

main_setups = pytest.mark.parametrize("setup", [CPU, *PEER])
every_kind = pytest.mark.parametrize("setup", [CPU, PADDED, *PEER, *PUTS])
peer_setups = pytest.mark.parametrize("setup", PEER)


def assert_as_alone(setup, got, want, family):
    if setup.kernels == "torch" and not cpu.supported():  # torch's order of sums depends on T
        assert_rows_close(got, want, family)
    else:
        assert same_bits(got, want)


def _same_bits(setup, rank, size, kinds):
    sides = (80, 32) if setup.kernels == "interpreter" else (144, 80)
    cases = [Case(kind, *sides, seed=seed) for seed, kind in enumerate(kinds)]
    with setup.group(max_tokens=20) as group:
        layers = [case.layer(setup.backend, group) for case in cases]
        for case, layer in zip(cases, layers, strict=True):
            alone = case.layer(setup.backend)
            uneven, crowded = case.batch((0, 17, 1)[rank % 3], rank), case.batch(20, rank)
            crowded.ids[:] = case.E - 1
            for batch in (uneven, crowded, case.batch(0)):
                y = batch.through(layer)
                case.verify(y, batch)
                assert_as_alone(setup, y, batch.through(alone), case.family)
        group.check()
        assert group.transport == setup.transport.replace("auto", "collective")


@main_setups
@pytest.mark.parametrize("size", [2, 3])
def test_same_bits_with_idle_ranks_and_one_crowded_expert(setup, size):
    run_ranks(size, setup, _same_bits, KINDS if size == 2 else KINDS[1:4])


@pytest.mark.parametrize("setup", OTHERS)
def test_same_bits_on_the_other_heap_and_back_ends(setup):
    run_ranks(2, setup, _same_bits, ["nvfp4", "bf16"])


def _any_placement(setup, rank, size):
    case = Case("nvfp4_a16")
    batch = case.batch(9, rank)
    with setup.group() as group:
        held = [range(5, 6), range(0), range(5)][rank]  # out of order, and one rank has none
        by_range = case.layer(setup.backend, group, held, local_expert_offset=held.start)
        slots = torch.arange(6).div(3, rounding_mode="floor").where(torch.arange(6) % 3 == rank, -1)
        by_map = case.layer(setup.backend, group, range(rank, 6, 3), expert_map=slots)
        want = batch.through(case.layer(setup.backend))
        for layer in (by_range, by_map):
            assert_as_alone(setup, batch.through(layer), want, case.family)


@every_kind
def test_any_placement(setup):
    run_ranks(3, setup, _any_placement)


def _odd_routes(setup, rank, size):
    case = Case()
    batch = case.batch(6, rank)
    batch.x[0, 3], batch.ids[1, 0] = torch.inf, 6 * (rank == 1)
    padding = (torch.arange(6) == 2).to(setup.backend.device)
    with setup.group() as group:
        y = batch.through(case.layer(setup.backend, group), is_padding=padding)
        assert y.isnan().all(1).tolist() == [True, rank == 1, False, False, False, False]
        assert not y[2].any()
        case.verify(y[3:], batch.rows(slice(3, None)))


@every_kind
def test_non_finite_tokens_bad_ids_and_padding_stay_in_their_rows(setup):
    run_ranks(2, setup, _odd_routes)


def _staged_inputs(setup, rank, size):
    case = Case()
    with setup.group() as group:
        layer, alone = case.layer(setup.backend, group), case.layer(setup.backend)
        for tokens in (7 * rank, 5):
            x, ids, weights = case.batch(tokens, rank).to(setup.backend.device)
            inputs = group.inputs(tokens)
            prepare_megamoe_nvfp4_inputs(x, weights, ids, *inputs)
            want = alone(epmoe.Inputs(*(view.clone() for view in inputs)))
            assert_as_alone(setup, layer(inputs), want, case.family)
            assert want.any(1).all()
        dist.barrier()
        if group.transport in ("peer", "nvshmem") and rank == 0:
            with pytest.raises(ValueError, match="does not start at its first token"):
                layer(epmoe.Inputs(*(view[2:] for view in inputs)))
        else:
            with pytest.raises(ValueError, match="got 41 tokens but max_tokens is 40"):
                group.inputs(41)


@every_kind
def test_callers_stage_into_the_groups_inputs(setup):
    run_ranks(2, setup, _staged_inputs)


def _calibration(setup, rank, size):
    def experts(held):
        parts = zip(probe_weights(), (0.001, 0.002, 0.02), strict=True)
        weights = [
            epmoe.Weight(w.data[held], w.scale[held], w.global_scale[held], scale * (1 + held / 7))
            for w, scale in parts
        ]
        return epmoe.Experts.from_quantized(*weights).to(setup.backend.device)

    batch = probe_batch(v=(0.3, 5))
    with setup.group() as group:
        layer = epmoe.MoE(experts(torch.tensor(group.local_experts(8))), 8, 2, group=group)
        assert same_bits(
            batch.through(layer), batch.through(epmoe.MoE(experts(torch.arange(8)), 8, 2))
        )


@main_setups
def test_the_token_scale_is_the_largest_over_all_ranks(setup):
    run_ranks(2, setup, _calibration)


def _unsynchronized_steps(setup, rank, size):
    cases = [Case("nvfp4_a16", H=48, I=16), Case("nvfp4_a16", H=144, I=16, K=3)]
    with setup.group(max_tokens=3) as group:
        layers = [case.layer(setup.backend, group) for case in cases]
        group.warmup()
        group._fabric.barriers[0].control.epoch.fill_(EPOCHS.value - 5)
        batches = [cases[n % 2].batch((n + rank) % 4, n) for n in range(8)]
        results = []
        for n, batch in enumerate(batches):
            time.sleep(0.05 * (n % size == rank))
            results.append(batch.through(layers[n % 2]))
        for n, (batch, y) in enumerate(zip(batches, results, strict=True)):
            cases[n % 2].verify(y, batch)
        assert group._fabric.barriers[0].control.epoch == 11


@peer_setups
def test_layers_of_two_sizes_share_the_heap_while_the_epoch_wraps(setup):
    run_ranks(2, setup, _unsynchronized_steps)


def _fails(layer, batch, message):
    """The call raises at once, or gives NaN and makes the next call raise."""
    with pytest.raises(epmoe.GroupError, match=message):
        assert batch.through(layer).isnan().all()
        layer.check()
    with pytest.raises(epmoe.GroupError, match=message):
        batch.through(layer)


def _refusal(setup, rank, size):
    case = Case("nvfp4_a16")
    refusals = [
        (case.batch(9), "got 9 tokens but max_tokens is 8", "rank 1 was given 9 tokens .* is 8"),
        (Case(H=32).batch(2), r"x has shape \[2, 32\]", "rank 1 stopped on an error of its own"),
    ]
    for bad, own_error, message in refusals:
        with setup.group(max_tokens=8) as group:  # a new group works after a failed one
            layer = case.layer(setup.backend, group)
            case.verify(case.batch(8).through(layer), case.batch(8))
            if rank == 1:
                with pytest.raises(ValueError, match=own_error):
                    bad.through(layer)
            _fails(layer, case.batch(2), message)


@every_kind
def test_a_refused_call_aborts_every_rank(setup):
    run_ranks(2, setup, _refusal)


def _error_within_a_step(setup, rank, size):
    case = Case("nvfp4_a16")
    with setup.group() as group:
        layer = case.layer(setup.backend, group)
        group.warmup()
        if rank == 1:
            layer._compute = Mock(side_effect=MemoryError)
            with pytest.raises(MemoryError):
                case.batch(9).through(layer)
            group.close()
            os._exit(0)
        _fails(layer, case.batch(9), "rank 1 stopped|another rank is dead")


@main_setups
def test_an_error_within_a_step_gives_no_peer_an_answer(setup):
    run_ranks(2, setup, _error_within_a_step)


def _collective_release(setup, rank, size):
    release = Mock()

    def heap(*arguments):
        return Heap(HEAPS.get(setup.heap, setup.heap)(*arguments).views, release)

    for raises in (False, True):
        with suppress(KeyError), setup.group(heap=heap) as group:
            Case().batch(2).through(Case().layer(setup.backend, group))
            if raises and rank == 1:
                time.sleep(0.3)
                raise KeyError
        assert release.call_count == 1


@peer_setups
def test_a_heap_is_released_by_all_ranks_or_by_none(setup):
    run_ranks(2, setup, _collective_release)


def _out_of_step(setup, rank, size):
    case = Case("nvfp4_a16")
    with setup.group() as group:
        layers = [case.layer(setup.backend, group) for _ in range(2)]
        _fails(layers[rank], case.batch(2), r"was in dispatch of layer \d")


@every_kind
def test_ranks_in_different_layers_abort(setup):
    run_ranks(2, setup, _out_of_step)


def _slow_warmup(setup, rank, size):
    case = Case("nvfp4_a16", H=48, I=16)
    with setup.group(timeout=2) as group:
        layer = case.layer(setup.backend, group)
        compile_kernels = layer.compile_kernels
        layer.compile_kernels = lambda: time.sleep(3 * rank) or compile_kernels()
        case.verify(case.batch(1).through(layer), case.batch(1))


@peer_setups
def test_no_deadline_runs_while_a_rank_compiles(setup):
    run_ranks(2, setup, _slow_warmup)


def _disagreements(setup, rank, size):
    def refused(message, case, max_tokens=40, **arguments):
        with setup.group(max_tokens) as group, pytest.raises(ValueError, match=message):
            case.batch(1).through(case.layer(setup.backend, group, **arguments))

    refused("max_tokens 40 on rank 0 but 41 on rank 1", Case(), 40 + rank)
    refused("layer 0 has top_k 2 on rank 0 but 3 on rank 1", Case(K=2 + rank))
    refused("family 'nvfp4' on rank 0 but 'bf16'", Case(["nvfp4", "bf16"][rank]))
    refused(
        "routing .*'softmax'.* on rank 0",
        Case(),
        router=epmoe.Router(scoring_func=["softmax", "sigmoid"][rank]),
    )
    refused("input scales on some ranks only", Case(["nvfp4", "calibrated"][rank]))
    refused("expert 3 is held by no rank", Case(), local_expert_offset=0)


@pytest.mark.parametrize("setup", [CPU])
def test_ranks_that_disagree_all_raise(setup):
    run_ranks(2, setup, _disagreements)


def _later_layers(setup, rank, size):
    first, smaller, larger = (Case("nvfp4_a16", H=H) for H in (144, 48, 272))
    with setup.group() as group:
        layers = {}
        for case in (first, smaller):
            layers[case.H] = case.layer(setup.backend, group)
            case.verify(case.batch(3).through(layers[case.H]), case.batch(3))
        heap, scratch = group._fabric._heap.views[rank], group._fabric._scratch
        needed = epmoe.memory_needed("nvfp4_a16", 144, 80, 6, 2, ranks=size, max_tokens=40)
        assert needed == (heap.nbytes, scratch.nbytes)
        with pytest.raises(ValueError, match=r"layer 2 needs \d+ bytes .* build all layers before"):
            larger.batch(3).through(larger.layer(setup.backend, group))
        first.verify(first.batch(3).through(layers[144]), first.batch(3))
    with pytest.raises(epmoe.GroupError, match="closed"):
        first.batch(3).through(layers[144])


@peer_setups
def test_a_later_layer_must_fit(setup):
    run_ranks(2, setup, _later_layers)


def _memory(setup, rank, size):
    for kind, (H, I) in product(KINDS, [(16, 16), (144, 80)]):
        case = Case(kind, H, I)
        with setup.group() as group:
            case.layer(setup.backend, group)
            group.warmup()
            query = {"ranks": size, "max_tokens": 40, "calibrated": case.token_scale is not None}
            needed = epmoe.memory_needed(case.family, H, I, case.E, case.K, **query)
            assert needed == (group._fabric._heap.views[rank].nbytes, group._fabric._scratch.nbytes)


@peer_setups
def test_the_memory_query_equals_the_allocation_in_every_family(setup):
    run_ranks(2, setup, _memory)


@pytest.mark.parametrize(("tokens", "heap", "scratch"), [(128, 18, 46), (4096, 576, 1476)])
def test_the_memory_of_deepseek_v3_on_eight_ranks(tokens, heap, scratch):
    needed = epmoe.memory_needed("nvfp4", 7168, 2048, 256, 8, ranks=8, max_tokens=tokens)
    assert [round(size / 2**20) for size in needed] == [heap, scratch]


def test_a_group_does_not_keep_its_process_group_alive():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group, world = epmoe.ExpertGroup(), weakref.ref(dist.group.WORLD)
    layer = Case().layer(Backend(torch.device("cpu"), None), group)
    dist.destroy_process_group()
    assert world() is None
    with pytest.raises(epmoe.GroupError, match="process group was destroyed"):
        Case().batch(1).through(layer)


def _mesh(setup, rank, size):
    mesh, case = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "dp")), Case()
    with pytest.raises(ValueError, match="the mesh has 2 dimensions"):
        epmoe.ExpertGroup(mesh)
    with pytest.raises(ValueError, match="transport='peer' cannot run: rank 0 has no GPU"):
        case.batch(1).through(
            case.layer(setup.backend, epmoe.ExpertGroup(mesh["ep"], transport="peer"))
        )
    with epmoe.ExpertGroup(mesh["ep"], max_tokens=8) as group:
        assert (group.rank, group.size) == (rank // 2, 2)
        batch = case.batch(5, rank)
        case.verify(batch.through(case.layer(setup.backend, group)), batch)


@pytest.mark.parametrize("setup", [CPU])
def test_one_dimension_of_a_mesh(setup):
    run_ranks(4, setup, _mesh)


def _replay(setup, rank, size):
    case = Case()
    with setup.group() as group:
        layer, alone = case.layer(setup.backend, group), case.layer(setup.backend)
        batch = case.batch(7 * rank).to(setup.backend.device)
        batch.through(layer)  # NCCL connects on first use
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = batch.through(layer)
        for seed in range(3):
            for target, source in zip(batch, case.batch(7 * rank, seed), strict=True):
                target.copy_(source)
            graph.replay()
            assert same_bits(y, batch.through(alone))
        group.check()
        graph.reset()  # NCCL cannot end while a graph holds it


@pytest.mark.parametrize("setup", [PEER[1], PUTS[1], NCCL[1]])
def test_graph_replay_across_processes(setup):
    run_ranks(2, setup, _replay)
