"""Tensors whose memory is not their values: negated views, and wrappers that have no memory."""

import pytest
import torch
from cases import Backend, Case, same_bits
from replays import enable_tapes
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import epmoe
from epmoe import staging

CASE = Case("nvfp4", H=32, I=16, E=3)
T, H, E, K = 4, CASE.H, CASE.E, CASE.K


def negated(tensor):
    """The same values, with their negatives in memory."""
    return torch._neg_view(-tensor)


def drawn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)


def routed(device):
    x, ids, weights = CASE.batch(T).to(device)
    return {"x": x, "topk_ids": ids, "topk_weights": weights}


def buffers(device):
    sides = {"x_packed": H // 2, "x_sf": H // 16}
    return {name: torch.zeros(T, n, dtype=torch.uint8, device=device) for name, n in sides.items()}


# Each of these gives a function that returns a list of tensors, and its keywords.


def forward(device):
    layer, given = CASE.layer(Backend(device, None)), routed(device)
    return lambda **given: [layer(**given)], given | {"out": torch.zeros_like(given["x"])}


def by_logits(device):
    layer, logits = CASE.layer(Backend(device, None)), drawn(device, T, E)
    x = routed(device)["x"]
    return lambda logits: layer(x, logits, do_finalize=False), {"logits": logits}


def prepared(device):
    layer, given = CASE.layer(Backend(device, None)), forward(device)[1]
    return lambda **given: [layer.prepare(**given).launch()], given


def dispatched(device):
    layer, given = CASE.layer(Backend(device, None)), forward(device)[1]
    return lambda **given: [layer.combine(layer.dispatch(**given))], given


def quantized(device):
    layer, given = CASE.layer(Backend(device, None)), routed(device)
    tokens = staging.quantize(given.pop("x"), "nvfp4")
    fields = {"data": tokens.data, "per_token_scale": tokens.per_token_scale}
    return lambda **fields: [layer(tokens._replace(**fields), **given)], fields


def norms(device):
    def run(before, after):
        before, after = (epmoe.RMSNorm(weight, 1e-6, 0.5) for weight in (before, after))
        layer = CASE.layer(Backend(device, None), input_norm=before, expert_norm=after)
        return [layer(**routed(device))]

    return run, {"before": drawn(device, H), "after": drawn(device, H)}


def masked(device):
    experts = CASE.experts(device)
    given = {"x": drawn(device, E, T, H), "masked_m": torch.full((E,), T, device=device)}
    return lambda **given: [experts.masked(**given)], given


def masked_quantized(device):
    tokens = staging.quantize(drawn(device, E * T, H), "nvfp4")
    tokens = epmoe.Quantized(*(part.unflatten(0, (E, T)) for part in tokens))
    run, given = masked(device)
    return (
        lambda **fields: run(**given | {"x": tokens._replace(**fields)}),
        {"per_token_scale": tokens.per_token_scale},
    )


def finalize(device):
    _, index, weights = routed(device).values()
    given = {"rows": drawn(device, E, H), "expert_weights": weights, "index": index}
    return lambda **given: [epmoe.finalize(**given)], given | {"out": drawn(device, T, H)}


def quantize(device):
    return lambda x: staging.quantize(x, "nvfp4"), {"x": drawn(device, T, H)}


def stage_inputs(device):
    def run(x, topk_ids, topk_weights):
        filled = [*buffers(device).values(), *map(torch.zeros_like, (ids, weights))]
        staging.prepare_megamoe_nvfp4_inputs(x, topk_weights, topk_ids, *filled)
        return filled

    _, ids, weights = routed(device).values()
    return run, routed(device)


def stage_with_norm(device):
    def run(x, weight):
        staging.prepare_megamoe_nvfp4_with_norm(x, weight, 1e-6, 0.5, **(filled := buffers(device)))
        return filled.values()

    return run, {"x": drawn(device, T, H), "weight": drawn(device, H)}


def router(device):
    def run(x, logits, **tensors):
        router = epmoe.Router(**tensors, scoring_func="sigmoid")
        return [router.logits(x), *router.select(logits, K)]

    shapes = {"x": (T, H), "logits": (T, E), "weight": (E, H), "bias": (E,)}
    shapes["e_score_correction_bias"] = (E,)
    return run, {name: drawn(device, *shape) for name, shape in shapes.items()}


def custom_routing(device):
    def run(weights, ids):
        router = epmoe.Router(custom_routing_function=lambda **_: (weights, ids))
        return [CASE.layer(Backend(device, None), router=router)(x, drawn(device, T, E))]

    x, ids, weights = routed(device).values()
    return run, {"weights": weights, "ids": ids}


def dense_weights(device):
    def run(w, bias, limit):
        biases = (bias, bias, None)
        experts = epmoe.Experts.from_dense(w, w, w, "bf16", limit=limit, biases=biases)
        return [epmoe.MoE(experts, E, K)(**routed(device))]

    given = {"w": drawn(device, E, H, H).bfloat16(), "bias": drawn(device, E, H)}
    return run, given | {"limit": drawn(device, E).abs()}


def stored_weights(device):
    def run(**scales):
        weight = epmoe.Weight(drawn(device, E, H, H).to(torch.float8_e4m3fn), **scales)
        experts = epmoe.Experts.from_quantized(weight, weight, weight, "fp8")
        return [epmoe.MoE(experts, E, K)(**routed(device))]

    shapes = {"scale": (E, H), "global_scale": (E,), "input_scale": (E,)}
    return run, {name: drawn(device, *shape).abs() for name, shape in shapes.items()}


ENTRIES = [forward, by_logits, prepared, dispatched, quantized, norms, masked, masked_quantized]
ENTRIES += [finalize, quantize, stage_inputs, stage_with_norm, router, custom_routing]


def results(run, given):
    return [part.clone() for part in run(**given)]


@pytest.mark.parametrize("entry", [*ENTRIES, dense_weights, stored_weights])
def test_a_negated_view_counts_for_its_values(where, entry):
    run, given = entry(where)
    want = results(run, given)
    for name, tensor in given.items():
        changed = given | {name: negated(torch.zeros_like(tensor) if name == "out" else tensor)}
        assert all(map(same_bits, results(run, changed), want)), name
        assert name != "out" or torch.equal(changed["out"], want[0])


@pytest.mark.parametrize("entry", [forward, masked, finalize, quantize, stage_inputs, router])
def test_no_triton_kernel_gets_a_tensor_without_memory(device, entry):
    run, given = entry(device)
    for name in given.keys() - {"bias", "e_score_correction_bias"}:
        with pytest.raises(TypeError, match="AsyncCollectiveTensor that has no memory"):
            run(**given | {name: AsyncCollectiveTensor(given[name])})


def test_a_repeated_call_tells_a_negated_view_apart(device, monkeypatch):
    replays, (run, given) = enable_tapes(monkeypatch), forward(device)
    want = [results(run, given) for _ in range(3)][-1]
    for name, tensor in given.items():
        assert same_bits(*results(run, given | {name: negated(tensor)}), *want), name
    assert len(replays) == 2 + len(given)


def test_a_prepared_call_reads_a_negated_view_at_each_launch(where):
    layer, given = CASE.layer(Backend(where, None)), routed(where)
    call = layer.prepare(**given | {"x": (x := negated(torch.zeros_like(given["x"])))})
    x.copy_(given["x"])
    assert same_bits(call.launch(), layer(**given))


def test_buffers_that_are_filled_in_place_cannot_be_negated_views(where):
    run, given = masked(where)
    with pytest.raises(ValueError, match="out is a negated view; pass a plain tensor"):
        run(**given, out=negated(given["x"]))
    x, ids, weights = routed(where).values()
    filled = buffers(where) | {"topk_idx_out": ids.clone(), "topk_weights_out": weights.clone()}
    for name, buffer in filled.items():
        with pytest.raises(ValueError, match=f"{name} is a negated view"):
            staging.prepare_megamoe_nvfp4_inputs(
                x, weights, ids, **filled | {name: negated(buffer)}
            )


@pytest.mark.parametrize("form", [negated, torch.nn.Parameter, lambda w: w.T.contiguous().T])
def test_a_routers_weight_may_be_replaced_by_any_view(where, form):
    x, weight = drawn(where, T, H), drawn(where, 1, E, H)[0]
    assigned, loaded = (epmoe.Router(torch.zeros_like(weight)) for _ in range(2))
    assigned.weight = form(weight)
    loaded.load_state_dict({"weight": form(weight)}, assign=True)
    for each in (assigned, loaded):
        assert same_bits(each.logits(x), epmoe.Router(weight).logits(x))


@pytest.mark.parametrize("name", ["weight", "bias", "e_score_correction_bias"])
@pytest.mark.parametrize("form", [negated, lambda t: torch.stack([t, t], -1)[..., 0]])
def test_a_view_that_is_slipped_into_a_router_is_refused(device, name, form):
    bias = drawn(device, E)
    router = epmoe.Router(drawn(device, E, H), bias=bias, e_score_correction_bias=bias)
    router.register_buffer(name, form(getattr(router, name)))
    with pytest.raises(ValueError, match=f"router's {name} is a strided or negated view"):
        router.select(router.logits(drawn(device, T, H)), K)
