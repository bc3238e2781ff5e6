"""The router's kernels and its CPU path, against the reference."""

import os
import subprocess
import sys
from math import inf, nan
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epmoe.kernels import logits as logits_kernel
from epmoe.kernels.launch import compile_only
from epmoe.reference.routing import route
from epmoe.router import METHODS, Router

# The interpreter computes with numpy, which warns of every overflow and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

E, K, H = 48, 4, 80  # shared by most tests, so that they share compiled kernels too
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def biased(experts=E):
    return {"e_score_correction_bias": randn(experts, seed=1) / 4, "routed_scaling_factor": 2.5}


def groups(count, kept):
    return {"num_expert_group": count, "topk_group": kept}


SIGMOID = {"scoring_func": "sigmoid"}
RAW = {"renormalize": False}
ON_LOGITS = {"select_on_logits": True}
DEEPSEEK = {**SIGMOID, **biased(), **groups(6, 2)}
# For each name: what a model supplies, and what the name must add to that.
NAMED = {
    "Default": ({}, RAW),
    "Renormalize": ({}, {}),
    "DeepSeekV3": (biased() | groups(6, 2), SIGMOID),
    "Llama4": ({}, SIGMOID | RAW),
    "RenormalizeNaive": ({}, {}),
    "TopK": ({}, {"scoring_func": "identity", **RAW}),
    "SigmoidRenorm": ({}, SIGMOID),
    "MiniMax2": (biased() | {"epsilon": 0.5}, SIGMOID),
    "Sigmoid": ({}, SIGMOID | RAW),
    "TopKSigmoid": ({}, SIGMOID | RAW),
    "LogitBiasSigmoidRenorm": (biased(), SIGMOID | ON_LOGITS),
    "LogitBiasSigmoid": (biased(), SIGMOID | RAW | ON_LOGITS),
    "DeepseekV4": (biased(), {"scoring_func": "sqrtsoftplus"}),
}


@pytest.fixture
def run(where):
    """`Router.logits` and `Router.select` of one implementation. Results come back on the CPU."""

    def logits(router, x):
        return router.to(where).logits(x.to(where)).cpu()

    def select(router, z, top_k=K):
        return tuple(part.cpu() for part in router.to(where).select(z.to(where), top_k))

    return SimpleNamespace(logits=logits, select=select, device=where)


def assert_routes(got, want, rtol=1e-5):
    torch.testing.assert_close(got[1], want[1], rtol=0, atol=0)
    torch.testing.assert_close(got[0], want[0], rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("method", NAMED | METHODS)
def test_named_methods(run, method, dtype):
    supplied, implied = NAMED[method]
    router, z = Router.named(method, **supplied), (randn(7, E) * 2).to(dtype)
    assert_routes(run.select(router, z), route(z, K, **supplied, **implied))
    assert router.apply_router_weight_on_input == (method == "Llama4")


@pytest.mark.parametrize(
    ("experts", "top_k", "dtype", "arguments"),
    [
        (1, 1, FP32, {}),
        (32, 32, FP16, RAW),
        (288, 22, BF16, biased(288) | RAW),
        (4096, 9, BF16, SIGMOID),
        (160, 6, FP32, groups(8, 3) | RAW),
        (210, 7, FP32, SIGMOID | biased(210) | groups(3, 2)),
        (64, 6, FP32, SIGMOID | biased(64) | groups(32, 3)),
        # Two or four lanes for a token.
        (8, 2, FP32, {}),
        (7, 2, BF16, biased(7) | RAW),
        (16, 1, BF16, SIGMOID | RAW),
        (30, 3, FP32, RAW),
        (32, 4, BF16, {}),
    ],
)
def test_shapes_and_types(run, experts, top_k, dtype, arguments):
    z = (randn(3, experts) - 3).to(dtype)  # negative, so that padding read as 0 would win
    assert_routes(run.select(Router(**arguments), z, top_k), route(z, top_k, **arguments))


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "top_k", "count", "kept"),
    [(E, K, 6, 2), (8, 2, 2, 1), (15, 2, 3, 1), (32, 4, 4, 2)],
)
def test_groups(run, experts, top_k, count, kept, scoring_func, with_bias):
    ungrouped = {"scoring_func": scoring_func} | (biased(experts) if with_bias else {})
    arguments, z = ungrouped | groups(count, kept), randn(12, experts) * 2
    want = route(z, top_k, **arguments)
    assert not torch.equal(want[1], route(z, top_k, **ungrouped)[1])
    assert_routes(run.select(Router(**arguments), z, top_k), want)


def test_softplus_of_extreme_logits(run):
    z = torch.tensor([[-60.0], [-15.0], [15.0], [200.0]]) + randn(4, E)
    arguments = {"scoring_func": "sqrtsoftplus", **biased()}
    assert_routes(run.select(Router(**arguments), z), route(z, K, **arguments))


@pytest.mark.parametrize(
    ("experts", "arguments"),
    [(E, {}), (12, {}), (E, DEEPSEEK | {"e_score_correction_bias": torch.ones(E)})],
)
def test_degenerate_rows_get_the_first_experts_and_disturb_no_others(run, experts, arguments):
    router, clean = Router(**arguments), randn(8, experts)
    z = clean.clone()
    z[::2] = torch.tensor([[nan], [-inf], [inf], [0.0]])
    z[6, ::2] = -0.0
    weights, ids = run.select(router, z)
    assert ids[::2].tolist() == [list(range(K))] * 4
    assert_routes((weights[1::2], ids[1::2]), run.select(router, clean[1::2]), rtol=0)


def test_underflowed_sigmoids_renormalize_to_zero(run):
    weights, _ = run.select(Router(**DEEPSEEK), torch.full((1, E), -120.0))
    assert weights.tolist() == [[0.0] * K]


def test_factor_is_applied_once(run):
    weights, _ = run.select(Router(routed_scaling_factor=2.5), torch.ones(1, E))
    torch.testing.assert_close(weights, torch.full((1, K), 2.5 / K))


def test_no_tokens(run):
    router = Router(randn(E, H), **DEEPSEEK)
    weights, ids = run.select(router, run.logits(router, torch.empty(0, H)))
    assert (weights.shape, weights.dtype) == ((0, K), FP32)
    assert (ids.shape, ids.dtype) == ((0, K), torch.int32)


@pytest.mark.parametrize("experts", [E, 12])
@given(
    background=st.sampled_from([-inf, -1.0, 0.0]),
    entries=st.dictionaries(
        st.integers(0, E - 1), st.sampled_from([nan, -nan, inf, -inf, -0.0, -2.0, 1.0, 1 + 2**-23])
    ),
    grouped=st.booleans(),
)
def test_ties_and_non_finite_logits(run, experts, background, entries, grouped):
    z = torch.tensor([[entries.get(expert, background) for expert in range(experts)]])
    arguments = groups(6 if experts == E else 3, 2) if grouped else {}
    assert_routes(run.select(Router(**arguments), z), route(z, K, **arguments))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "arguments"),
    [(9, E, K, DEEPSEEK), (67, 8, 2, RAW), (35, 30, 3, RAW)],
)
def test_selection_has_the_same_bits_in_any_batch_and_view(run, tokens, experts, top_k, arguments):
    # In each case the last program is not the first, and is only partly filled.
    router, z = Router(**arguments), randn(tokens, experts).to(run.device)
    weights, ids = run.select(router, z, top_k)
    assert_routes((weights, ids), route(z.cpu(), top_k, **arguments))
    padded = torch.full((tokens, experts + 3), nan, device=run.device)
    padded[:, 1:-2] = z
    for rows, view in [
        ([-1], z[-1:]),
        (slice(3, 8), padded[3:8, 1:-2]),
        (slice(0, 2), z.T.contiguous().T[:2]),
        ([5, 5], z[5].expand(2, experts)),
    ]:
        assert_routes(run.select(router, view, top_k), (weights[rows], ids[rows]), rtol=0)


def test_rows_past_two_to_the_31_elements(run):
    x, weight = randn(3, H).bfloat16(), randn(E, H, seed=1).bfloat16()
    far = torch.empty_strided((3, H), (2**30, 1), dtype=BF16, device=run.device).copy_(x)
    router = Router(weight)
    assert torch.equal(run.logits(router, far), run.logits(router, x))
    assert_routes(run.select(router, far[:, :E]), route(x[:, :E], K))


def assert_logits(got, x, weight, bias=0.0, scale=1.0):
    want = scale * x.double() @ weight.double().T + bias
    assert got.dtype == FP32
    assert ((got - want).norm(dim=1) <= 5e-6 * want.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"), [(BF16, BF16), (FP16, FP16), (BF16, FP32), (FP16, BF16)]
)
def test_logits_have_float32_accuracy(run, x_dtype, weight_dtype):
    hidden = 600  # several steps, and a last slice that is shorter than the others
    x, weight = randn(17, hidden).to(x_dtype), randn(11, hidden, seed=1).to(weight_dtype)
    bias = randn(11, seed=2).to(weight_dtype)
    got = run.logits(Router(weight, bias=bias, logit_scale=0.3), x)
    assert_logits(got, x, weight, bias, 0.3)


@pytest.mark.parametrize("tile", logits_kernel._TILES[1:])
def test_logits_with_large_tiles(device, monkeypatch, tile):
    monkeypatch.setattr(logits_kernel, "_TILES", (tile,))
    x, weight = randn(65, 336).bfloat16(), randn(70, 336, seed=1).bfloat16()
    got = logits_kernel.project(x.to(device), weight.to(device), None, 1.0)
    assert_logits(got.cpu(), x, weight)


@pytest.mark.parametrize("start", [0, 1])
def test_logits_read_only_their_own_row(run, start):
    x, weight = randn(3, H).bfloat16(), randn(E, H, seed=1).bfloat16()
    padded = torch.full((6, H + 16), nan, dtype=BF16, device=run.device)
    view = padded[:, start : start + H]
    view[::2] = x.to(run.device)
    assert_logits(run.logits(Router(weight), view)[::2], x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_same_bits_in_every_batch_and_under_graph_replay(device, weight_dtype):
    x, weight = randn(8192, 2880).bfloat16(), randn(E, 2880, seed=1).to(weight_dtype) / 64
    router, on_gpu = Router(weight, **DEEPSEEK).to(device), x.to(device)
    z = router.logits(on_gpu)
    assert_logits(z.cpu(), x, weight)
    weights, ids = router.select(z, K)
    for tokens in (1, 17, 1000, 3001):
        assert torch.equal(router.logits(on_gpu[-tokens:]), z[-tokens:])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = router.select(router.logits(on_gpu[-17:]), K)
    graph.replay()
    assert_routes(replayed, (weights[-17:], ids[-17:]), rtol=0)


COMPILE_FOR_HOPPER = """
import offline, torch
from epmoe.kernels import logits, routing
from epmoe.kernels.launch import compile_only

offline.target(90)
rule, bias = routing.Rule("sigmoid", groups=8, kept_groups=4), torch.empty(256)
with compile_only() as kernels:
    for tokens, stride, offset in [(16, 256, 0), (1, 257, 1), (0, 1, 0), (7, 0, 3), (1, 2**32, 0)]:
        view = torch.empty(4096).as_strided((tokens, 256), (stride, 1), offset)
        routing.select(view, 8, rule, bias)
assert len({kernel.hash for kernel in kernels}) == 1
assert kernels[0].metadata.shared == 0 and "redux.sync" in kernels[0].asm["ptx"]

with compile_only() as kernels:
    for experts, top_k, groups in [(8, 2, 1), (16, 1, 1), (24, 4, 3)]:
        routing.select(torch.empty(1, experts), top_k, routing.Rule(groups=groups), None)
for kernel in kernels:  # only a whole warp would use redux
    assert kernel.metadata.shared == 0 and "redux.sync" not in kernel.asm["ptx"]

x, weight = torch.empty(2, 256, 1024, dtype=torch.bfloat16)
with compile_only() as kernels:
    for rows in (x, x[:1], x[:0], x.flatten()[1:1025][None]):
        logits.project(rows, weight, None, 1.0)
assert len({kernel.hash for kernel in kernels}) == len(logits._TILES)
for kernel in kernels:
    assert kernel.metadata.shared <= 99 * 1024 and "wgmma" not in kernel.asm["ptx"]
"""


def test_batches_and_views_share_kernels_that_keep_their_intended_instructions():
    tests = Path(__file__).parent
    path = os.pathsep.join([str(tests), str(tests.parent), *sys.path])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, check=True)


def test_custom_function():
    x, z, calls = randn(1, H), randn(1, E), []

    def custom(*, hidden_states, gating_output, topk, renormalize):
        calls.append((hidden_states is x, gating_output is z, topk, renormalize))
        return torch.ones(1, 3, dtype=BF16), torch.tensor([[5, -1, 2**32 + 1]])

    router = Router(custom_routing_function=custom, routed_scaling_factor=2.5, renormalize=False)
    want = torch.full((1, 3), 2.5), torch.tensor([[5, -1, 2**31 - 1]], dtype=torch.int32)
    assert_routes(router.select(z, 3, x), want)
    with compile_only():
        assert [part.dtype for part in router.select(z, 3, x)] == [FP32, torch.int32]
    assert calls == [(True, True, 3, False)]
    with pytest.raises(ValueError, match=r"returned .* \[1, 3\].* of \[1, 2\]"):
        router.select(z, 2, x)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, TypeError, r"\(NoneType\)"),
        (torch.ones(2, 1, 1), TypeError, r"\(Tensor\)"),
        (([[1.0]], [[0]]), TypeError, r"\(list, list\)"),
        ((torch.ones(1, 1),) * 3, TypeError, r"\(Tensor, Tensor, Tensor\)"),
        ((torch.ones(1, 1), torch.ones(1, 1, device="meta").int()), ValueError, "tensors on cpu"),
    ],
)
def test_what_a_custom_function_returns_is_checked(result, error, message):
    router = Router(custom_routing_function=lambda **_: result)
    with pytest.raises(error, match=f"custom_routing_function returned {message}"):
        router.select(torch.ones(1, 4), 1)


def test_casting_keeps_the_selection_bias_exact():
    router = Router(torch.nn.Parameter(randn(E, H)), **biased()).to(BF16)
    assert router.weight.dtype == BF16 and not router.weight.requires_grad
    assert torch.equal(router.e_score_correction_bias, biased()["e_score_correction_bias"])
    assert router.to("meta", FP16).e_score_correction_bias.is_meta


@pytest.mark.parametrize(
    ("arguments", "sizes", "message"),
    [
        ({"scoring_func": "tanh"}, {}, "'tanh'; .* softmax, sigmoid, sqrtsoftplus, identity$"),
        ({}, {"num_experts": 4097}, "num_experts is 4097; .* from 1 to 4096"),
        ({}, {"top_k": 33}, "top_k is 33; .* from 1 to 32"),
        ({}, {"num_experts": 3}, "top_k is 4; .* from 1 to 3"),
        ({}, {"top_k": 0}, "top_k is 0"),
        ({}, {"top_k": 2.0}, "top_k is 2.0; pass an integer"),
        ({"weight": randn(H, E)}, {}, r"weight has shape \[80, 48\].* \[48, 80\]"),
        ({"weight": randn(E, H), "bias": randn(3)}, {}, r"bias has shape \[3\]"),
        ({"bias": randn(E)}, {}, "bias but no weight"),
        ({"logit_scale": 2}, {}, "logit_scale=2.0 but no weight"),
        (biased(3), {}, r"e_score_correction_bias has shape \[3\]"),
        ({"routed_scaling_factor": nan}, {}, "routed_scaling_factor is nan"),
        ({"num_expert_group": 6}, {}, "topk_group is unset"),
        ({"topk_group": 2}, {}, "topk_group is 2; .* from 1 to 1"),
        (groups(48, 8), {}, "num_expert_group is 48; .* from 1 to 32"),
        (groups(5, 2), {}, "use a divisor of 48"),
        (groups(24, 1), {}, "hold 2 experts; raise topk_group"),
        (groups(8, 4) | biased(8), {"num_experts": 8}, "use fewer groups"),
        ({"custom_routing_function": print, **biased()}, {}, "would ignore"),
    ],
)
def test_inconsistent_routers_are_refused(arguments, sizes, message):
    with pytest.raises(ValueError, match=message):
        Router(**arguments).validate(**{"num_experts": E, "top_k": K, "hidden": H, **sizes})


def test_bad_calls_are_refused():
    router = Router(randn(E, H), **DEEPSEEK)
    router.validate(E, K, H)
    for call, message in [
        (lambda: Router.named("Simulated"), f"'Simulated'; .*: {', '.join(NAMED)}$"),
        (lambda: Router.named(2), "unknown routing method 2; choose one of: Default"),
        (lambda: Router().logits(randn(1, H)), "no weight"),
        (lambda: router.logits(randn(1, 64)), r"\[48, 80\].*\[48, 64\]"),
        (lambda: router.logits(randn(1, H).to("meta")), "weight is on cpu; move it to meta"),
        (lambda: router.select(randn(1, E).to("meta"), K), "bias is on cpu; move it to meta"),
        (lambda: router.select(randn(E), K), r"logits has shape \[48\]"),
        (lambda: router.select(randn(1, 24), K), r"e_score_correction_bias .*\[24\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for call, message in [
        (lambda: Router(randn(E, H).double()).validate(E, K, H), "weight has dtype torch.float64"),
        (lambda: router.logits(randn(1, H).long()), "x has dtype torch.int64"),
        (lambda: router.select([[0.0] * E], K), "logits is a list"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
