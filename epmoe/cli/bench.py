"""`epmoe bench`"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from epmoe import MoE, reference
from epmoe.cli import plot, timing, workload
from epmoe.cli.ranks import positive
from epmoe.cli.workload import Dense, Shape
from epmoe.compute import MAIN_LOOPS, find_main_loop
from epmoe.formats import FAMILIES
from epmoe.selfcheck import is_acceptable

SUMMARY = "Time one rank's layer against the hardware's floor and plain torch."
_SHAPES = {"cuda": workload.SHAPES, "cpu": [Shape(512, 256, 16, 4)]}
_TOKENS = {"cuda": [1, 8, 32, 128, 512, 2048, 8192], "cpu": [1, 8, 64, 512]}
_CHECKED_ROWS = 64  # of each call
_HEADER = (
    f"{'H,I,E,K':18}{'family':15}{'kernels':10}{'tokens':>7}{'epmoe':>11}{'floor':>11}"
    f"{'torch':>11}{'x floor':>9}{'speed-up':>10}"
)

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, families = parser.add_argument, ["nvfp4", "nvfp4_a16"]
    add("--families", nargs="+", choices=FAMILIES, default=families, help="default: %(default)s")
    add("--shapes", nargs="+", type=Shape.parse, help="each H,I,E,K (default: by device)")
    add("--tokens", nargs="+", type=positive, help="token counts (default: by device)")
    add("--main-loop", choices=MAIN_LOOPS, help="default: the GEMM that suits the GPU")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    add("--plot", metavar="FILE", help="also draw the times, as .png, .svg or .pdf")
    parser.set_defaults(ranks=1)


def run(options: argparse.Namespace, device: torch.device) -> int:
    if options.plot is not None:
        plot.check(options.plot)
    for family in options.families:  # refuse now, not after minutes
        find_main_loop(options.main_loop, FAMILIES[family], device)
    torch.manual_seed(0)
    machine = timing.machine(device)
    bandwidth, rate = timing.copy_bandwidth(device), timing.product_rate(device)
    if not options.json:
        limits = f"{bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:.3g} TFLOP/s"
        print(f"{machine}; {limits}; microseconds\n\n{_HEADER}", flush=True)
    rows = []
    for row in _measurements(options, device):
        row["floor_us"] = 1e6 * max(row["bytes"] / bandwidth, row["flops"] / rate)
        rows.append(row)
        if not options.json:
            print(_line(row), flush=True)
    ok = all(row["ok"] for row in rows)
    if options.json:
        peaks = {"bytes_per_second": bandwidth, "flops_per_second": rate}
        print(json.dumps({"machine": machine, **peaks, "ok": ok, "rows": rows}), flush=True)
    if not ok:
        print("epmoe: an output differs from the reference; run epmoe doctor", file=sys.stderr)
    elif options.plot is not None:
        plot.draw(rows, machine).savefig(options.plot)
    return 0 if ok else 1


def _measurements(options: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    for shape in options.shapes or _SHAPES[device.type]:
        dense = workload.dense_weights(shape, device)
        counts = sorted(set(options.tokens or _TOKENS[device.type]))
        plain = {tokens: _time_plain_torch(dense, shape, tokens) for tokens in counts}
        for family in options.families:
            layers = workload.build(dense, family, shape.K, options.main_loop)
            weights = layers[0].experts.dequantize(as_multiplied=True)
            stored = reference.DenseExperts(*weights, family)
            case = {"shape": str(shape), "family": family, "kernels": layers[0].kernels}
            for tokens in counts:
                measured = _time_layers(layers, stored, shape, tokens)
                yield {**case, "tokens": tokens, **measured, "torch_us": plain[tokens]}
            del layers, weights, stored  # before the next are built


def _time_plain_torch(dense: Dense, shape: Shape, tokens: int) -> float:
    device = dense[0].device
    calls = [
        workload.plain_torch(each, **workload.batch(tokens, shape, device))
        for each in workload.in_turn([dense], tokens)
    ]
    return 1e6 * timing.seconds(calls, device)


def _time_layers(
    layers: list[MoE], stored: reference.DenseExperts, shape: Shape, tokens: int
) -> Row:
    """A wrong answer gets no time."""
    experts = layers[0].experts
    calls, samples, hit = [], [], []
    for layer in workload.in_turn(layers, tokens):
        given = workload.batch(tokens, shape, experts.device)
        calls.append(partial(layer, **given))
        samples.append([part[:_CHECKED_ROWS] for part in (calls[-1](), *given.values())])
        hit.append(len(given["topk_ids"].unique()))
    # Rows of every call, since the median of a single token would be that token's error.
    got, x, ids, weights = (torch.cat(parts) for parts in zip(*samples, strict=True))
    errors = reference.row_errors(got, reference.moe(x, ids, weights, stored))
    ok = is_acceptable(errors, experts.family)
    return {
        "ok": ok,
        "bytes": round(statistics.mean(hit) * workload.expert_bytes(experts)),
        "flops": 6 * tokens * shape.K * shape.H * shape.I,
        "epmoe_us": 1e6 * timing.seconds(calls, experts.device) if ok else None,
    }


def _line(row: Row) -> str:
    case = f"{row['shape']:18}{row['family']:15}{row['kernels']:10}{row['tokens']:7}"
    if not row["ok"]:
        return f"{case}{'FAILED':>11}"
    ours, floor, plain = row["epmoe_us"], row["floor_us"], row["torch_us"]
    return f"{case}{ours:11.1f}{floor:11.1f}{plain:11.1f}{ours / floor:9.2f}{plain / ours:10.2f}"
