"""`epmoe bench`"""

import argparse
import json
import sys
from collections.abc import Iterator

import torch

from epmoe import supports
from epmoe.cli import plot, timing, workload
from epmoe.cli.measure import Row, measure_family
from epmoe.cli.workload import Dense, Shape
from epmoe.compute import MAIN_LOOPS, find_main_loop
from epmoe.formats import FAMILIES

SUMMARY = "Time one rank's layer against the hardware's floor and plain torch."
_HEADER = (
    f"{'H,I,E,K':18}{'family':15}{'kernels':10}{'tokens':>7}{'epmoe':>11}{'floor':>11}"
    f"{'torch':>11}{'x floor':>9}{'speed-up':>10}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, ["nvfp4", "nvfp4_a16"])
    add = parser.add_argument
    add("--main-loop", choices=MAIN_LOOPS, help="default: the GEMM that suits the GPU")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    add("--plot", metavar="FILE", help="also draw the times, as .png, .svg or .pdf")
    parser.set_defaults(ranks=1)


def run(options: argparse.Namespace, device: torch.device) -> int:
    if options.plot is not None:
        plot.check(options.plot)
    for family in options.families:  # refuse now, not after minutes
        find_main_loop(options.main_loop, FAMILIES[family], device)
        for shape in options.shapes or ():
            if reason := supports(family, *shape, device=device)[1]:
                raise ValueError(f"in --shapes {shape}, {reason}")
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
    shapes, counts = workload.cases(options, device)
    for shape in shapes:
        dense = workload.dense_weights(shape, device)
        plain = {tokens: _time_plain_torch(dense, shape, tokens) for tokens in counts}
        for family in options.families:
            for row in measure_family(dense, shape, family, counts, options.main_loop):
                yield {**row, "torch_us": plain[row["tokens"]]}


def _time_plain_torch(dense: Dense, shape: Shape, tokens: int) -> float:
    device = dense[0].device
    calls = [
        workload.plain_torch(each, **workload.batch(tokens, shape, device))
        for each in workload.in_turn([dense], tokens)
    ]
    return 1e6 * timing.seconds(calls, device)


def _line(row: Row) -> str:
    case = f"{row['shape']:18}{row['family']:15}{row['kernels']:10}{row['tokens']:7}"
    if not row["ok"]:
        return f"{case}{'FAILED':>11}"
    ours, floor, plain = row["epmoe_us"], row["floor_us"], row["torch_us"]
    return f"{case}{ours:11.1f}{floor:11.1f}{plain:11.1f}{ours / floor:9.2f}{plain / ours:10.2f}"
