"""Launches every kind of kernel on small odd shapes, for `compute-sanitizer`: `make memcheck`.

Its arguments are families, `routers` and `staging`; without any it runs them all. The sanitizer
sees a tensor's bounds only under PYTORCH_NO_CUDA_MEMORY_CACHING=1. Run it once natively first, so
that nothing is compiled under the sanitizer. Without a GPU it needs TRITON_INTERPRET=1.
"""

import argparse
from functools import partial

import torch
from cases import KINDS, Backend, Batch, Case, assert_rows_close, same_bits
from streams import lone_peer_group

import epmoe
from epmoe import reference
from epmoe.kernels.launch import resolve_device
from epmoe.router import METHODS
from epmoe.staging import prepare_megamoe_nvfp4_inputs, prepare_megamoe_nvfp4_with_norm, quantize

NARROW, WIDE = 8, 256


def family(kind, device):
    case = Case(kind, H=144, I=80, E=5, K=3)
    for main_loop in (None, "portable"):
        for plan, tokens in ((NARROW, 7), (WIDE, 171)):
            layer, batch = case.layer(Backend(device, main_loop), plan=plan), case.batch(tokens)
            batch.ids[:, 0] = case.E - 1  # the last weights, and tiles of full width
            case.verify(batch.through(layer), batch)

    backend, batch = Backend(device, None), case.batch(7)
    layer = case.layer(backend, plan=NARROW)
    want = batch.through(layer)
    assert same_bits(epmoe.finalize(*batch.through(layer, do_finalize=False)), want)
    if layer.experts.family.tokens.quantized:
        x, ids, weights = batch.to(device)
        x = quantize(x, case.family, case.token_scale)
        assert same_bits(layer(x, topk_ids=ids, topk_weights=weights), want)
    with lone_peer_group(max_tokens=7) as group:
        layer = case.layer(backend, group, plan=NARROW)
        assert same_bits(batch.through(layer), want)
        case.batch(0).through(layer)
        group.check()
    masked(case, device)


def masked(case, device):
    counts, most = torch.tensor([3, 0, 1, 2, 3]), 3
    x, live = case.batch(case.E * most).x, (torch.arange(most) < counts[:, None]).flatten()
    batches = x.view(case.E, most, case.H).to(device)
    y = case.experts(device).masked(batches, counts.to(device), main_loop="portable")
    ids = torch.arange(case.E).repeat_interleave(most)[:, None]
    case.verify(y.flatten(0, 1).cpu()[live], Batch(x, ids, torch.ones(len(x), 1)).rows(live))


def routers(device):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(n, 144, generator=generator).bfloat16() / 4 for n in (12, 4099))
    for tokens in (1, 1031, len(x)):  # each tile of the logits
        z = epmoe.Router(weight).to(device).logits(x[:tokens].to(device))
        assert_rows_close(z, x[:tokens].float() @ weight.float().T, "bf16")
    z, bias = z[:5].clone(), torch.arange(12.0).cos()
    grouped = {"num_expert_group": 3, "topk_group": 2, "e_score_correction_bias": bias}
    for settings in (*METHODS.values(), {**METHODS["DeepSeekV3"], **grouped}):
        settings = {k: v for k, v in settings.items() if k != "apply_router_weight_on_input"}
        _, ids = epmoe.Router(**settings).to(device).select(z, 3)
        assert ids.tolist() == reference.route(z.cpu(), 3, **settings)[1].tolist()


def staging(device):
    """vLLM's two functions, then a layer with both norms and a shared expert."""
    case, backend = Case("nvfp4", H=144, I=80, E=5, K=3), Backend(device, None)
    x, ids, weights = batch = case.batch(7).to(device)
    padding, gain = torch.arange(7, device=device) == 2, torch.ones(case.H, device=device)
    shapes = [(72, torch.uint8), (9, torch.uint8), (3, torch.int64), (3, torch.float32)]
    inputs = epmoe.Inputs(*(torch.empty(7, n, dtype=d, device=device) for n, d in shapes))
    prepare_megamoe_nvfp4_inputs(x, weights, ids, *inputs, padding)
    prepare_megamoe_nvfp4_with_norm(x, gain, 1e-6, 1.0, inputs.x_packed, inputs.x_sf)
    norms = dict.fromkeys(("input_norm", "expert_norm"), epmoe.RMSNorm(gain, 1e-6))
    whole = case.layer(backend, plan=NARROW, shared=Case(E=1).experts(device), **norms)
    for y in (case.layer(backend, plan=NARROW)(inputs), batch.through(whole, is_padding=padding)):
        assert y.isfinite().all() and torch.equal(y.any(1), ~padding)


def main():
    parts = {kind: partial(family, kind) for kind in KINDS}
    parts |= {"routers": routers, "staging": staging}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().names or list(parts)
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"{unknown[0]} is not one of: {', '.join(parts)}")
    torch.set_num_threads(1)
    for name in names:
        parts[name](resolve_device(None))
        print(name, "ok", flush=True)


if __name__ == "__main__":
    main()
