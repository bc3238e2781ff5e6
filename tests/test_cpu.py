"""The CPU back end: each instruction set, emulated if this machine lacks it, and plain torch."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cases import KINDS, Backend, Batch, Case, assert_rows_close, same_bits
from emulated_x86 import emulated
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import epmoe
from epmoe import reference
from epmoe.formats import (
    ACTIVATIONS,
    FAMILIES,
    FLOAT_DTYPES,
    FORMATS,
    Expert,
    Matrix,
    Norm,
    Rows,
    Staging,
    codec,
)
from epmoe.kernels import cpu
from epmoe.kernels.cpu import plain
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.routes import Routes
from epmoe.kernels.workspace import allocator

CPU = torch.device("cpu")
HOST = Backend(CPU, None)
SUPPORTED = cpu.supported()
QUANTIZED = [name for name, fmt in FORMATS.items() if fmt.quantized]

needs_kernels = pytest.mark.skipif(not SUPPORTED, reason=cpu.describe())


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def _choose(monkeypatch, chosen):
    if chosen is not None and chosen not in SUPPORTED:
        if not SUPPORTED:
            pytest.skip(cpu.describe())
        chosen = emulated(monkeypatch, chosen)
    monkeypatch.setattr(cpu, "supported", lambda: () if chosen is None else (chosen,))
    assert (cpu.back_end() is plain) == (chosen is None)


def _name(chosen):
    return "plain" if chosen is None else chosen.name.replace(" ", "-")


@pytest.fixture(params=cpu.INSTRUCTION_SETS, ids=_name)
def native(request, monkeypatch):
    _choose(monkeypatch, request.param)


@pytest.fixture(params=[*cpu.INSTRUCTION_SETS, None], ids=_name)
def either(request, monkeypatch):
    _choose(monkeypatch, request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def with_rows(case, counts):
    """One route for each token, and so many tokens for each expert, in a random order."""
    batch = case.batch(sum(counts))
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return batch._replace(ids=ids[order, None])


EVERY_TILE = [1, 2, 3, 4, 5, 6, 0, 7, 8, 9, 17, 192, 193]


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_at_every_tile(either, kind):
    case = Case(kind, H=272, I=144, E=len(EVERY_TILE), K=1, biased=True)
    batch = with_rows(case, EVERY_TILE)
    batch.x[5, -1], batch.x[9, 0] = math.nan, -math.inf
    y, finite = batch.through(case.layer(HOST)), batch.x.isfinite().all(1)
    assert y[~finite].isnan().all()
    case.verify(y[finite], batch.rows(finite))


@settings(max_examples=8)
@given(st.data())
@pytest.mark.parametrize("kind", KINDS)
def test_any_shape(kind, data):
    H, I = (16 * data.draw(st.integers(1, 20)) for _ in range(2))
    E, K, tokens = (data.draw(st.integers(1, most)) for most in (7, 4, 40))
    case = Case(kind, H, I, E, K, seed=data.draw(st.integers(0, 99)), biased=True)
    batch = case.batch(tokens)
    case.verify(batch.through(case.layer(HOST)), batch)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_threads(native, threads, kind):
    case = Case(kind, H=272, I=144, E=3, biased=True)
    layer, batch = case.layer(HOST), case.batch(400)
    whole = batch.through(layer)
    threads(3)
    for rows in (slice(400), slice(1), slice(2, 5), slice(7, 20), slice(100, 250)):
        assert same_bits(batch.rows(rows).through(layer), whole[rows]), rows


@pytest.mark.parametrize("kind", ["nvfp4_a16", "mxfp4"])
def test_flushing_subnormals_changes_no_bit_and_stays_switched_on(native, threads, kind):
    case = Case(kind)
    layer, batch = case.layer(HOST), case.batch(9)
    batch.x.mul_(1e-18)  # some of FC2's products are subnormal
    want = batch.through(layer)
    threads(1)  # torch sets the mode for this thread alone, but a new one would inherit it
    try:
        assert torch.set_flush_denormal(True)
        got, flushed = batch.through(layer), torch.tensor(1e-30) * 1e-10
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(got, want) and want.any(1).all() and flushed == 0


@settings(max_examples=12)
@given(
    sides=st.tuples(st.integers(1, 40), st.integers(1, 21), st.integers(1, 300)),
    dtypes=st.tuples(*[st.sampled_from(FLOAT_DTYPES)] * 3),
)
def test_logits_are_right_and_depend_on_no_other_token(either, sides, dtypes):
    (T, E, H), generator = sides, torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape, dtype in zip([(T, H), (E, H), (E,)], dtypes, strict=True)
    )
    router = epmoe.Router(weight, bias=bias, logit_scale=0.5)
    got, want = router.logits(x), x.double() @ weight.double().T / 2 + bias
    assert ((got - want).abs() <= 1e-6 * (x.double().abs() @ weight.double().abs().T + 4)).all()
    for rows in (slice(T - 1, T), slice(1, None, 2)) if cpu.supported() else ():
        assert same_bits(router.logits(x[rows]), got[rows])


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize(
    "view", [lambda t: torch._neg_view(-t), lambda t: torch.stack([t, t + 1], -1)[..., 0]]
)
def test_logits_read_a_view_that_was_not_assigned_as_an_attribute(either, name, view):
    x, router = torch.randn(3, 32), epmoe.Router(torch.randn(5, 32), bias=torch.randn(5))
    want = router.logits(x)
    router._buffers[name] = view(getattr(router, name))  # as torch.func.functional_call does
    assert torch.allclose(router.logits(x), want, atol=1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_a_layer_that_routes_by_itself_gives_a_token_the_same_bits_in_any_batch(native, scoring):
    case, generator = Case("nvfp4_a16", H=272, E=40, K=6), torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, case.H, generator=generator) / 4 for rows in (case.E, 50))
    layer = case.layer(HOST, router=epmoe.Router(weight, scoring_func=scoring))
    whole = layer(x)  # in float32, so that the last bit of a routing weight shows
    assert whole.any(1).all()
    for size in (1, 7):
        assert same_bits(torch.cat([layer(part) for part in x.split(size)]), whole)


def every_code_at_every_scale(fmt):
    """256 columns, and a row for each scale, with a small one now and then beside it."""
    codes = torch.arange(256).expand(128, 256) % 2**fmt.bits
    codes = codes.where(codes & 0x7F != codec.NAN_E4M3, 0).byte()
    if not fmt.block:
        return Matrix(fmt, codes, None, torch.ones(()))
    scales = torch.arange(128)[:, None].repeat(1, fmt.row_blocks(256))
    scales[::3, 1] //= 2
    stored = {"e4m3": scales.clamp(max=126).byte(), "e8m0": (scales.clamp(min=12)).byte()}
    return Matrix(fmt, codes, stored.get(fmt.scale, 2.0 ** (scales - 64)), torch.ones(()))


@pytest.mark.parametrize("family", ["nvfp4_a16", "nvfp4_a8", "mxfp4", "mxfp8", "fp8", "fp8_block"])
@pytest.mark.parametrize("rows", [1, 256])  # decoded in registers, and through the cache
def test_every_code_is_decoded_exactly_at_every_scale(native, family, rows):
    from epmoe.kernels.cpu.native.gemm import gemm
    from epmoe.kernels.cpu.native.plan import make_plan

    fmt, narrows = FAMILIES[family].weights, FAMILIES[family].narrows
    matrix = every_code_at_every_scale(fmt)
    matrices = Matrices.allocate(Lanes(fmt, narrows), (1, 1, 128, 256), CPU).with_expert(
        0, [matrix]
    )
    plan = make_plan(Routes(torch.zeros(rows, 1, dtype=torch.int32), None, None, 1), 1, None)
    x, out = torch.eye(256).bfloat16(), torch.full((256, 128), math.nan).bfloat16()
    ones = torch.ones(rows, 2) if fmt.scale == "float32" else None
    for tokens, results in zip(x.split(rows), out.split(rows), strict=True):
        gemm(matrices, plan, Rows(tokens, ones), results, None)
    assert torch.equal(out.T.float(), matrix.narrowed() if narrows else matrix.products())


@pytest.mark.parametrize("depth", [16, 96, 176])
@pytest.mark.parametrize("count", [1, 17])
def test_the_main_loop_reads_nothing_behind_its_tokens(native, depth, count):
    from epmoe.kernels.cpu.native.products import products, token_dtype

    generator, packing = torch.Generator().manual_seed(0), Lanes(FORMATS["bf16"])
    w, x = (torch.randint(-9, 9, (rows, depth), generator=generator) for rows in (64, count))
    matrix = Matrix(packing.format, w.bfloat16(), None, torch.ones(()))
    words = Matrices.allocate(packing, (1, 1, 64, depth), CPU).with_expert(0, [matrix]).words
    tokens = torch.full((count, 256), math.nan, dtype=token_dtype(cpu.supported()[0]))
    tokens[:, :depth], totals = x, torch.full((count + 1, 64), math.nan)
    tile = tokens.view(count, 2, 128).transpose(0, 1).contiguous().view(torch.int32), totals
    products(1, packing, (words, None), tile, count, depth, totals)
    assert torch.equal(totals[:count], (x @ w.T).float()) and totals[count].isnan().all()


@needs_kernels
@pytest.mark.parametrize("chosen", cpu.INSTRUCTION_SETS, ids=_name)
def test_the_instructions_that_are_emulated_elsewhere_compile(monkeypatch, chosen):
    from epmoe.kernels.cpu.native.gemm import _main_loop

    monkeypatch.setattr(cpu, "supported", lambda: (chosen,))
    addresses = {_main_loop(Lanes(FORMATS[name]), chosen) for name in ("nvfp4", "fp8")}
    assert len(addresses) == 2 and all(addresses)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_layout_keeps_every_value_in_no_more_bytes_than_a_checkpoint(name):
    fmt = FORMATS[name]
    matrix = every_code_at_every_scale(fmt)
    matrices = Matrices.allocate(Lanes(fmt), (1, 1, 128, 256), CPU).with_expert(0, [matrix])
    assert torch.equal(matrices.unpack(0)[0].products(), matrix.products())
    assert matrices.words.nbytes == 128 * fmt.row_bytes(256)
    assert matrix.scales is None or matrices.scales.nbytes == matrix.scales.nbytes


@pytest.mark.parametrize("name", sorted({each.name for each in ACTIVATIONS.values()}))
def test_activations_are_as_exact_as_float32(native, name):
    from epmoe.kernels.cpu.native.activations import ACTIVATIONS
    from epmoe.kernels.cpu.native.launch import Kernel

    @Kernel
    def apply(code, g, u, out, size):
        for at in code.range(0, size, 16):
            (out + at).store(ACTIVATIONS[name]((g + at).load(16), (u + at).load(16), code.real(7)))

    sizes = torch.cat([torch.logspace(-12, 12, 200), torch.linspace(0, 120, 1400)])
    g, u = torch.cartesian_prod(torch.cat([sizes, -sizes]), torch.tensor([-90, -3, 1e-5, 6])).T
    apply(1, g.contiguous(), u.contiguous(), got := torch.empty(len(g)), len(g))
    want = reference.layer.activate(name, g.double(), u.double(), 7.0)
    # Far to the left, a result is a tiny part of its inputs, and only that part's size matters.
    assert ((got - want).abs() <= 3e-6 * want.abs() + 1e-7 * (g * u).abs() * (g < -1)).all()


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS))
def test_every_activation_in_plain_torch(monkeypatch, activation):
    _choose(monkeypatch, None)
    limits = [0.5, 2, math.inf] if ACTIVATIONS[activation].takes_limit else None
    case = Case("nvfp4_a16", E=3, activation=activation, limits=limits, biased=True)
    batch = case.batch(20)
    case.verify(batch.through(case.layer(HOST)), batch)


def awkward_rows(seed, width):
    """Of many sizes, with zero blocks, ties, values that clip, and two rows that are not finite."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(24, width, generator=generator)
    x[:8] = (x[:8] * 16).round() / 8
    x[:4, ::16] = torch.tensor([6, 448, 2688, 7.0])[:, None]
    x[8:20] *= 10 ** (torch.rand(12, 1, generator=generator) * 60 - 30)
    x[20] *= 10 ** (torch.rand(width, generator=generator) * 12 - 9)
    x[21], x[9, :128], x[22, -1], x[23, 0] = 0, -0.0, math.nan, math.inf
    return x


@settings(max_examples=10)
@given(seed=st.integers(0, 999), blocks=st.integers(1, 20), scale=st.sampled_from([None, 1.0, 0.3]))
@pytest.mark.parametrize("name", QUANTIZED)
def test_rows_get_the_bytes_and_the_values_of_plain_torch(native, name, seed, blocks, scale):
    fmt, x = FORMATS[name], awkward_rows(seed, 16 * blocks)
    staging, results = Staging(scale if fmt.tensor_scaled else None), []
    for back_end in (cpu.back_end(), plain):
        packed = Rows.allocate(*x.shape, fmt, allocator(CPU))
        back_end.convert(Rows(x), packed, fmt, staging)
        back_end.convert(packed, Rows(values := torch.empty_like(x)), fmt, staging)
        assert values[22:].isnan().any(1).all()
        results.append([part[:22] for part in (*packed, values) if part is not None])
    for got, want in zip(*results, strict=True):
        assert got.tolist() == want.tolist()


@pytest.mark.parametrize("family", ["nvfp4", "nvfp4_a8", "fp8", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_get_the_values_that_a_gpus_steps_give(either, monkeypatch, family, dtype):
    square = awkward_rows(0, 48)[:22].repeat(3, 1)[:48].to(dtype)
    dense = torch.stack([square, square.clamp(-9, 9), square * 0]).mT.contiguous().mT
    got = epmoe.Experts.from_dense(dense, dense, dense.mT, family).dequantize()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    want = epmoe.Experts.from_dense(dense, dense, dense.mT, family).dequantize()
    assert all(map(torch.equal, got, want)) and all(each.any() for each in got)


@pytest.mark.parametrize("family", ["nvfp4", "fp8", "mxfp4"])
def test_a_checkpoints_float64_weights_are_quantized_as_float32(family):
    dense = torch.randn(1, 32, 32)
    expert = Expert(*[epmoe.Weight(dense[0].double())] * 3, None, "bf16")
    got = epmoe.Experts.from_each([expert], (1, 32, 32), family, CPU).dequantize()
    want = epmoe.Experts.from_dense(dense, dense, dense, family).dequantize()
    assert all(map(torch.equal, got, want))


@needs_kernels
@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from(FLOAT_DTYPES), st.booleans())
def test_sums_are_those_of_plain_torch(seed, dtype, has_norm):
    generator, (T, K, H) = torch.Generator().manual_seed(seed), (9, 1 + seed % 5, 48)
    rows, shared = torch.randn(T * K + T, H, generator=generator).bfloat16().split([T * K, T])
    ids = torch.randint(-1, 6, (T, K), generator=generator)
    ids[4, -1], padding = 2**32 + 1, torch.arange(T) == 7
    routes = Routes(ids, padding, torch.tensor([[2, -1, 0, 1, -1, 3]], dtype=torch.int32), 6)
    rows[routes.slots().flatten() < 0] = shared[7] = math.nan
    weights = torch.randn(T, K, generator=generator).to(dtype)
    norm = Norm(torch.randn(H, generator=generator), 1e-5, 1.0) if has_norm else None
    outs, bad_ids = torch.empty(2, T, H, dtype=dtype), torch.zeros(2, 1, dtype=torch.int64)
    for back_end, out, bad_id in zip((cpu.back_end(), plain), outs, bad_ids, strict=True):
        back_end.finalize(rows, routes, weights, shared, bad_id, norm, out, False)
    assert bad_ids.tolist() == [[2**32 + 1]] * 2
    assert outs[:, 4].isnan().all() and not outs[:, 7].any()
    got, want = outs[:, torch.arange(T) != 4]
    assert_rows_close(got, want, "bf16")
    assert has_norm or torch.equal(got, want)


def test_norms_shared_experts_and_bad_ids(either):
    case, gain = Case("nvfp4_a16", biased=True), torch.linspace(0.5, 2, 144)
    other, norm = replace(case, E=1, K=1, seed=1), epmoe.RMSNorm(gain, 1e-6)
    layer = case.layer(HOST, shared=other.experts(CPU), input_norm=norm)
    batch = case.batch(12)
    batch.ids[3, 0] = case.E
    y, valid = batch.through(layer), torch.arange(12) != 3
    x = torch.nn.functional.rms_norm(batch.x.float(), [144], gain, 1e-6)
    want = reference.moe(x, *batch[1:], case.dense)
    want += reference.moe(x, torch.zeros(12, 1), torch.ones(12, 1), other.dense)
    assert_rows_close(y[valid], want[valid], case.family)
    assert y[3].isnan().all()
    with pytest.raises(ValueError, match="the expert id 6"):
        layer.check()


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", ["nvfp4_a8", "fp8", "fp8_block"])
@pytest.mark.parametrize("built_with", "01")
def test_the_interpreter_may_be_switched_after_a_layer_is_built(monkeypatch, kind, built_with):
    monkeypatch.setenv("TRITON_INTERPRET", built_with)
    old, new = (Case(kind, H=48, I=32, E=2, seed=seed) for seed in range(2))
    layer, batch = old.layer(HOST), old.batch(3)
    assert isinstance(layer.experts.fc1.packing, Lanes) == (built_with == "0")
    monkeypatch.setenv("TRITON_INTERPRET", "1" if built_with == "0" else "0")
    assert layer.kernels == ("portable" if built_with == "0" else "torch")
    old.verify(batch.through(layer), batch)
    layer.update_experts(new.experts(CPU))
    new.verify(batch.through(layer), batch)


@needs_kernels
def test_threads_may_call_one_layer_at_once(threads):
    threads(2)
    case = Case("nvfp4", H=272, I=144, activation="situ")
    layer, batches = case.layer(HOST), [case.batch(30 + seed, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Batch.through, batches, [layer] * 16))
    for batch, y in zip(batches, results, strict=True):
        assert same_bits(y, batch.through(layer))
    case.verify(results[0], batches[0])


def test_masked_batches_ignore_the_default_device():
    case = Case("nvfp4")
    experts, x, counts = case.experts(CPU), torch.randn(case.E, 2, case.H), torch.full([case.E], 2)
    with torch.device("meta"):
        y = experts.masked(x, counts)
    assert same_bits(y, experts.masked(x, counts))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_traces_plain_torch_where_there_is_no_custom_op(monkeypatch):
    rows, weights = torch.randn(4, 16), torch.rand(2, 2)
    index = torch.tensor([[3, 0], [-1, 2]])
    want = epmoe.finalize(rows, weights, index)
    monkeypatch.setattr(cpu, "_native", None)
    assert torch.equal(torch.compile(epmoe.finalize, backend="eager")(rows, weights, index), want)


def test_a_routers_logits_can_be_exported():
    class Gate(epmoe.Router):
        forward = epmoe.Router.logits

    gate, (example, x) = Gate(torch.randn(5, 32), bias=torch.randn(5)), torch.randn(2, 3, 32)
    assert torch.allclose(torch.export.export(gate, (example,)).module()(x), gate(x), atol=1e-5)


def test_make_fx_sees_a_routers_product():
    router, x = epmoe.Router(torch.arange(48.0).view(3, 16)), torch.eye(16)
    traced = make_fx(lambda x: router.logits(x))(0 * x)
    assert torch.equal(traced(x), router.weight.T)
