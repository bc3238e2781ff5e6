"""Tokens that are replicated over ranks, and experts whose width is split over ranks."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from cases import Case, assert_rows_close, same_bits
from processes import CPU, NCCL, PADDED, PEER, PUTS, run_ranks
from torch.distributed.device_mesh import init_device_mesh

import epmoe
from epmoe import reference
from epmoe.comm.teams import own_columns
from epmoe.formats import FAMILIES
from epmoe.staging import prepare_megamoe_nvfp4_inputs

setups = pytest.mark.parametrize("setup", [CPU, PADDED, *PEER, *PUTS, NCCL[1]])


def mesh_of(size):
    return init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("ep", "tp"))


def _replicated(setup, rank, size):
    case, device = Case(H=64, I=32), setup.backend.device
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    shared = {"shared": Case(H=64, I=32, E=1).experts(device)}
    alone = case.layer(setup.backend, **shared)
    with setup.group(max_tokens=18, replicated_over=pairs[rank // 2]) as group:
        layer, routes = case.layer(setup.backend, group, **shared), 0

        def check(got, want):
            exact = setup.kernels != "torch"
            assert same_bits(got, want) if exact else assert_rows_close(got, want, "nvfp4") is None

        for tokens in (5, 1, 0, 4):
            batch = case.batch(tokens, rank // 2).to(device)
            want, routes = batch.through(alone), routes + int((batch.ids >= 0).sum())
            check(batch.through(layer), want)
        assert 2 * layer.expert_load().sum() == sum(group.ranks.gather(routes))  # each token once

        routed = {"topk_ids": batch.ids, "topk_weights": batch.weights}
        check(epmoe.finalize(*layer.prepare(batch.x, **routed, do_finalize=False).launch()), want)
        with torch.inference_mode():
            handle = layer.dispatch(batch.x, **routed, out=batch.x)
        check(layer.combine(handle), want)
        x, ids, weights = case.batch(18, rank // 2).to(device)
        prepare_megamoe_nvfp4_inputs(x, weights, ids, *(inputs := group.inputs(18)))
        check(layer(inputs), alone(inputs))


@setups
def test_replicated_tokens_are_computed_once_and_all_get_the_result(setup):
    run_ranks(4 if setup.kernels == "torch" else 2, setup, _replicated)


def _split(setup, rank, size):
    case, device = Case("bf16", H=48, I=48, biased=True), setup.backend.device
    norm = epmoe.RMSNorm(1 + torch.arange(48.0, device=device).cos() / 2, 1e-6)
    # A team's ranks are not neighbours, and the group names only one member of each team.
    teams = [dist.new_group(range(first, size, size // 2)) for first in range(size // 2)]
    halves = [dist.new_group(range(first, first + size // 2)) for first in (0, size // 2)]
    own = {"process_group": halves[2 * rank // size], "split_over": teams[rank % len(teams)]}
    with setup.group(max_tokens=5, **own) as group:
        ids, columns = list(group.local_experts(6)), group.local_columns(48, "bf16")
        assert (group.size, columns) == (size, [slice(0, 32), slice(32, 48)][group.part])
        gate, up, down, *biases, _ = (part[ids].to(device) for part in case.tensors)
        experts = epmoe.Experts.from_dense(
            gate[:, columns],
            up[:, columns],
            down[..., columns],
            "bf16",
            biases=(biases[0][:, columns], biases[1][:, columns], biases[2]),
        )
        plain = epmoe.MoE(experts, 6, 2, group=group)
        normed = epmoe.MoE(experts, 6, 2, group=group, expert_norm=norm)
        batch = case.batch((5, 0, 2, 3)[rank], rank)
        case.verify(y := batch.through(plain), batch)
        assert same_bits(epmoe.finalize(*batch.through(plain, do_finalize=False)), y)
        want = batch.through(case.layer(setup.backend, expert_norm=norm))
        assert (reference.row_errors(batch.through(normed).cpu(), want.cpu()) < 0.008).all()
        assert plain.expert_load().sum() == 2 * sum(group.ranks.gather(int((batch.ids >= 0).sum())))


@setups
def test_split_experts_with_biases_and_a_norm(setup):
    run_ranks(2 if setup.kernels == "gpu" else 4, setup, _split)


def _split_checkpoint(setup, rank, size, folder):
    x = torch.randn(7, 64, generator=torch.Generator().manual_seed(rank // 2)).bfloat16()
    mesh, whole = mesh_of(size), epmoe.MoE.from_pretrained(folder, 1, "nvfp4_a16", device="cpu")
    tp = {"replicated_over": mesh["tp"], "split_over": mesh["tp"]}
    placement = [range(whole.num_experts), [1]]
    with epmoe.ExpertGroup(mesh["ep"], 7, device="cpu", placement=placement, **tp) as group:
        layer = epmoe.MoE.from_pretrained(folder, 1, "nvfp4_a16", group)
        columns = group.local_columns(whole.experts.intermediate)
        want = whole.experts.dequantize()[2][list(layer.held), :, columns]
        assert torch.equal(layer.experts.dequantize()[2], want)
        assert_rows_close(layer(x), whole(x), "nvfp4_a16")


@pytest.mark.parametrize("setup", [CPU])
def test_a_checkpoint_is_split_after_it_is_quantized(setup, tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.save("qwen3_moe", tmp_path)
    run_ranks(4, setup, _split_checkpoint, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_parts_hold_exactly_the_values_of_the_whole(family):
    gate, up, down = Case(H=48, I=400, E=1).tensors[:3]
    down[..., 144:] *= 2**-14  # `nvfp4_a8` rounds these as small beside the rest of their row
    whole = epmoe.Experts.from_dense(gate, up, down, family).dequantize(as_multiplied=True)
    expert = epmoe.formats.Expert(*(epmoe.Weight(w[0]) for w in (gate, up, down)), None, "bf16")
    columns = [own_columns(400, FAMILIES[family], part, 3) for part in range(3)]
    parts = [
        epmoe.Experts.from_each([expert], (1, 400, 48), family, up.device, columns=own)
        for own in columns
    ]
    parts = [part.dequantize(as_multiplied=True) for part in parts]
    for want, pieces, along in zip(whole, zip(*parts, strict=True), (1, 1, 2), strict=True):
        assert torch.equal(torch.cat(pieces, along), want)
    with pytest.raises(ValueError, match="split it over at most that many ranks, not 26"):
        own_columns(400, FAMILIES[family], 0, 26)


def _mismatches(setup, rank, size):
    case, mesh = Case("bf16"), mesh_of(size)
    with setup.group(split_over=mesh["tp"]) as group:
        held = range(3) if rank in (0, 2) else range(3, 6)
        layer = case.layer(setup.backend, group, held, local_expert_offset=held.start)
        with pytest.raises(ValueError, match=r"the experts \(0, 1, 2\) on rank 0 but .* on rank 1"):
            case.batch(1).through(layer)
    uneven = [dist.new_group(ranks) for ranks in ([0], [1, 2, 3])][rank > 0]
    with pytest.raises(ValueError, match="pass groups of one size"):
        setup.group(split_over=uneven)
    alone = [dist.new_group([each], timedelta(seconds=77)) for each in range(size)][rank]
    with setup.group(process_group=alone, split_over=mesh["tp"]) as group:
        made = group.ranks.process_group._get_backend(torch.device("cpu"))
        assert (group.size, made.options._timeout.seconds) == (2, 77)
    dist.new_group([0, 3])
    with pytest.raises(ValueError, match="in unequally many process groups"):
        setup.group(process_group=mesh["tp"], split_over=mesh["ep"])


@pytest.mark.parametrize("setup", [CPU])
def test_teams_that_do_not_fit_are_refused(setup):
    run_ranks(4, setup, _mismatches)
