"""One rank's layer against the reference and the contract, on every back end."""

import copy
import io
import math

import pytest
import torch
from cases import (
    CALIBRATED,
    KINDS,
    Batch,
    Case,
    assert_rows_close,
    columns,
    probe_batch,
    probe_layer,
    same_bits,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import epmoe
from epmoe import reference
from epmoe.formats import ACTIVATIONS
from epmoe.kernels import workspace

kinds = pytest.mark.parametrize("kind", KINDS)


@kinds
def test_matches_the_reference(backend, kind):
    case = Case(kind)
    layer = case.layer(backend)
    for tokens in (0, 1, 7, 129):
        batch = case.batch(tokens)
        case.verify(batch.through(layer), batch)
    layer.check()


def test_the_comparison_rejects_zeros_and_one_bad_row():
    case = Case()
    batch = case.batch(40)
    right = reference.moe(*batch, case.dense)
    for wrong in (0 * right, right.index_fill(0, torch.tensor(17), 0), right * 1.02):
        with pytest.raises(AssertionError):
            case.verify(wrong, batch)


@settings(max_examples=8)
@given(
    kind=st.sampled_from(KINDS),
    H=st.sampled_from([16, 48, 272]),
    I=st.sampled_from([16, 80, 176]),
    E=st.integers(1, 9),
    K=st.sampled_from([1, 3]),
    tokens=st.integers(1, 40),
)
def test_any_shape(backend, kind, H, I, E, K, tokens):
    case = Case(kind, H, I, E, K)
    batch = case.batch(tokens)
    case.verify(batch.through(case.layer(backend)), batch)


def test_the_largest_e_and_k(backend):
    case = Case("nvfp4_a16", H=16, I=16, E=4096, K=32)
    held = range(4000, 4096)
    batch = case.batch(40)
    batch.ids[:, 0] = 4095
    layer = case.layer(backend, held=held, local_expert_offset=4000)
    case.verify(batch.through(layer), batch._replace(ids=batch.ids.where(batch.ids >= 4000, -1)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_with_limits_and_biases(backend, activation):
    limits = [0.5, 1, 2, 3, 5, math.inf] if ACTIVATIONS[activation].takes_limit else None
    case = Case("nvfp4_a16", activation=activation, limits=limits, biased=True)
    batch = case.batch(20)
    batch.x[3, 5] = math.inf  # no clamp may hide it
    y = batch.through(case.layer(backend))
    assert y[3].isnan().all()
    finite = torch.arange(20) != 3
    case.verify(y[finite], batch.rows(finite))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["nvfp4", "bf16"])
def test_output_has_the_dtype_and_shape_of_x(backend, kind, dtype):
    case = Case(kind)
    batch = case.batch(6, dtype=dtype)
    y = Batch(*(part.unflatten(0, (2, 3)) for part in batch)).through(case.layer(backend))
    assert (y.dtype, y.shape) == (dtype, (2, 3, case.H))
    case.verify(y.flatten(0, 1), batch)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in CALIBRATED])
def test_tiny_and_huge_rows_keep_their_accuracy(backend, kind):
    case = Case(kind)
    batch = case.batch(12)
    batch.x.mul_(torch.tensor([1e-6, 1, 1e6]).repeat(4)[:, None])
    y = batch.through(case.layer(backend))
    case.verify(y, batch)
    unrounded = reference.DenseExperts(*case.tensors[:3], "bf16")
    assert reference.row_errors(y.cpu(), reference.moe(*batch, unrounded)).max() < 0.5


@kinds
def test_a_non_finite_token_spoils_only_its_own_row(backend, kind):
    case = Case(kind)
    layer, batch = case.layer(backend), case.batch(20)
    clean = batch.through(layer)
    batch.x[2, 0], batch.x[9, -1], batch.x[11] = math.nan, math.inf, -math.inf
    y, bad = batch.through(layer), ~batch.x.isfinite().all(1)
    assert y[bad].isnan().all()
    assert same_bits(y[~bad], clean[~bad])


@kinds
def test_stale_scratch_and_padding_reach_no_token(backend, kind, monkeypatch):
    case = Case(kind)
    layer, batch = case.layer(backend), case.batch(33)
    clean = batch.through(layer)

    def poisoned(device):
        def empty(shape, dtype):
            memory = torch.full((math.prod(shape) * dtype.itemsize,), 0xFF, dtype=torch.uint8)
            return memory.view(dtype).view(shape).to(device)

        return empty

    assert epmoe.kernels.inbox.allocator is workspace.allocator
    monkeypatch.setattr(epmoe.kernels.inbox, "allocator", poisoned)
    padding = torch.arange(33) % 3 == 0
    batch.x[padding], batch.ids[padding], batch.weights[padding] = math.nan, 99, math.nan
    y = batch.through(layer, is_padding=padding.to(backend.device))
    assert same_bits(y[~padding], clean[~padding])
    assert (y[padding] == 0).all()
    layer.check()


@pytest.mark.parametrize("family", ["nvfp4", "nvfp4_a16", "bf16"])
@pytest.mark.parametrize(("H", "I"), [(128, 128), (144, 16), (400, 176)])
def test_the_probe_is_exact(backend, family, H, I):
    layer = probe_layer(backend, family, H=H, I=I, at_end=True)
    assert columns(probe_batch(H=H, at_end=True).through(layer)) == [1.5, 7.5]


def test_a_plan_of_several_programs_with_every_token_to_one_expert(backend):
    case = Case("nvfp4_a16", H=16, I=16, E=3, K=8)
    batch = case.batch(270)
    batch.ids[:200] = 1
    case.verify(batch.through(case.layer(backend)), batch)


def test_partial_sums_cover_only_the_experts_held(backend):
    case = Case("nvfp4_a16")
    batch = case.batch(20)
    shared = Case("nvfp4_a16", E=1).experts(backend.device)
    by_range = case.layer(backend, held=[2, 3, 4], local_expert_offset=2, shared=shared)
    by_map = case.layer(backend, held=[4, 2, 3], expert_map=torch.tensor([-1, -1, 1, 2, 0, -1]))
    held = batch.ids.where((batch.ids >= 2) & (batch.ids < 5), -1)
    for layer in (by_range, by_map):
        case.verify(batch.through(layer), batch._replace(ids=held))
        layer.check()


def test_views_and_in_place_output(backend):
    case = Case()
    layer, batch = case.layer(backend), case.batch(9).to(backend.device)
    want = batch.through(layer)
    for start in (16, 3):  # rows that kernels can and cannot address directly
        wide = torch.zeros(9, 192, dtype=torch.bfloat16, device=backend.device)
        x = wide[:, start : start + case.H].copy_(batch.x)
        ids = batch.ids.T.contiguous().T
        assert layer(x, topk_ids=ids, topk_weights=batch.weights, out=x) is x
        assert same_bits(x, want)
        assert not wide[:, :start].any() and not wide[:, start + case.H :].any()
    out = torch.zeros(3, 3, case.H, dtype=torch.bfloat16, device=backend.device).transpose(0, 1)
    batch._replace(x=batch.x.view(3, 3, -1)).through(layer, out=out)
    assert same_bits(out.flatten(0, 1), want)


@pytest.mark.parametrize("gated", [False, True])
def test_router_and_shared_expert(backend, gated):
    case, common = Case("nvfp4_a16"), Case("bf16", I=48, E=1, seed=1)
    weight, gate = torch.randn(7, case.H, generator=torch.Generator().manual_seed(0)).split(6)
    layer = case.layer(
        backend,
        router=epmoe.Router(weight / 8, routed_scaling_factor=2.5).to(backend.device),
        shared=common.experts(backend.device),
        shared_gate=gate.to(backend.device) / 8 if gated else None,
    )
    x = case.batch(11).x
    logits = x.float() @ weight.T / 8
    weights, ids = reference.route(logits, case.K, routed_scaling_factor=2.5)
    share = (x.float() @ gate.T / 8).sigmoid() if gated else torch.ones(11, 1)
    want = reference.moe(x, ids, weights, case.dense)
    want += reference.moe(x, torch.zeros(11, 1), share, common.dense)
    x, logits = x.to(backend.device), logits.to(backend.device)
    assert_rows_close(layer(x), want, case.family)
    assert_rows_close(layer(x, router_logits=logits), want, case.family)


def test_staged_inputs_use_a_tensor_scale_of_one(backend):
    case = Case()
    batch = case.batch(9)
    shapes = [(case.H // 2, torch.uint8), (case.H // 16, torch.uint8), (2, torch.int64)]
    buffers = [torch.empty(9, n, dtype=d, device=backend.device) for n, d in shapes]
    inputs = epmoe.Inputs(*buffers, torch.empty(9, 2, device=backend.device))
    x, ids, weights = batch.to(backend.device)
    epmoe.staging.prepare_megamoe_nvfp4_inputs(x, weights, ids, *inputs)
    dense = reference.DenseExperts(**{**vars(case.dense), "token_scale": 1.0})
    assert_rows_close(case.layer(backend)(inputs), reference.moe(*batch, dense), "nvfp4")


def test_casting_a_model_leaves_the_layer_as_it_is(backend):
    case = Case()
    router = epmoe.Router(torch.randn(6, case.H), e_score_correction_bias=torch.randn(6))
    layer, x = case.layer(backend, router=router.to(backend.device)), case.batch(5).x
    want = layer(x.to(backend.device))
    assert same_bits(torch.nn.Sequential(layer).half()(x.to(backend.device)), want)


def test_autocast_and_copying_change_nothing(backend):
    case = Case()
    layer, batch = case.layer(backend), case.batch(9)
    want, twin = batch.through(layer), copy.deepcopy(layer)
    assert twin.experts.fc1.words.data_ptr() != layer.experts.fc1.words.data_ptr()
    with torch.autocast(backend.device.type):
        assert same_bits(batch.through(twin), want)
    with pytest.raises(TypeError, match="in memory only"):
        torch.save(layer, io.BytesIO())
