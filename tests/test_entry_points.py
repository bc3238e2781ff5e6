"""The other ways into a layer: quantized tokens, unfinalized rows, prepared calls, and options."""

import gc
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from cases import KINDS, Backend, Case, assert_rows_close, same_bits
from hypothesis import given
from hypothesis import strategies as st
from processes import CPU, PEER, run_ranks, run_without_the_interpreter
from replays import enable_tapes

import epmoe
from epmoe import launcher, reference
from epmoe.formats import FAMILIES, Staging
from epmoe.kernels import launch
from epmoe.options import Options
from epmoe.staging import prepare_megamoe_nvfp4_inputs
from epmoe.staging.convert import as_floats
from epmoe.staging.quantized import quantize, quantized_rows

QUANTIZED = [kind for kind in KINDS if FAMILIES[Case(kind).family].tokens.quantized]

kinds = pytest.mark.parametrize("kind", KINDS)
quantized_kinds = pytest.mark.parametrize("kind", QUANTIZED)
setups = pytest.mark.parametrize("setup", [CPU, PEER[0]])


@pytest.fixture
def here(where):
    return Backend(where, None)


@pytest.fixture
def replays(monkeypatch):
    return enable_tapes(monkeypatch)


def quantized(layer, x):
    """As the layer would quantize x. A calibrated scale is left for the layer to supply."""
    tokens = quantize(x, layer.experts.family.name, layer.token_scale)
    return tokens if layer.token_scale is None else tokens._replace(per_token_scale=None)


def test_tokens_in_torchs_dtype_for_pairs_of_e2m1(here):
    case = Case("nvfp4", H=48, I=32, E=2)
    layer, batch = case.layer(here), case.batch(6).to(here.device)
    plain = quantized(layer, batch.x)
    data = plain.data.T.contiguous().T.view(torch.float4_e2m1fn_x2)  # a prepared call copies it
    typed = plain._replace(data=data)
    assert same_bits(layer.prepare(typed, **routed(batch)).launch(), layer(plain, **routed(batch)))

    def other_ways(x):
        batches = epmoe.Quantized(*(part.view(2, 3, -1) for part in x))
        staged = epmoe.Inputs(x.data, x.scale, batch.ids, batch.weights)
        return layer.experts.masked(batches, batch.ids.new_full((2,), 3)), layer(staged)

    typed = plain._replace(data=plain.data.view(data.dtype))
    assert all(map(same_bits, other_ways(typed), other_ways(plain)))


def decoded(layer, tokens, scale):
    family = layer.experts.family
    rows = quantized_rows(epmoe.Quantized(*tokens), family, layer.experts.hidden, tokens[0].device)
    return as_floats(rows, family.tokens, Staging(scale))


def extras(case, device, **routing):
    """A router with a weight, and a gated shared expert."""
    drawn = torch.randn(case.E + 1, case.H, generator=torch.Generator().manual_seed(0)) / 8
    weight, gate = drawn.bfloat16().to(device).split(case.E)
    shared = Case("nvfp4_a16", H=case.H, I=16, E=1, seed=1).experts(device)
    return {"router": epmoe.Router(weight, **routing), "shared": shared, "shared_gate": gate}


def routed(batch):
    return {"topk_ids": batch.ids, "topk_weights": batch.weights}


def refill(bound, batch):
    for target, source in zip(bound, batch, strict=True):
        dtype = torch.uint8 if source.itemsize == 1 else source.dtype
        target.view(dtype).copy_(source.view(dtype))


@quantized_kinds
def test_quantized_tokens_give_the_bits_of_their_floats(here, kind):
    case = Case(kind)
    layer, batch = case.layer(here), case.batch(7)
    on_device = batch.to(here.device)
    tokens = quantized(layer, on_device.x)
    case.verify(layer(tokens, **routed(on_device)), batch)
    logits, padding = on_device.x[:, : case.E].float(), torch.arange(7, device=here.device) == 2
    out = torch.full_like(on_device.x, math.nan)
    assert layer(tokens, logits, is_padding=padding, out=out) is out
    assert same_bits(out, layer(on_device.x, logits, is_padding=padding))
    assert layer(quantized(layer, on_device.x[:0]), logits[:0]).shape == (0, case.H)


def test_which_tensor_scale_quantized_tokens_have(device, replays):
    case = Case("calibrated")
    layer, batch = case.layer(Backend(device, None)), case.batch(5).to(device)
    assert layer.token_scale == pytest.approx(0.0021)
    tokens = quantized(layer, batch.x)

    def scaled(scale):
        every_other = torch.full((10,), scale, device=device)
        every_other[1::2] = math.nan
        return layer(tokens._replace(per_token_scale=every_other[::2]), **routed(batch))

    calibrated, one = scaled(layer.token_scale), scaled(1.0)
    assert not same_bits(calibrated, one)
    for _ in range(2):  # these differ in nothing but the scale, so must not share a tape
        assert same_bits(layer(tokens, **routed(batch)), calibrated)
        assert same_bits(layer(epmoe.Inputs(*tokens[:2], *batch[1:])), one)
    assert len(replays) == 3


def test_a_tape_tells_the_strides_of_scales_apart(device, replays):
    case = Case()
    layer, batch = case.layer(Backend(device, None)), case.batch(5).to(device)
    data, scales, _ = quantize(batch.x, "nvfp4", 1.0)
    wide = scales.view(torch.uint8).repeat(1, 2)[:, : scales.shape[1]]
    want = layer(epmoe.Inputs(data, scales, *batch[1:]))
    for _ in range(2):
        assert same_bits(layer(epmoe.Inputs(data, wide, *batch[1:])), want)
    assert len(replays) == 1


@quantized_kinds
def test_a_router_and_a_shared_expert_see_quantized_tokens_decoded(here, kind):
    case = Case(kind)
    parts = extras(case, here.device)
    layer, x = case.layer(here, **parts), case.batch(6).x.to(here.device)
    tokens = quantized(layer, x)
    floats = decoded(layer, tokens, layer.token_scale)
    assert reference.row_errors(floats, x).max() < 0.15
    gate = epmoe.Router(parts["shared_gate"], scoring_func="sigmoid", renormalize=False)
    want = case.layer(here)(tokens, layer.router.logits(floats)).float()
    want += epmoe.MoE(parts["shared"], 1, 1, router=gate)(floats)
    assert_rows_close(layer(tokens), want, "bf16")


def test_staged_inputs_without_routing_and_with_the_weight_on_the_input(here):
    case = Case("calibrated", K=1)
    layer = case.layer(here, **extras(case, here.device, apply_router_weight_on_input=True))
    x, ids, weights = case.batch(5).to(here.device)
    data, scales, _ = quantized(layer, x)
    inputs = epmoe.Inputs(data, scales, torch.empty_like(ids), torch.empty_like(weights))
    prepare_megamoe_nvfp4_inputs(x, weights, ids, *inputs)
    floats = decoded(layer, (data, scales), 1.0)
    assert same_bits(layer(inputs), layer(floats, topk_ids=ids, topk_weights=weights))
    assert same_bits(layer(epmoe.Inputs(data, scales, None, None)), layer(floats))


@kinds
def test_unfinalized_rows_are_unweighted_and_sum_to_the_same_bits(here, kind):
    case = Case(kind)
    layer, batch = case.layer(here, held=[2, 3, 4], local_expert_offset=2), case.batch(9)
    padding = torch.arange(9) == 4
    arguments = {"is_padding": padding.to(here.device)}
    rows, weights, index = result = batch.through(layer, do_finalize=False, **arguments)
    assert (rows.dtype, index.dtype) == (torch.bfloat16, torch.int32)
    assert same_bits(weights, batch.weights)
    live = (batch.ids >= 2) & (batch.ids < 5) & ~padding[:, None]
    assert torch.equal(index.cpu() == -1, ~live) and 0 < live.sum() < live.numel()
    token, ids = live.nonzero()[:, 0], batch.ids[live][:, None]
    want = reference.moe(batch.x[token], ids, torch.ones_like(ids), case.dense)
    assert_rows_close(rows[index[index >= 0]], want, case.family)
    assert same_bits(epmoe.finalize(*result), batch.through(layer, **arguments))
    assert epmoe.finalize(*case.batch(0).through(layer, do_finalize=False)).shape == (0, case.H)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_shared_expert_is_one_more_slot(here, dtype):
    case = Case("nvfp4_a16")
    layer = case.layer(here, **extras(case, here.device))
    x = case.batch(6, dtype=dtype).x.to(here.device)
    padding = torch.arange(6, device=here.device) == 1
    result = layer(x.view(2, 3, -1), is_padding=padding, do_finalize=False)
    assert result.expert_weights[:, case.K].tolist() == [1] * 6
    assert torch.equal(result.expanded_idx_to_permuted_idx[:, case.K] == -1, padding)
    assert same_bits(epmoe.finalize(*result, out=torch.empty_like(x)), layer(x, is_padding=padding))


def test_an_id_out_of_range_leads_to_a_nan_row(here):
    case = Case("nvfp4_a16")
    layer, batch = case.layer(here), case.batch(3)
    batch.ids[1, 1], batch.weights[1, 1] = 77, 0
    rows, _, index = result = batch.through(layer, do_finalize=False)
    assert rows.isnan().all(1).nonzero().tolist() == [[index[1, 1]]]
    with pytest.raises(ValueError, match="expert id 77"):
        layer.check()
    assert same_bits(epmoe.finalize(*result), batch.through(layer))


def test_unfinalized_results_outlive_later_calls(device, replays):
    case = Case("nvfp4_a16")
    layer = case.layer(Backend(device, None))
    batches = [case.batch(4, seed) for seed in range(3)]
    results = [batch.through(layer, do_finalize=False) for batch in batches]
    assert len(replays) == 2
    for batch, result in zip(batches, results, strict=True):
        case.verify(epmoe.finalize(*result), batch)


@given(
    P=st.integers(0, 12),
    T=st.integers(0, 5),
    K=st.sampled_from([1, 3]),
    H=st.sampled_from([48, 1040]),
    stray=st.sampled_from([None, None, "P", -2, 2**32]),
    seed=st.integers(0, 99),
)
def test_finalize_takes_any_index(where, P, T, K, H, stray, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(P, H + 3, generator=generator).bfloat16()
    index = torch.randint(-1, P, (K, T), generator=generator).T
    weights = torch.randn(T, K, generator=generator).masked_fill(index == -1, math.nan)
    rows[~torch.isin(torch.arange(P), index.flatten())] = math.nan
    want = torch.zeros(T, H)
    for t, k in (index >= 0).nonzero().tolist():
        want[t] += weights[t, k] * rows[index[t, k], 3:].float()
    if stray is not None and T:
        index[0, -1], want[0] = P if stray == "P" else stray, math.nan
    out = torch.zeros(H, T, device=where).T
    got = epmoe.finalize(rows.to(where)[:, 3:], weights.to(where), index.to(where), out=out)
    assert got is out
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


def test_finalize_into_its_own_rows(where):
    rows = torch.arange(4.0, device=where)[:, None].repeat(1, 48)
    index = torch.tensor([[3], [2], [1], [0]], device=where)
    epmoe.finalize(rows, torch.ones(4, 1, device=where), index, out=rows)
    assert rows[:, 0].tolist() == [3, 2, 1, 0]


@kinds
def test_a_prepared_call_reads_its_tensors_at_each_launch(here, kind):
    case = Case(kind)
    layer, bound = case.layer(here), case.batch(4).to(here.device)
    out = torch.zeros_like(bound.x)
    prepared = layer.prepare(bound.x, **routed(bound), out=out)
    assert not out.any()
    for seed in (1, 2):
        refill(bound, case.batch(4, seed))
        assert prepared.launch() is out
        case.verify(out, case.batch(4, seed))


def test_a_prepared_call_is_taped_at_any_size_and_copies_what_it_must(device, replays, monkeypatch):
    monkeypatch.setattr(launcher, "_MAX_TAPED_TOKENS", 0)
    case = Case("nvfp4_a16")
    layer = case.layer(Backend(device, None))
    bound = [part.T.contiguous().T for part in case.batch(4).to(device)]
    padding = torch.zeros(8, dtype=torch.bool, device=device)[::2]
    out = torch.zeros_like(bound[0])
    with torch.inference_mode():
        prepared = layer.prepare(
            bound[0], topk_ids=bound[1], topk_weights=bound[2], is_padding=padding, out=out
        )
    for seed in range(3):
        refill(bound, case.batch(4, seed))
        padding[seed] = True
        prepared.launch()
        assert same_bits(out, case.batch(4, seed).through(layer, is_padding=padding))
    assert len(replays) == 2


@quantized_kinds
def test_a_prepared_call_with_everything_follows_a_changed_router(device, replays, kind):
    case = Case(kind, I=32)
    layer, twin = (case.layer(Backend(device, None), **extras(case, device)) for _ in range(2))
    tokens = quantized(layer, case.batch(3).x.to(device))
    # No kernel can read these as they lie.
    tokens = tokens._make(p if p is None else p.new_empty(*p.shape, 2)[..., 0] for p in tokens)
    prepared = layer.prepare(tokens, do_finalize=False)
    for seed, factor in enumerate((1.0, 1.0, 3.0)):
        layer.router.routed_scaling_factor = twin.router.routed_scaling_factor = factor
        fresh = quantized(layer, case.batch(3, seed).x.to(device))
        refill(*([part for part in each if part is not None] for each in (tokens, fresh)))
        twin.forget_buffers()
        assert prepared.launch() is prepared.output
        assert same_bits(epmoe.finalize(*prepared.output), twin(fresh))
    assert len(replays) == 1


def test_a_prepared_call_does_not_follow_its_layer_to_another_device(here):
    layer, batch = Case().layer(here), Case().batch(2).to(here.device)
    prepared = layer.prepare(batch.x, **routed(batch))
    layer.to("meta")
    with pytest.raises(RuntimeError, match=r"has moved .* prepare it again"):
        prepared.launch()


def test_options_reach_the_shared_expert_and_change_no_bit(device, replays, monkeypatch):
    case, backend = Case("nvfp4_a16"), Backend(device, None)
    x, parts = case.batch(3).x.to(device), extras(case, device)
    want = case.layer(backend, **parts)(x)
    options = {"plan": 16, "reserved_sms": 1, "enable_pdl": False, "poison": True}
    layer = case.layer(backend, **parts, **options)
    assert layer._options == layer.shared._options == Options(None, **options)
    dependent, run = set(), launch.Kernel.__call__

    def spy(*arguments):
        dependent.add(launch._dependent.get())
        run(*arguments)

    monkeypatch.setattr(launch.Kernel, "__call__", spy)
    prepared = layer.prepare(x)
    for y in (layer(x), layer(x), prepared.launch(), prepared.launch()):
        assert same_bits(y, want)
    assert dependent == {False} and not replays


def _on_ranks(setup, rank, size, kinds):
    device, cases = setup.backend.device, [Case(kind, H=128, I=128) for kind in kinds]
    with setup.group(max_tokens=4) as group, pytest.MonkeyPatch.context() as monkeypatch:
        layers = [case.layer(setup.backend, group) for case in cases]
        with pytest.raises(RuntimeError, match=r"call group.warmup\(\)"):
            _ = layers[0].token_scale
        group.warmup()
        replays = enable_tapes(monkeypatch) if setup.transport == "peer" else None
        for case, layer in zip(cases, layers, strict=True):
            first, second = (case.batch(4 * rank, seed).to(device) for seed in range(2))
            kept = first.through(layer, do_finalize=False)
            x = quantized(layer, first.x) if case.kind in QUANTIZED else first.x
            prepared = layer.prepare(x, **routed(first))
            want = prepared.launch().clone()
            case.verify(want, case.batch(4 * rank))
            refill(first[1:], second[1:])
            case.verify(prepared.launch(), case.batch(4 * rank, 1)._replace(x=first.x.cpu()))
            assert same_bits(epmoe.finalize(*kept), want)
        assert replays is None or len(replays) == len(cases)
        group.check()
        fabric = group._fabric
        heap = replays and weakref.ref(fabric._heap.views[rank].untyped_storage())
        del fabric
    with pytest.raises(epmoe.GroupError, match="closed"):
        prepared.launch()
    gc.collect()
    assert not heap or heap() is None


@setups
def test_all_entry_points_on_a_busy_and_an_idle_rank(setup):
    run_ranks(2, setup, _on_ranks, KINDS)


def _agreed_scale(setup, rank, size):
    case = Case(H=128)  # so that a slice of the inputs is aligned like any other tokens
    with setup.group() as group, pytest.MonkeyPatch.context() as monkeypatch:
        experts = case.experts(setup.backend.device, group.local_experts(case.E))
        experts = experts.calibrated(2.0 ** (rank - 9), torch.full((3,), 0.01))
        layer = epmoe.MoE(experts, case.E, case.K, group=group)
        group.warmup()
        assert layer.token_scale == 2.0**-8
        if setup.transport == "peer":
            enable_tapes(monkeypatch)
        batch = case.batch(3, rank)
        tokens = quantized(layer, batch.x)
        assert same_bits(layer(tokens, **routed(batch)), batch.through(layer))
        if setup.transport == "peer":  # a tape must not take what the transport would refuse
            dist.barrier()
            later = epmoe.Quantized(*(view[2:] for view in group.inputs(5)[:2]))
            with pytest.raises((ValueError, epmoe.GroupError)):
                layer(later, **routed(batch))


@setups
def test_quantized_tokens_have_the_scale_that_the_ranks_agreed_on(setup):
    run_ranks(2, setup, _agreed_scale)


def _failure(setup, rank, size):
    case = Case("nvfp4_a16")
    with setup.group(max_tokens=2) as group:
        layer, batch = case.layer(setup.backend, group), case.batch(2)
        batch.ids[0] = -1
        prepared = layer.prepare(batch.x, **routed(batch), do_finalize=False)
        assert epmoe.finalize(*prepared.launch()).isfinite().all()
        dist.barrier()
        if rank == 1:
            with pytest.raises(ValueError, match="got 3 tokens but max_tokens is 2"):
                layer.prepare(case.batch(3).x, **routed(case.batch(3)))
        elif setup.transport == "peer":
            group.raise_if_failed = lambda: None  # as when the news has not reached the host
            result = prepared.launch()
            assert result.rows.isnan().all() and epmoe.finalize(*result).isnan().all()
            del group.raise_if_failed
        with pytest.raises(epmoe.GroupError, match="rank 1 was given 3 tokens"):
            prepared.launch()


@setups
def test_prepared_and_unfinalized_calls_after_a_failure(setup):
    run_ranks(2, setup, _failure)


@pytest.mark.interpreter
@pytest.mark.parametrize("architecture", [80, 90])
def test_what_is_compiled_for_an_absent_gpu(architecture):
    run_without_the_interpreter("-m", "offline_entry_points", str(architecture))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"enable_pdl": False, "plan": 128}], ids=["pdl", "plain"])
def test_a_prepared_call_in_a_graph(device, replays, options):
    case, backend = Case(), Backend(device, None)
    layer, bound = case.layer(backend, **options), case.batch(1100).to(device)
    prepared = layer.prepare(bound.x, **routed(bound), do_finalize=False)
    epmoe.finalize(*prepared.launch())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = epmoe.finalize(*prepared.launch())
    assert len(replays) == 1
    for seed in (1, 2):
        refill(bound, case.batch(1100, seed))
        graph.replay()
        assert same_bits(y, bound.through(layer))
