"""Between the inbox and the returns: main loops, launch options, masked batches, the self-check."""

import math

import pytest
import torch
from cases import KINDS, Backend, Batch, Case, same_bits

import epmoe
from epmoe import reference, selfcheck
from epmoe.compute import Compute, find_main_loop
from epmoe.formats import FAMILIES
from epmoe.kernels import problem
from epmoe.staging import quantize

BLOCK_SCALED = ["nvfp4", "calibrated", "mxfp8"]


@pytest.mark.parametrize("kind", BLOCK_SCALED)
@pytest.mark.parametrize(("H", "I", "activation"), [(144, 80, "silu"), (528, 272, "relu2_no_mul")])
def test_the_blackwell_loop(device, kind, H, I, activation):
    case = Case(kind, H, I, E=3, activation=activation, biased=True)
    layer = case.layer(Backend(device, "blackwell"), poison=True)
    for tokens in (3, 60):  # both tiles
        batch = case.batch(tokens)
        batch.x[1, -1] = math.nan
        y, finite = batch.through(layer), torch.arange(tokens) != 1
        assert y[1].isnan().all()
        case.verify(y[finite], batch.rows(finite))


@pytest.mark.parametrize(
    ("capability", "family", "loop"),
    [
        *(((8, minor), "nvfp4", "portable") for minor in (0, 9)),
        *(((9, 0), family, "hopper") for family in FAMILIES),
        *(((major, 0), f, "blackwell") for major in (10, 12) for f in ("nvfp4", "mxfp8")),
        *(((10, 0), family, "portable") for family in ("nvfp4_a16", "mxfp4", "fp8_block", "bf16")),
        *((capability, "nvfp4_a8", "portable") for capability in ((8, 0), (10, 0), (12, 0))),
    ],
)
def test_each_generation_gets_its_loop(monkeypatch, capability, family, loop):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert find_main_loop(None, FAMILIES[family], torch.device("cuda", 0)).name == loop


@pytest.mark.parametrize("family", ["nvfp4", "mxfp8"])
def test_weights_change_their_layout_with_their_device_and_keep_their_values(monkeypatch, family):
    experts, loop = Case(family).experts("cpu"), epmoe.compute.Blackwell
    with monkeypatch.context() as patch:
        patch.setattr(epmoe.experts, "find_packing", lambda _, f, __: loop.packing(f))
        moved = experts.to("cpu")
    assert moved.fc1.packing == loop.packing(experts.family) != experts.fc1.packing
    assert all(map(torch.equal, moved.dequantize(), experts.dequantize()))
    assert torch.equal(moved.to("cpu").fc2.words, experts.fc2.words)


@pytest.mark.parametrize("kind", ["nvfp4_a16", "fp8_block"])
def test_no_launch_option_changes_a_bit(backend, kind):
    case = Case(kind, H=48, I=32, E=2)
    batch = case.batch(45)
    want = batch.through(case.layer(backend))
    for options in ({"plan": 8}, {"plan": 32}, {"plan": 256, "poison": True}):
        assert same_bits(batch.through(case.layer(backend, **options)), want), options
    assert same_bits(batch.through(case.layer(backend, reserved_sms=8, plan=64)), want)


def test_the_plan_sets_the_tiles_and_poison_fills_the_scratch(device, monkeypatch):
    case, seen = Case("nvfp4_a16", H=48, I=32, E=2), []
    layer = case.layer(Backend(device, None), plan=32, poison=True)
    batch = case.batch(90)
    batch.through(layer)
    monkeypatch.setattr(layer, "_compute", lambda ib, f=layer._compute: seen.append(ib) or f(ib))
    batch.through(layer)
    (plan, _, middle), routes = seen[0].workspace, int((batch.ids >= 0).sum())
    sizes = plan.tiles[2 : 2 + plan.tiles[0, 2], 2]
    assert sizes.max() == 32 and sizes.sum() == routes < len(middle.data)
    assert middle.data[routes:].isnan().all() and (plan.sources[routes:] == -1).all()


@pytest.mark.gpu
def test_reserved_sms_shrink_the_grid_to_one_program_for_each_other_sm(device):
    case, sms = Case("nvfp4_a16"), torch.cuda.get_device_properties(device).multi_processor_count
    layer, batch = case.layer(Backend(device, None), reserved_sms=32), case.batch(20)
    batch.through(layer)
    tape = next(iter(layer._launcher.tapes.values()))
    assert [arguments.values[0] for _, arguments in tape._launches].count(sms - 32) == 2
    with pytest.raises(ValueError, match=f"reserved_sms is {sms}; pass an integer from 0 to"):
        case.layer(Backend(device, None), reserved_sms=sms)


def masked_batch(case, counts, most, dtype=torch.bfloat16):
    batch = case.batch(case.E * most, dtype=dtype)
    live = (torch.arange(most) < counts[:, None]).flatten()
    batch.x[~live] = math.nan
    ids = torch.arange(case.E).repeat_interleave(most)[:, None]
    return Batch(batch.x, ids, torch.ones(len(ids), 1)), live


@pytest.mark.parametrize("kind", KINDS)
def test_masked_batches(where, kind):
    case, counts = Case(kind, H=48, I=32, E=5), torch.tensor([20, 0, 3, 99, -1], dtype=torch.int32)
    (batch, live), experts = masked_batch(case, counts, 20), case.experts(where)
    x, out = batch.x.to(where), torch.full((5, 20, 48), 7, dtype=torch.bfloat16, device=where)
    assert experts.masked(x.view(5, 20, -1), counts.to(where), 4, out) is out
    y = out.flatten(0, 1).cpu()
    case.verify(y[live], batch.rows(live))
    assert (y[~live] == 7).all()
    if experts.family.tokens.quantized:
        parts = quantize(x, case.family, case.token_scale)
        sent = epmoe.Quantized(*(p if p is None else p.unflatten(0, (5, 20)) for p in parts))
        assert same_bits(experts.masked(sent, counts.to(where)).flatten(0, 1)[live], y[live])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_masked_batches_in_place_and_in_their_own_dtype(where, dtype):
    case, counts = Case("bf16", H=48, I=32, E=3), torch.tensor([1, 5, 2])
    (batch, live), experts = masked_batch(case, counts, 5, dtype), case.experts(where)
    x = batch.x.view(3, 5, -1).to(where).clone()
    assert experts.masked(x, counts.to(where), out=x) is x
    case.verify(x.flatten(0, 1)[live], batch.rows(live))
    assert experts.masked(x[:, :0], counts.to(where)).shape == (3, 0, 48)
    with pytest.raises(ValueError, match=r"masked_m has shape \[2\]; pass one of shape \[3\]"):
        experts.masked(x, counts[:2].to(where))


def test_masked_batches_run_the_main_loop_that_is_named(device, monkeypatch):
    case, counts = Case("nvfp4", H=48, I=32, E=2), torch.tensor([3, 1])
    (batch, live), experts, loops = masked_batch(case, counts, 3), case.experts(device), []
    call = Compute.__call__
    monkeypatch.setattr(Compute, "__call__", lambda c, x: loops.append(c.main_loop) or call(c, x))
    for name in ("blackwell", "portable"):
        y = experts.masked(batch.x.view(2, 3, -1).to(device), counts.to(device), main_loop=name)
        assert loops[-1].name == name
        case.verify(y.flatten(0, 1)[live], batch.rows(live))


@pytest.fixture
def unknown_gpu(monkeypatch, device):
    """Counts the comparisons with the reference."""
    runs, moe = [], reference.moe
    monkeypatch.setattr(selfcheck, "platform", lambda _: "sm_130 with Triton 4.0")
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setattr(reference, "moe", lambda *a: runs.append(1) or moe(*a))
    if device.type == "cpu":  # the interpreter is slow
        monkeypatch.setattr(selfcheck, "_ROWS", (2, 19))
        monkeypatch.setattr(selfcheck, "_HIDDEN", 160)
        monkeypatch.setattr(selfcheck, "_INTERMEDIATE", 48)
    return runs


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_gpu_is_checked_once_and_passes(device, unknown_gpu, kind):
    for seed in range(2):
        Case(kind, seed=seed).layer(Backend(device, None))
    assert unknown_gpu == [1]


@pytest.mark.parametrize("kind", BLOCK_SCALED)
def test_the_blackwell_loop_passes_with_limits_and_biases(device, unknown_gpu, kind):
    Case(kind, activation="swigluoai", biased=True).layer(Backend(device, "blackwell"))
    assert unknown_gpu == [1]


@pytest.mark.parametrize(
    ("activation", "absent"),
    [("silu", (0, 1)), ("silu", (2,)), ("silu", (0, 2)), ("silu", (1,)), ("relu2_no_mul", (2,))],
)
def test_any_bias_may_be_absent(backend, unknown_gpu, monkeypatch, activation, absent):
    case = Case("bf16", H=48, I=32, E=2, activation=activation, biased=True)
    case.tensors = [None if i - 3 in absent else t for i, t in enumerate(case.tensors)]
    if backend.main_loop is None:  # the self-check has no torch back end
        monkeypatch.setattr(selfcheck, "platform", lambda _: None)
    batch = case.batch(9)
    case.verify(batch.through(case.layer(backend)), batch)


@pytest.mark.parametrize("kind", ["nvfp4", "fp8", "mxfp4"])
def test_kernels_that_are_wrong_are_refused(device, unknown_gpu, monkeypatch, kind):
    of = problem.Problem.of

    def five_percent_off(matrices, *rest):
        return of(matrices, *rest)._replace(alphas=matrices.alphas * 1.016)

    monkeypatch.setattr(problem.Problem, "of", five_percent_off)
    case = Case(kind)
    with pytest.raises(RuntimeError, match=f"'{kind}' give wrong results on sm_130 with Triton 4"):
        case.layer(Backend(device, None))
    x = torch.ones(case.E, 1, case.H, device=device)
    with pytest.raises(RuntimeError, match="wrong results"):
        case.experts(device).masked(x, torch.ones(case.E, dtype=torch.int32, device=device))
