"""`epmoe run`"""

import argparse
import json
import math
import os
import statistics
import time
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from epmoe import ExpertGroup, Experts, MoE, Router, reference
from epmoe.cli import verify
from epmoe.cli.ranks import positive
from epmoe.cli.timing import device_name
from epmoe.comm.choice import HEAPS, TRANSPORTS
from epmoe.comm.ranks import Ranks
from epmoe.comm.traffic import Sent, Traffic, Wire, count_traffic
from epmoe.compute import MAIN_LOOPS
from epmoe.errors import check_tensor
from epmoe.formats import FAMILIES, FLOAT_DTYPES
from epmoe.selfcheck import is_acceptable

SUMMARY = "Run one layer across ranks, and check it against the reference."
_E, _K, _H, _I = 16, 4, 512, 256  # of the seeded layer
_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a checkpoint folder or hub id (default: small seeded weights)")
    add("--layer", type=int, help="which of the model's layers, from 0 (default: 0)")
    add("--family", choices=FAMILIES, help="default: the checkpoint's own, or nvfp4")
    tokens = parser.add_mutually_exclusive_group().add_argument
    tokens("--tokens", type=positive, help=f"random tokens on each rank (default: {_TOKENS})")
    tokens("--input", help="a safetensors file with one tensor [..., H], dealt out to the ranks")
    add("--main-loop", choices=MAIN_LOOPS, help="default: the GEMM that suits the GPU")
    add("--transport", choices=TRANSPORTS, default="auto")
    add("--heap", choices=HEAPS, default="torch", help="the peer transport's symmetric memory")
    add("--node-size", type=positive, help="take this many ranks for a node; 1 forces puts")
    add("--json", action="store_true", help="print one JSON object instead of the table")


def run(options: argparse.Namespace, device: torch.device) -> int:
    ranks = Ranks(None)
    group, layer, tokens = ranks.together(lambda: _prepare(options, ranks, device))
    with group:
        report = measure(layer, tokens.to(device), group)
        chosen = {"transport": group.transport, "transport_reason": group.reason}
        report = {"model": options.model, **chosen, **report}
    if ranks.rank == 0:
        print(json.dumps(report) if options.json else _table(report), flush=True)
    return 0 if report["ok"] else 1


def _prepare(
    options: argparse.Namespace, ranks: Ranks, device: torch.device
) -> tuple[ExpertGroup, MoE, Tensor]:
    """This rank's part of the layer, and the tokens of all ranks. Nothing here is collective."""
    if options.model is None and options.layer is not None:
        raise ValueError(f"got --layer {options.layer} without --model; say whose layer it is")
    tokens = None if options.input is None else _read_tokens(options.input)
    most = (options.tokens or _TOKENS) if tokens is None else math.ceil(len(tokens) / ranks.size)
    chosen = {name: vars(options)[name] for name in ("transport", "heap", "node_size")}
    group = ExpertGroup(ranks, most, device=device, **chosen)
    if options.model is None:
        layer = seeded_layer(options.family or "nvfp4", group, device, options.main_loop)
    else:
        which = (options.model, options.layer or 0, options.family)
        layer = MoE.from_pretrained(*which, group, main_loop=options.main_loop)
    hidden = layer.experts.hidden
    if tokens is None:
        tokens = seeded_tokens(ranks.size * most, hidden)
    check_tensor(f"the tensor in {options.input}", tokens, ("T", hidden), FLOAT_DTYPES)
    if not tokens.isfinite().all():
        raise ValueError(f"{options.input} holds NaN or infinity; pass finite tokens")
    return group, layer, tokens


def _read_tokens(path: str) -> Tensor:
    try:
        tensors = list(load_file(path).items())
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is no complete safetensors file: {error}") from error
    if len(tensors) != 1 or not tensors[0][1].numel() or not tensors[0][1].dim():
        found = {name: list(tensor.shape) for name, tensor in tensors}
        raise ValueError(f"{path} holds {found}; save one tensor of shape [..., H] in it")
    return tensors[0][1].reshape(-1, tensors[0][1].shape[-1])


def _seeded(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def seeded_tokens(count: int, hidden: int) -> Tensor:
    return _seeded(0, count, hidden).bfloat16()


def seeded_layer(
    family: str, group: ExpertGroup, device: torch.device, main_loop: str | None
) -> MoE:
    mine = list(group.local_experts(_E))
    gate, up = (_seeded(1, 2, _E, _I, _H)[:, mine] * _H**-0.5).to(device)
    down = (_seeded(2, _E, _H, _I)[mine] * _I**-0.5).to(device)
    router = Router((_seeded(3, _E, _H) * _H**-0.5).bfloat16().to(device))
    experts = Experts.from_dense(gate, up, down, family)
    return MoE(experts, _E, _K, group=group, router=router, main_loop=main_loop)


def measure(layer: MoE, tokens: Tensor, group: ExpertGroup) -> dict[str, Any]:
    """`tokens` are those of all ranks."""
    ranks = group.ranks
    x = tokens.tensor_split(ranks.size)[ranks.rank]
    layer(x)
    seconds = []
    for _ in range(20 if x.is_cuda else 3):
        layer.check()
        ranks.gather(None)
        start = time.perf_counter()
        y = layer(x)
        layer.check()
        seconds.append(time.perf_counter() - start)
    want = verify.expected_output(layer, tokens).tensor_split(ranks.size)[ranks.rank]
    mine = (reference.row_errors(y.cpu(), want).tolist(), statistics.median(seconds), layer.held)
    errors, times, held = zip(*ranks.gather(mine), strict=True)

    experts, traffic = layer.experts, _traffic(layer, tokens, group)
    every_error = torch.tensor([error for own in errors for error in own])
    return {
        "ranks": ranks.size,
        "family": experts.family.name,
        "device": x.device.type,
        "device_name": device_name(x.device),
        "kernels": layer.kernels,
        "shape": {
            "H": experts.hidden,
            "I": experts.intermediate,
            "E": layer.num_experts,
            "K": layer.top_k,
        },
        "max_row_error": _finite(every_error.tolist()),
        "ok": is_acceptable(every_error, layer.experts.family),
        "per_rank": [
            {
                "tokens": len(errors[rank]),
                "experts": len(held[rank]),
                "max_row_error": _finite(errors[rank]),
                "milliseconds": 1e3 * times[rank],
                "bytes_sent": Traffic(*map(sum, zip(*traffic[rank], strict=True)))._asdict(),
                "bytes_between_nodes": traffic[rank].between._asdict(),
            }
            for rank in range(ranks.size)
        ],
    }


def _traffic(layer: MoE, tokens: Tensor, group: ExpertGroup) -> list[Sent]:
    owner = torch.empty(layer.num_experts, dtype=torch.int64)
    for rank, ids in enumerate(layer.placement):
        owner[ids] = rank
    served_by = owner[verify.reference_routing(layer, tokens)[1].cpu()].tensor_split(group.size)
    own_node = os.environ.get("GROUP_RANK")  # torchrun's number for it
    nodes = group.ranks.gather(group.rank // group.node_size if group.node_size else own_node)
    between = torch.tensor([[ours != theirs for theirs in nodes] for ours in nodes])
    rows = (layer.experts.family.tokens, layer.experts.hidden, group.capacity)
    return count_traffic(served_by, Wire(group.transport, *rows, group.teams, between))


def _finite(errors: list[float]) -> float | None:
    """The largest error; JSON has no infinity."""
    largest = max(errors, default=0.0)
    return largest if math.isfinite(largest) else None


def error_text(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.4f}"


def _table(report: dict[str, Any]) -> str:
    shape = " ".join(f"{name}={size}" for name, size in report["shape"].items())
    lines = [
        f"{report['model'] or 'seeded weights'}: {shape}, {report['family']}",
        f"{report['ranks']} x {report['device_name']}, {report['kernels']} kernels, "
        f"{report['transport']} transport ({report['transport_reason']})",
        "",
        "rank  tokens  experts  max row error  time (ms)  bytes sent",
    ]
    for rank, row in enumerate(report["per_rank"]):
        lines.append(
            f"{rank:4}{row['tokens']:8}{row['experts']:9}{error_text(row['max_row_error']):>15}"
            f"{row['milliseconds']:11.3f}{sum(row['bytes_sent'].values()):12,}"
        )
    verdict = "ok: matches" if report["ok"] else "FAILED: differs from"
    lines += ["", f"{verdict} the reference, max row error {error_text(report['max_row_error'])}"]
    return "\n".join(lines)
