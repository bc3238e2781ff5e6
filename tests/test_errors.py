"""Bad arguments raise errors that give the value and the remedy; and the rules of placement."""

import math
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases import Backend, Case, probe_weights
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from epmoe import (
    ExpertGroup,
    Experts,
    GroupError,
    Inputs,
    MoE,
    Quantized,
    RMSNorm,
    Router,
    Weight,
    finalize,
)
from epmoe.comm.placement import MAX_EXPERTS, Placement, even_share, held_experts, own_table
from epmoe.staging import prepare_megamoe_nvfp4_with_norm, quantize

E, I, H, K, T = 4, 16, 32, 2, 3
E4M3 = torch.float8_e4m3fn
CPU = torch.device("cpu")
UP, DOWN = torch.ones(E, I, H), torch.ones(E, H, I)
Q_GATE, Q_UP, Q_DOWN = probe_weights(E, H, I)
BIAS, DOWN_BIAS = torch.ones(E, I), torch.ones(E, H)
X, LOGITS = torch.ones(T, H), torch.ones(T, E)
IDS, WEIGHTS = torch.zeros(T, K, dtype=torch.int32), torch.ones(T, K)
STAGED = Inputs(torch.zeros(T, H // 2).byte(), torch.zeros(T, H // 16).byte(), IDS, WEIGHTS)
BATCHES = Quantized(*(part.expand(E, -1, -1) for part in STAGED[:2]))
NORM = RMSNorm(torch.ones(H), 1e-6)
UNROUTED = {"topk_ids": None, "topk_weights": None}


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture
def world():
    """A process group of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def table(*rows):
    """Each row has the arguments that differ from a good call, the value, and the remedy."""
    names = ["+".join(row[0]) + ": " + row[1] for row in rows]
    return pytest.mark.parametrize(("changes", "value", "remedy"), rows, ids=names)


def assert_refused(value, remedy, function, *arguments, **keywords):
    with pytest.raises((ValueError, TypeError)) as caught:
        function(*arguments, **keywords)
    finding, _, advice = str(caught.value).partition("; ")
    assert value in finding and remedy in advice, caught.value


def experts(count=E, family="nvfp4", hidden=H):
    return Case(family, hidden, I, count).experts(CPU)


def sized(intermediate, hidden):
    up = torch.ones(E, intermediate, hidden)
    return {"gate": up, "up": up, "down": up.mT}


def spoiled(tensor, value):
    return tensor.index_fill(0, torch.tensor(2), value)


@table(
    ({"up": UP[0]}, "up has shape [16, 32]", "[E_local, I, H]"),
    ({"up": UP.numpy()}, "up is a ndarray", "torch.Tensor"),
    ({"up": Q_UP}, "up is a Weight", "torch.Tensor"),
    ({"up": UP.double()}, "up has dtype torch.float64", "torch.bfloat16"),
    ({"up": UP.to(E4M3)}, "up has dtype torch.float8_e4m3fn", "from_quantized, or dequantize"),
    ({"down": Q_DOWN.data}, "down has dtype torch.uint8", "from_quantized"),
    ({"gate": UP[:3]}, "gate has shape [3, 16, 32]", "[4, 16, 32]"),
    ({"gate": UP.to("meta")}, "gate is on meta", "move it to cpu"),
    ({"down": UP}, "down has shape [4, 16, 32]", "[4, 32, 16]"),
    ({"down": DOWN.int()}, "down has dtype torch.int32", "torch.float32"),
    ({"down": spoiled(DOWN, math.inf)}, "down of local expert 2 holds inf", "finite"),
    ({"gate": spoiled(UP, math.nan)}, "gate of local expert 2 holds nan", "finite"),
    (sized(16, 40), "H is 40", "multiple of 16"),
    (sized(24, 32), "I is 24", "multiple of 16"),
    (sized(0, 32), "I is 0", "positive"),
    ({"family": "fp4"}, "family 'fp4'", "nvfp4_a16"),
    ({"family": torch.bfloat16}, "family torch.bfloat16", "bf16"),
    ({"activation": "swish"}, "activation 'swish'", "silu"),
    ({"gate": None}, "'silu' has a gate", "pass one"),
    ({"activation": "relu2_no_mul"}, "'relu2_no_mul' has no gate", "gate=None"),
    ({"activation": "gelu", "limit": 7}, "'gelu' has no limit", "drop limit=7"),
    ({"limit": 0}, "limit of local expert 0 is 0.0", "positive"),
    ({"limit": [1, 1, math.nan, 1]}, "limit of local expert 2 is nan", "positive"),
    ({"limit": [1, 2]}, "limit has 2 values", "1, or 4"),
    ({"limit": torch.ones(2, 2)}, "limit has shape [2, 2]", "[4]"),
    ({"limit": [7, None, 7, 7]}, "limit", "number"),
    ({"biases": (BIAS, BIAS, BIAS)}, "down bias has shape [4, 16]", "[4, 32]"),
    ({"biases": (BIAS, 0, DOWN_BIAS)}, "up bias is a int", "torch.Tensor"),
    ({"biases": (BIAS, DOWN_BIAS)}, "biases has 2 parts", "(gate, up, down)"),
    ({"biases": DOWN_BIAS}, "biases has the type Tensor", "(gate, up, down)"),
    ({"gate": None, "biases": (BIAS, BIAS, None)}, "gate bias without a gate", "(None, up, down)"),
    ({"biases": (BIAS.long(), BIAS, DOWN_BIAS)}, "gate bias has dtype torch.int64", "float32"),
    ({"biases": (BIAS, spoiled(BIAS, math.nan), DOWN_BIAS)}, "nan", "finite"),
)
def test_from_dense(changes, value, remedy):
    assert_refused(value, remedy, Experts.from_dense, **sized(I, H) | changes)


@table(
    ({"up": UP}, "up is a Tensor", "from_dense"),
    ({"gate": UP}, "gate is incomplete", "Weight(data, scale, global_scale)"),
    ({"down": Weight(Q_DOWN.data, Q_DOWN.scale)}, "down is incomplete", "global_scale"),
    ({"up": replace(Q_UP, data=Q_UP.data[0])}, "up.data has shape [16, 16]", "[E_local, I, H/2]"),
    ({"up": replace(Q_UP, data=Q_UP.data.char())}, "up.data has dtype torch.int8", "torch.uint8"),
    ({"up": replace(Q_UP, data=Q_UP.data[..., :12])}, "rows is 24", "multiple of 16"),
    ({"down": Q_UP}, "down.data has shape [4, 16, 16]", "[4, 32, 8]"),
    ({"gate": replace(Q_GATE, scale=Q_GATE.scale.mT)}, "scale has shape [4, 2, 16]", "[4, 16, 2]"),
    ({"gate": replace(Q_GATE, scale=Q_GATE.scale.float())}, "torch.float32", "float8_e4m3fn"),
    ({"up": replace(Q_UP, scale=Q_UP.scale.to("meta"))}, "up.scale is on meta", "move it to cpu"),
    ({"up": replace(Q_UP, global_scale=torch.ones(E, 2))}, "global_scale has 8 values", "1, or 4"),
    ({"family": "bf16", "up": Weight(UP.to(E4M3), 1.0)}, "float8_e4m3fn", "weight_format="),
    ({"family": "bf16", "gate": replace(Q_GATE, global_scale=None)}, "gate is", "weight_format="),
    ({"family": "mxfp3"}, "family 'mxfp3'", "nvfp4"),
)
def test_from_quantized(changes, value, remedy):
    good = {"gate": Q_GATE, "up": Q_UP, "down": Q_DOWN}
    assert_refused(value, remedy, Experts.from_quantized, **good | changes)


@table(
    ({"token_scale": 0.0}, "0.0", "positive"),
    ({"token_scale": 1e50}, "1e+50", "float32"),
    ({"down_scales": torch.ones(2)}, "2", "4"),
    ({"family": "nvfp4_a16"}, "nvfp4_a16", "nvfp4"),
)
def test_calibrated(changes, value, remedy):
    arguments = {"token_scale": 0.01, "down_scales": torch.ones(E), **changes}
    uncalibrated = experts(family=arguments.pop("family", "nvfp4"))
    assert_refused(value, remedy, uncalibrated.calibrated, **arguments)


@table(
    ({"experts": (UP, UP, DOWN)}, "experts is a tuple", "epmoe.Experts"),
    ({"num_experts": 0}, "num_experts is 0", "1 to 4096"),
    ({"num_experts": 4097}, "num_experts is 4097", "1 to 4096"),
    ({"num_experts": 4.0}, "num_experts is 4.0", "an integer"),
    ({"num_experts": 8}, "got 4 experts but this rank's share of 8", "local_expert_offset"),
    ({"top_k": 33}, "top_k is 33", "1 to 32"),
    ({"top_k": True}, "top_k is True", "an integer"),
    ({"num_experts": 8, "local_expert_offset": 5}, "is 5", "0 to 4"),
    ({"local_expert_offset": -1}, "is -1", "0 to 0"),
    ({"num_experts": 3, "local_expert_offset": 0}, "4 experts but num_experts is 3", "raise it"),
    ({"local_expert_offset": 0, "expert_map": torch.arange(4)}, "got both", "one of them"),
    ({"expert_map": [0, 1, 2, 3]}, "expert_map is a list", "torch.Tensor"),
    ({"expert_map": torch.arange(5)}, "expert_map has shape [5]", "[4]"),
    ({"expert_map": torch.arange(4.0)}, "expert_map has dtype torch.float32", "torch.int32"),
    ({"expert_map": torch.tensor([0, 1, 1, -1])}, "slots [0, 1, 1]", "4 local experts once"),
    ({"main_loop": "fast"}, "main_loop 'fast'", "portable"),
    ({"main_loop": "hopper"}, "'hopper' does not run on cpu", "portable"),
    ({"router": Router(torch.ones(H, E))}, "[32, 4]", "[4, 32]"),
    ({"router": Router(torch.ones(E, H).to(E4M3))}, "float8_e4m3fn", "dequantize it"),
    ({"router": Router(), "top_k": 5}, "top_k is 5", "1 to 4"),
    ({"router": torch.nn.Linear(H, E)}, "router is a Linear", "Router"),
    ({"shared": experts(2)}, "2 x nvfp4", "one expert"),
    ({"shared": experts(1, hidden=48)}, "H=48", "H=32"),
    ({"shared": experts(1).to("meta")}, "meta", "on cpu"),
    ({"shared": torch.nn.Linear(H, H)}, "shared is a Linear", "Experts"),
    ({"shared_gate": torch.ones(1, H)}, "shared_gate without shared", "pass the shared expert"),
    ({"shared": experts(1), "shared_gate": torch.ones(H)}, "[32]", "[1, 32]"),
    ({"input_norm": torch.nn.RMSNorm(H)}, "input_norm is a RMSNorm", "epmoe.RMSNorm"),
    ({"input_norm": replace(NORM, weight=X)}, "input_norm.weight has shape [3, 32]", "[32]"),
    ({"input_norm": replace(NORM, weight=X[0].double())}, "torch.float64", "torch.float32"),
    ({"expert_norm": NORM.to("meta")}, "expert_norm.weight is on meta", "move it to cpu"),
    ({"expert_norm": replace(NORM, eps=math.nan)}, "expert_norm.eps is nan", "finite"),
    ({"expert_norm": replace(NORM, eps=-1e-6)}, "eps is -1e-06", "0 or more"),
    ({"input_norm": replace(NORM, eps=None)}, "input_norm.eps is None", "finite"),
    ({"input_norm": replace(NORM, gain_center=math.inf)}, "gain_center is inf", "finite"),
    ({"plan": 24}, "plan is 24", "8, 16, 32"),
    ({"reserved_sms": -1}, "reserved_sms is -1", "from 0"),
    ({"enable_pdl": "no"}, "enable_pdl is a str", "bool"),
    ({"poison": None}, "poison is a NoneType", "bool"),
)
def test_building_a_layer(changes, value, remedy):
    good = {"experts": experts(), "num_experts": E, "top_k": K}
    assert_refused(value, remedy, MoE, **good | changes)


@table(
    ({"x": X.tolist()}, "x is a list", "torch.Tensor"),
    ({"x": X[:, :16]}, "x has shape [3, 16]", "[3, 32]"),
    ({"x": X[0, 0]}, "x has shape []", "[32]"),
    ({"x": X.double()}, "x has dtype torch.float64", "torch.bfloat16"),
    ({"x": X.to(E4M3)}, "x has dtype torch.float8_e4m3fn", "epmoe.Quantized"),
    ({"x": STAGED.x_packed}, "x has dtype torch.uint8", "epmoe.Quantized"),
    ({"x": Quantized(X.to(E4M3))}, "x.data has dtype torch.float8_e4m3fn", "staging.quantize"),
    (UNROUTED | {"x": Inputs(None, None, None, None)}, "x_packed is a NoneType", "torch.Tensor"),
    ({"x": X.to("meta")}, "x is on meta", "move it to cpu"),
    ({"x": X[:1].expand(2**30, H)}, f"got {2**30} tokens", "split them"),
    ({"topk_ids": IDS[:2]}, "topk_ids has shape [2, 2]", "[3, 2]"),
    ({"topk_ids": IDS[:, :1]}, "topk_ids has shape [3, 1]", "[3, 2]"),
    ({"topk_ids": WEIGHTS}, "topk_ids has dtype torch.float32", "torch.int32"),
    ({"topk_ids": IDS.to("meta")}, "topk_ids is on meta", "move it to cpu"),
    ({"topk_weights": WEIGHTS.T}, "topk_weights has shape [2, 3]", "[3, 2]"),
    ({"topk_weights": IDS}, "topk_weights has dtype torch.int32", "torch.float32"),
    ({"topk_weights": None}, "only one of topk_ids and topk_weights", "pass both"),
    ({"router_logits": LOGITS}, "both router_logits and topk_ids", "one of them"),
    (UNROUTED, "the router has no weight", "pass logits or ids"),
    (UNROUTED | {"router_logits": LOGITS[:, :3]}, "router_logits has shape [3, 3]", "[3, 4]"),
    (UNROUTED | {"router_logits": LOGITS.long()}, "torch.int64", "torch.float32"),
    (UNROUTED | {"router_logits": LOGITS.to("meta")}, "is on meta", "move it to cpu"),
    ({"is_padding": torch.zeros(T)}, "is_padding has dtype torch.float32", "torch.bool"),
    ({"is_padding": torch.zeros(T, 1).bool()}, "is_padding has shape [3, 1]", "[3]"),
    ({"out": torch.empty(T + 1, H)}, "out has shape [4, 32]", "[3, 32]"),
    ({"out": X.half()}, "out has dtype torch.float16", "torch.float32"),
    ({"out": X.to("meta")}, "out is on meta", "move it to cpu"),
    ({"x": STAGED}, "staged inputs carry their routing", "pass no logits, ids or weights"),
    (UNROUTED | {"x": STAGED._replace(x_sf=STAGED.x_sf[:2])}, "x_sf has shape [2, 2]", "[3, 2]"),
    (UNROUTED | {"x": STAGED._replace(x_packed=X.byte())}, "has shape [3, 32]", "[T, 16]"),
    (UNROUTED | {"x": STAGED, "out": X}, "out has dtype torch.float32", "torch.bfloat16"),
    ({"x": Quantized(*STAGED[:2], X[0])}, "per_token_scale has shape [32]", "[3]"),
    ({"out": X, "do_finalize": False}, "out with do_finalize=False", "epmoe.finalize"),
)
def test_calling_a_layer(changes, value, remedy):
    good = {"x": X, "topk_ids": IDS, "topk_weights": WEIGHTS}
    assert_refused(value, remedy, MoE(experts(), E, K), **good | changes)
    assert_refused(value, remedy, MoE(experts(), E, K).prepare, **good | changes)


@table(
    ({"weight": torch.nn.Linear(H, E)}, "weight is a Linear", "torch.Tensor"),
    ({"bias": np.zeros(E)}, "bias is a ndarray", "torch.Tensor"),
    ({"e_score_correction_bias": [0] * E}, "e_score_correction_bias is a list", "torch.Tensor"),
    ({"logit_scale": "a"}, "logit_scale is 'a'", "number"),
    ({"epsilon": 1e50}, "epsilon is 1e+50", "float32"),
    ({"routed_scaling_factor": None}, "routed_scaling_factor is None", "number"),
    ({"num_expert_group": "2"}, "num_expert_group is '2'", "an integer"),
    ({"custom_routing_function": "topk"}, "custom_routing_function is 'topk'", "a function"),
)
def test_building_a_router(changes, value, remedy):
    assert_refused(value, remedy, lambda: Router(**changes).validate(E, K, H))


@table(
    ({"token_scale": "a"}, "token_scale is 'a'", "positive number"),
    ({"token_scale": 1e50}, "token_scale is 1e+50", "float32"),
    ({"token_scale": 1e-50}, "token_scale is 1e-50", "float32"),
    ({"token_scale": torch.ones(2)}, "token_scale is tensor([1., 1.])", "number"),
)
def test_quantize(changes, value, remedy):
    assert_refused(value, remedy, quantize, X, "fp8", **changes)


@pytest.mark.parametrize("scale", [2, np.float16(2), torch.tensor(2.0), torch.tensor([2.0])])
def test_any_scalar_is_a_number(scale):
    assert quantize(X, "fp8", scale).per_token_scale.tolist() == [2] * T


@table(
    ({"norm_weight": X}, "norm_weight has shape [3, 32]", "[32]"),
    ({"norm_eps": -1e9}, "norm_eps is -1000000000.0", "0 or more"),
    ({"norm_eps": None}, "norm_eps is None", "finite"),
    ({"gain_center": math.nan}, "gain_center is nan", "finite"),
)
def test_staging_with_a_norm(changes, value, remedy):
    good = {"norm_weight": NORM.weight, "norm_eps": 1e-6, "gain_center": 0}
    good |= {"x_packed": STAGED.x_packed.clone(), "x_sf": STAGED.x_sf.clone()}
    assert_refused(value, remedy, prepare_megamoe_nvfp4_with_norm, X, **good | changes)


def batched(**changes):
    return {"x": BATCHES._replace(**changes)}


@table(
    ({"x": torch.ones(E, T, H).to(E4M3)}, "x has dtype torch.float8_e4m3fn", "epmoe.Quantized"),
    (batched(data=None), "x.data is a NoneType", "torch.Tensor"),
    (batched(data=BATCHES.data.transpose(0, 1)), "x.data has shape [3, 4, 16]", "[4, M, 16]"),
    (batched(scale=BATCHES.scale.transpose(0, 1)), "x.scale has shape [3, 4, 2]", "[4, 3, 2]"),
    (batched(per_token_scale=torch.ones(T, E)), "per_token_scale has shape [3, 4]", "[4, 3]"),
    (batched(per_token_scale=torch.ones(T, E, 1)), "has shape [3, 4, 1]", "[4, 3, 1]"),
    (batched(per_token_scale=torch.ones(E * T)), "per_token_scale has shape [12]", "[4, 3]"),
    ({"main_loop": "fast"}, "main_loop 'fast'", "portable"),
    ({"main_loop": ["portable"]}, "main_loop is a list", "str"),
)
def test_masked_batches(changes, value, remedy):
    good = {"x": BATCHES, "masked_m": torch.full((E,), T)}
    assert_refused(value, remedy, experts().masked, **good | changes)


def test_layers_that_cannot_take_staged_inputs():
    assert_refused("'bf16'", "pass x itself", MoE(experts(family="bf16"), E, K), STAGED)
    normed = MoE(experts(), E, K, input_norm=NORM)
    for x in (STAGED, Quantized(*STAGED[:2])):
        assert_refused("input_norm cannot apply to quantized", "pass floats", normed, x)


def test_unfinalized_rows_with_a_shared_expert_and_an_expert_norm():
    layer = MoE(experts(), E, K, shared=experts(1), expert_norm=NORM)
    assert_refused("shared expert", "a layer of its own", layer, X, LOGITS, do_finalize=False)


@table(
    ({"rows": X[0]}, "rows has shape [32]", "[P, H]"),
    ({"rows": X[:, :24]}, "H is 24", "multiple of 16"),
    ({"rows": X.double()}, "rows has dtype torch.float64", "torch.bfloat16"),
    ({"index": IDS.flatten()}, "index has shape [6]", "[T, K]"),
    ({"index": WEIGHTS}, "index has dtype torch.float32", "torch.int32"),
    ({"index": IDS.to("meta")}, "index is on meta", "move it to cpu"),
    ({"index": IDS.repeat(1, 17)}, "slots for each token is 34", "1 to 33"),
    ({"expert_weights": WEIGHTS[:2]}, "expert_weights has shape [2, 2]", "[3, 2]"),
    ({"expert_norm": RMSNorm(X[0, :16], 0)}, "expert_norm.weight has shape [16]", "[32]"),
    ({"out": X[:2]}, "out has shape [2, 32]", "[3, 32]"),
)
def test_finalize(changes, value, remedy):
    good = {"rows": X, "expert_weights": WEIGHTS, "index": IDS}
    assert_refused(value, remedy, finalize, **good | changes)


def test_a_layer_built_in_inference_mode_reports_a_bad_id():
    with torch.inference_mode():
        layer = MoE(experts(), E, K)
        layer(X, topk_ids=IDS + E, topk_weights=WEIGHTS)
    assert_refused("expert id 4", "0 to 3", layer.check)


@table(
    ({"process_group": 128}, "got 128", "a process group"),
    ({"max_tokens": 0}, "max_tokens is 0", "from 1 to"),
    ({"max_tokens": 2**31}, f"max_tokens is {2**31}", "from 1 to"),
    ({"max_tokens": 1e3}, "max_tokens is 1000.0", "an integer"),
    ({"transport": "nccl"}, "transport 'nccl'", "collective"),
    ({"heap": "shared"}, "heap 'shared'", "nvshmem"),
    ({"timeout": 0}, "timeout is 0", "seconds"),
    ({"timeout": math.nan}, "timeout is nan", "seconds"),
    ({"timeout": timedelta(minutes=1)}, "timeout is", "seconds"),
)
def test_building_a_group(world, changes, value, remedy):
    assert_refused(value, remedy, ExpertGroup, **changes)


def test_a_group_before_there_is_a_process_group():
    assert_refused("no process group", "init_process_group", ExpertGroup)


def test_a_process_group_in_place_of_a_group(world):
    assert_refused("group is a ProcessGroup", "ExpertGroup", MoE, experts(), E, K, group=world)


def test_numpy_integers_are_sizes(world):
    with ExpertGroup(max_tokens=np.int64(T)) as group:
        layer = MoE(experts(), np.int64(E), np.int32(K), group=group)
        assert torch.equal(layer(X, LOGITS), MoE(experts(), E, K)(X, LOGITS))


def test_a_groups_layers_stay_on_its_device(world):
    group = ExpertGroup(device="cpu")
    assert_refused("on meta", "group's cpu", MoE, experts().to("meta"), E, K, group=group)
    assert_refused("cannot move", "build it on meta", MoE(experts(), E, K, group=group).to, "meta")


def test_asking_a_group_for_inputs(world):
    group = ExpertGroup(max_tokens=8)
    MoE(experts(family="bf16"), E, K, group=group)
    assert_refused("NVFP4 tokens", "family 'nvfp4'", group.inputs, 1)
    for hidden in (32, 48):
        MoE(experts(hidden=hidden), E, K, group=group)
    assert_refused("[(32, 2), (48, 2)]", "layer=", group.inputs, 1)
    assert_refused("layer is 3", "0 to 2", group.inputs, 1, 3)
    assert group.inputs(8, 2).x_packed.shape == (8, 24)
    assert_refused("9 tokens but max_tokens is 8", "larger max_tokens", group.inputs, 9, 2)


@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_too_many_tokens_abort_the_group(world, transport):
    group = ExpertGroup(max_tokens=T - 1, transport=transport)
    layer = MoE(experts(), E, K, group=group)
    layer(X[:2], LOGITS[:2])
    assert_refused("3 tokens but max_tokens is 2", "larger max_tokens", layer, X, LOGITS)
    with pytest.raises(GroupError, match=r"rank 0 was given 3 tokens .* is 2.* build a new one"):
        layer(X[:2], LOGITS[:2])
    group.close()
    with pytest.raises(GroupError, match="closed; build a new one"):
        MoE(experts(), E, K, group=group)


@st.composite
def placements(draw):
    """Any ranks hold any experts, in any order, and each expert is held once."""
    ids = draw(st.permutations(range(draw(st.integers(1, 40)))))
    cuts = sorted(draw(st.lists(st.integers(0, len(ids)), max_size=8)))
    runs = zip([0, *cuts], [*cuts, len(ids)], strict=True)
    return Placement(len(ids), [tuple(ids[start:stop]) for start, stop in runs])


def entries(placement):
    return placement.table(0)[0].tolist()


@given(st.integers(1, MAX_EXPERTS), st.integers(1, 256))
def test_even_shares_are_consecutive_and_the_longer_ones_come_first(num_experts, size):
    shares = [even_share(num_experts, rank, size) for rank in range(size)]
    assert [id for share in shares for id in share] == list(range(num_experts))
    lengths = list(map(len, shares))
    assert lengths == sorted(lengths, reverse=True) and lengths[0] - lengths[-1] <= 1
    for share in shares:  # an empty one too
        assert held_experts(len(share), num_experts, share.start, None) == tuple(share)


@given(placements())
def test_the_table_leads_each_id_to_its_rank_and_slot(placement):
    placement.check_complete()
    places = [divmod(entry, MAX_EXPERTS) for entry in entries(placement)]
    assert [placement.held[rank][slot] for rank, slot in places] == list(range(len(places)))


@given(placements())
def test_a_ranks_own_table_is_its_expert_map(placement):
    for held in placement.held:
        slots = [held.index(id) if id in held else -1 for id in range(placement.num_experts)]
        assert held_experts(len(held), len(slots), None, torch.tensor(slots)) == held
        assert entries(Placement(len(slots), [held])) == slots


def test_the_table_at_the_largest_sizes():
    assert entries(Placement(4096, [()] * 255 + [range(4096)]))[-1] == 256 * MAX_EXPERTS - 1
    assert own_table(4096, range(4096), CPU) is None


@given(st.integers(1, 7), st.integers(1, 9))
def test_tokens_and_ranks_spread_evenly_over_replicas(copies, size):
    placement = Placement(2, [[1, 0]] * copies)
    tables = torch.stack([placement.table(rank)[:, 0] for rank in range(size)])
    for taken in (tables[0], tables[:, 0]):  # by one rank's tokens; by the first of each rank
        assert (taken % MAX_EXPERTS == 1).all()
        counts = (taken // MAX_EXPERTS).bincount(minlength=copies)
        assert len(counts) == copies and counts.max() - counts.min() <= 1


@given(placements(), st.data())
def test_an_expert_that_no_rank_holds_is_named(placement, data):
    id = data.draw(st.integers(0, placement.num_experts - 1))
    never = replace(placement, held=[[e for e in ids if e != id] for ids in placement.held])
    assert_refused(f"expert {id} is held by no rank", "at least one", never.check_complete)


@given(placements(), st.data())
def test_an_expert_map_with_one_wrong_entry_is_refused(placement, data):
    held = placement.held[0]
    slots = entries(Placement(placement.num_experts, [held]))
    id = data.draw(st.integers(0, len(slots) - 1))
    slots[id] = data.draw(st.integers(-3, len(held) + 1).filter(lambda slot: slot != slots[id]))
    arguments = (len(held), len(slots), None, torch.tensor(slots))
    assert_refused("expert_map names the slots", f"{len(held)} local", held_experts, *arguments)


@pytest.mark.parametrize("part", ["x", "ids", "weights"])
@pytest.mark.parametrize("first", [0, 8])
def test_a_tensor_without_memory_is_refused(where, part, first):
    case = Case("nvfp4", H=32, I=16)
    layer, batch = case.layer(Backend(where, None)), case.batch(12).to(where)
    wrapped = batch._replace(**{part: AsyncCollectiveTensor(getattr(batch, part))})
    with pytest.raises(TypeError, match="AsyncCollectiveTensor that has no memory"):
        layer(wrapped.x[first:], topk_ids=wrapped.ids[first:], topk_weights=wrapped.weights[first:])
    case.verify(batch.through(layer), batch.to("cpu"))
