"""Inputs whose answer is known exactly, in every family and on every transport.

Each check is a function of a site and a family. A GPU and the CPU back end take every pair. The
interpreter gives each check one family, in turn.
"""

import json
import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from cases import KINDS, Backend, Batch, Case, columns, same_bits
from probes import EXACT, Probe, Site
from processes import CPU, NCCL, PADDED, PEER, PUTS, run_ranks
from safetensors.torch import save_file
from streams import ThreadWorld

import epmoe
from epmoe import reference
from epmoe.formats import FAMILIES

MAX_TOKENS = 129
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def dense(kind):
    return Case(kind, H=48, I=16, E=8)


@check
def what_fills_the_rest_of_a_batch_changes_no_bit(site, kind):
    """Be those rows marked as padding, without routes, or tokens like any other."""
    case, tokens = dense(kind), 11 if site.is_interpreted else 64
    layer, batch, rest = site.layer(case), case.batch(tokens, site.rank), torch.arange(tokens) >= 8
    batch.ids[:8, 0], batch.x[rest] = torch.arange(8), 0
    want = batch.through(layer)[:8]
    case.verify(want, batch.rows(slice(8)))
    unrouted = batch._replace(ids=batch.ids.masked_fill(rest[:, None], -1))
    ways = [(batch, {"is_padding": rest.to(want.device)}), (unrouted, {}), (batch, {})]
    for number, value in enumerate((math.nan, math.inf, 3e38)):
        batch.x[rest] = value
        for rows, arguments in ways[number : number + 1] if site.is_interpreted else ways:
            assert same_bits(rows.through(layer, **arguments)[:8], want), value


@check
def scratch_full_of_nan_changes_no_bit(site, kind):
    case = dense(kind)
    usual, poisoned = site.layer(case), site.layer(case, poison=True)
    for tokens in (7,) if site.is_interpreted else (1, 7, 129):
        batch = case.batch(tokens, site.rank)
        case.verify(y := batch.through(poisoned), batch)
        assert same_bits(y, batch.through(usual))


@check
def a_call_of_nan_leaves_nothing_behind(site, kind):
    probe = Probe(kind)
    layer, spoiled = site.layer(probe), probe.batch(4 if site.is_interpreted else 64, site.rank)
    spoiled.x.fill_(math.nan)
    assert spoiled.through(layer).isnan().all()
    assert probe.answer(layer, (1, 2, 1), ((0, 3), (5, 2), (-1, 3))) == [1.5, 7.5, 1]


@check
def id_minus_one_adds_nothing_and_duplicates_both_count(site, kind):
    probe, nan = Probe(kind), math.nan
    layer, (x, ids, _) = site.layer(probe), probe.tokens((1, 1, 1), ((3, -1), (-1, -1), (2, 2)))
    weights = torch.tensor([[0.5, nan], [nan, nan], [0.5, 0.25]])
    for dtype in (torch.int32, torch.int64):
        for routes, want in ((ids, [2, 0, 2.25]), (torch.full_like(ids, -1), [0, 0, 0])):
            out = torch.full_like(x, nan, device=site.backend.device)
            assert columns(Batch(x, routes.to(dtype), weights).through(layer, out=out)) == want


@check
def an_id_out_of_range_gives_nan_and_is_reported(site, kind):
    probe = Probe(kind)
    layer = site.layer(probe)
    for bad in (8, -2, 2**32 + 1):
        first, second = probe.answer(layer, ids=((0, bad), (5, 2)))
        assert math.isnan(first) and second == 7.5
        with pytest.raises(ValueError, match=f"expert id {bad},.* 0 to 7"):
            layer.check()
    layer.check()


@check
def one_expert_takes_every_slot_of_every_rank(site, kind):
    probe, tokens = Probe(kind), 9 if site.is_interpreted else MAX_TOKENS
    v = [(1, 2, -4)[(token + site.rank) % 3] for token in range(tokens)]
    assert probe.answer(site.layer(probe), v, [(0, 0)] * tokens) == [0.75 * each for each in v]


@check
def underflowed_sigmoids_and_a_token_of_zeros_give_zero(site, kind):
    probe = Probe(kind)
    layer = site.layer(probe, router=epmoe.Router(scoring_func="sigmoid"))
    x, logits = probe.tokens((1, 1, 1)).x, torch.zeros(3, 8)
    logits[0], x[1] = -120, 0
    assert columns(layer(*(t.to(site.backend.device) for t in (x, logits)))) == [0, 0, 1.5]


@check
def scales_stay_with_their_projection_and_their_expert(site, kind):
    probe, powers = Probe(kind), 2.0 ** (torch.arange(8) - 3)
    assert probe.answer(site.layer(probe.with_up(1 / powers, powers))) == [1.5, 7.5]
    # The ratio of up's global scale to gate's differs by expert, and is not always a power of 2.
    ratios = torch.tensor([10.0, 1, 1, 1, 1, 0.125, 1, 1])
    if FAMILIES[probe.family].weights.name == "mxfp4" or kind == "calibrated":
        ratios[0] = 3  # one cannot store 10, and the other would round FC1's output
    layer, routes = site.layer(probe.with_up(ratios)), ((0, -1), (5, -1), (2, -1))
    assert probe.answer(layer, (1, 1, 1), routes, (1.0, 0.0)) == [ratios[0], 0.75, 3]


@check
def an_expert_of_zeros_may_have_the_global_scale_zero(site, kind):
    probe = Probe(kind, weights=Probe().usual_weights())
    for weight in probe.weights:
        weight.data[5], weight.global_scale[5] = 0, 0
    assert probe.answer(site.layer(probe)) == [1.5, 1.5]


@check
def the_limit_is_applied_before_the_rounding(site, kind):
    """Gate is 32 and up is -32, for the product -1024. Expert 0 gives 1/32 of the activation."""
    probe = Probe(kind).with_up(32.0)
    fmt, down_scale = FAMILIES[probe.family].intermediate.name, probe.input_scales[1]
    for name, limit, value in (("silu", 10, -100), ("swigluoai", 7, -42), ("swiglustep", 7, -49)):
        layer = site.layer(replace(probe, activation=name, limits=[limit] * 8))
        want = reference.round_rows(torch.full((1, 16), float(value)), fmt, down_scale)[0, 0]
        assert probe.answer(layer, (-1,), ((0, -1),), (32.0, 0.0)) == [want.bfloat16()], name


@check
def the_routed_factor_counts_once_and_not_for_the_shared_expert(site, kind):
    probe, device = Probe(kind), site.backend.device
    router = epmoe.Router.named("TopK", routed_scaling_factor=2.5)
    layer = site.layer(probe, router=router, shared=Probe(kind, E=1).experts(device))
    x, logits = probe.tokens((1,)).x, torch.tensor([[0.5, 0, 0, 0.25, 0, 0, 0, 0]])
    assert columns(layer(x.to(device), logits.to(device))) == [4.75]
    assert probe.answer(layer, (1,), ((0, 3),)) == [2.5]  # a caller's weights are final


@check
def idle_ranks_route_nothing_and_serve_their_experts(site, kind):
    """Without a weight on the router's columns, every token goes to the ids 0 and 1, on rank 0."""
    probe, device = Probe(kind), site.backend.device
    router = epmoe.Router(torch.zeros(8, probe.H, dtype=torch.bfloat16, device=device))
    layer, x = site.layer(probe, router=router), probe.tokens().x.to(device)
    for counts in ((0, 2), (2, 0), (0, 0)):
        y = layer(x[: (count := counts[site.rank % 2])])
        assert y.shape == (count, probe.H) and columns(y) == [1.5, 3][:count]


@check
def slots_are_summed_in_order_in_float32(site, kind):
    """Any other order, as with a sum for each rank, gives 1 or 2."""
    probe, weights = Probe(kind, E=32, K=4), (2.0**24, 1, 1, -(2.0**24))
    routes = ((0, 8, 16, 24), (0, 8, 16, -1))
    assert probe.answer(site.layer(probe), (1, 1), routes, weights) == [0, 2**24]


@check
def a_prepared_call_follows_experts_that_swap_their_weights(site, kind):
    probe, device = Probe(kind), site.backend.device
    layer, (x, ids, weights) = site.layer(probe), probe.tokens().to(device)
    call = layer.prepare(x, topk_ids=ids, topk_weights=weights)
    assert columns(call.launch()) == [1.5, 7.5]
    layer.update_experts(probe.experts(device, [{0: 5, 5: 0}.get(id, id) for id in layer.held]))
    assert columns(call.launch()) == [4, 2.5]


def run(site, checks, kinds):
    for check in checks:
        turn = (CHECKS.index(check) + 3 * (site.group is not None)) % len(KINDS)
        for kind in [KINDS[turn]] if site.is_interpreted else kinds:
            try:
                check(site, kind)
            except Exception as error:
                error.add_note(f"in {check.__name__}, for {kind}")
                raise


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_without_a_group(backend, check):
    run(Site(backend), [check], KINDS)


def _on_ranks(setup, rank, size, checks, kinds):
    with setup.group(MAX_TOKENS) as group:
        site = Site(setup.backend, group)
        for kind in ("nvfp4", "bf16"):  # later layers must fit into what the first ones need
            site.layer(Probe(kind, E=32, K=4))
        run(site, checks, kinds)


@pytest.mark.parametrize(
    ("setup", "half"), [(*CPU.values, 0), (*PADDED.values, 1)], ids=["exact", "padded"]
)
def test_on_two_ranks_of_cpus(setup, half):
    """The two collective transports share the families, as they share their messages."""
    run_ranks(2, setup, _on_ranks, CHECKS, KINDS[half::2])


@pytest.mark.parametrize("setup", [PEER[0], PUTS[0]])
def test_on_two_ranks_in_the_interpreter(setup):
    """Only the checks of what a heap keeps, and of where the sum is made."""
    checks = [a_call_of_nan_leaves_nothing_behind, slots_are_summed_in_order_in_float32]
    run_ranks(2, setup, _on_ranks, checks, KINDS)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("setup", [PEER[1], PUTS[1], *NCCL])
def test_on_two_ranks_of_a_gpu(setup, half):
    run_ranks(2, setup, _on_ranks, CHECKS, KINDS[half::2])


@pytest.mark.parametrize("size", [1, 4])
def test_on_other_numbers_of_ranks(size, monkeypatch):
    """The checks of what could depend on that number."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    checks = [
        scales_stay_with_their_projection_and_their_expert,
        the_routed_factor_counts_once_and_not_for_the_shared_expert,
        slots_are_summed_in_order_in_float32,
    ]
    world, host = ThreadWorld(size, 3, "collective"), Backend(torch.device("cpu"), None)
    world.together(lambda rank: run(Site(host, world.groups[rank]), checks, KINDS))


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1.0])
def test_a_row_of_equal_logits_gets_the_first_experts_and_changes_no_other_row(where, value):
    logits = torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).to(where)
    usual = epmoe.Router().select(logits, 8)
    logits[1] = value
    weights, ids = epmoe.Router().select(logits, 8)
    assert ids[1].tolist() == list(range(8))
    assert all(same_bits(a[::2], b[::2]) for a, b in zip((weights, ids), usual, strict=True))


@pytest.mark.parametrize("declared", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("family", ["nvfp4", "nvfp4_a16", "bf16"])
def test_a_checkpoints_global_scales_in_either_convention(tmp_path, where, declared, family):
    block, probe = "model.layers.0.block_sparse_moe", Probe("calibrated", H=128, I=128)
    tensors = {f"{block}.gate.weight": torch.zeros(8, 128)}
    of_tokens, of_middle = map(torch.tensor, probe.input_scales)
    each = zip(
        ("w1", "w3", "w2"), probe.usual_weights(), (of_tokens, of_tokens, of_middle), strict=True
    )
    for (name, weight, inputs), e in product(each, range(8)):
        data, factor = weight.data[e], weight.global_scale[e]
        stored = {"weight": data, "weight_scale_2": factor, "input_scale": inputs}
        if declared == "compressed-tensors":
            stored = {
                "weight_global_scale": 1 / factor[None],
                "input_global_scale": 1 / inputs[None],
            }
            stored["weight_packed"] = data
        stored["weight_scale"] = weight.scale[e]
        tensors |= {f"{block}.experts.{e}.{name}.{key}": t.clone() for key, t in stored.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = {"model_type": "mixtral", "quantization_config": {"quant_method": declared}, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer = epmoe.MoE.from_pretrained(tmp_path, 0, family, device=where, plan=16)
    assert probe.answer(layer) == [1.5, 7.5]


def _at_and_past_capacity(setup, rank, size):
    probe = Probe("nvfp4")
    with setup.group(max_tokens=128) as group:
        layer = Site(setup.backend, group).layer(probe)
        assert probe.answer(layer, [1] * 128, [(0, 3)] * 128) == [1.5] * 128
        tokens = 128 + rank
        with pytest.raises(ValueError if rank else epmoe.GroupError, match=r"129 tokens.* is 128"):
            assert all(map(math.isnan, probe.answer(layer, [1] * tokens, [(0, 3)] * tokens)))
            layer.check()


@pytest.mark.parametrize("setup", [CPU, PADDED, PEER[1]])
def test_a_full_batch_is_served_and_one_more_token_ends_every_rank(setup):
    run_ranks(2, setup, _at_and_past_capacity)


def _many_steps(setup, rank, size):
    probe, chance = Probe("nvfp4"), random.Random(rank)
    batches = {v: probe.tokens([v] * 17, [(0, 5)] * 17) for v in EXACT}
    with setup.group(max_tokens=17) as group:
        layer = probe.layer(setup.backend, group)
        for step in range(1000):
            v, tokens = EXACT[step % len(EXACT)], chance.choice((0, 1, 17))
            assert columns(batches[v].rows(slice(tokens)).through(layer)) == [2 * v] * tokens, step


@pytest.mark.parametrize("setup", [CPU])
def test_ranks_stay_in_step_however_often_they_are_idle(setup):
    run_ranks(2, setup, _many_steps)


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_column_and_channel_at_the_widths_of_real_models(backend, kind):
    """Nothing is written past the output either."""
    site, widths = Site(backend), [(144, 16), (2816, 80), (2880, 160), (7168, 176)]
    widths += [(144, 352), (144, 704)]
    if site.is_interpreted:
        pytest.skip("too wide for the interpreter")
    for H, I in widths:
        probe = Probe(kind, H, I, E=6)
        memory = torch.full((4, H), 9, dtype=torch.bfloat16, device=backend.device)
        probe.tokens().through(site.layer(probe), out=memory[1:3])
        assert columns(memory) == [9, 1.5, 7.5, 9], (H, I)
