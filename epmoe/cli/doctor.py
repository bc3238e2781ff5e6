"""`epmoe doctor`"""

import argparse
import json
from typing import Any

import torch

from epmoe import ExpertGroup
from epmoe.cli.run import error_text, measure, seeded_layer, seeded_tokens
from epmoe.cli.timing import machine
from epmoe.comm import nvshmem
from epmoe.comm.choice import Reach
from epmoe.comm.ranks import Ranks
from epmoe.compute import MAIN_LOOPS, find_main_loop
from epmoe.formats import FAMILIES, Family
from epmoe.kernels import cpu
from epmoe.kernels.launch import uses_triton
from epmoe.selfcheck import RUN_ON, platform

SUMMARY = "Say which kernels and transport this machine gets, and why, and check them."
_TOKENS = 32  # on each rank

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--families", nargs="+", choices=FAMILIES, default=["nvfp4"], help="to check (nvfp4)")
    add("--json", action="store_true", help="print one JSON object instead of the text")


def run(options: argparse.Namespace, device: torch.device) -> int:
    ranks = Ranks(None)
    report = ranks.together(lambda: _facts(ranks, device))
    speaks = ranks.rank == 0 and not options.json
    if speaks:  # first, since the checks compile, and may fail
        print(_describe(report), end="\n\n", flush=True)
    checks = []
    for family in options.families:
        checks.append(check := _check(family, ranks, device))
        report["kernels"][family] = {"name": check["kernels"], "reason": check["kernels_reason"]}
        if speaks:
            print(_verdict(check), flush=True)
    ok = all(check["ok"] for check in checks)
    if ranks.rank == 0 and options.json:
        print(json.dumps({**report, "checks": checks, "ok": ok}), flush=True)
    elif speaks:  # last, since a check may have found that a family gets other kernels
        print(f"\n{_table(report['kernels'])}", flush=True)
        if ranks.size < report["gpus"]:
            print(f"\nFor the transport between GPUs, run: epmoe doctor --ranks {report['gpus']}")
    return 0 if ok else 1


def _facts(ranks: Ranks, device: torch.device) -> Report:
    reach, where = Reach.of(ranks.identity, device), platform(device)
    return {
        "machine": machine(device),
        "ranks": ranks.size,
        "gpus": torch.cuda.device_count() if reach.gpu else 0,
        "gpus_mapped": len(reach.mapped),
        "rdma": reach.has_rdma,
        "nvshmem_obstacle": nvshmem.obstacle([ranks.identity], True) if reach.gpu else "no GPU",
        "platform": where,
        "kernels": {name: kernels_for(family, device) for name, family in FAMILIES.items()},
    }


def kernels_for(family: Family, device: torch.device, checked: bool = False) -> dict[str, str]:
    """What a layer starts with. Only building one, as a check does, shows whether it falls back."""
    if device.type != "cuda":
        if uses_triton(torch.empty(0, device=device)):
            return {"name": "portable", "reason": "TRITON_INTERPRET is set, which is very slow"}
        return {"name": "torch", "reason": f"{_why_the_cpu()}; {cpu.describe()}"}
    major, minor = capability = torch.cuda.get_device_capability(device)
    loop, reason = find_main_loop(None, family, device), f"compute capability {major}.{minor}"
    if loop.import_error is not None:
        reason = f"the {loop.name} kernels cannot be imported: {loop.import_error}"
        return {"name": "portable", "reason": reason}
    if loop.name == "hopper" and not checked and platform(device) not in RUN_ON:
        reason += f"; portable if their self-check fails, which --families {family.name} shows"
    if loop.name == "portable":
        obstacle = major >= 10 and MAIN_LOOPS["blackwell"].obstacle(capability, family)
        reason = obstacle or f"{reason} is neither Hopper's nor Blackwell's"
    return {"name": loop.name, "reason": reason}


def _why_the_cpu() -> str:
    if torch.cuda.is_available():
        return "--device is cpu"
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    return "torch finds no GPU; look at the driver and at CUDA_VISIBLE_DEVICES"


def _check(family: str, ranks: Ranks, device: torch.device) -> Report:
    """A small layer on all ranks, against the reference."""
    with ExpertGroup(ranks, _TOKENS, device=device) as group:
        layer = ranks.together(lambda: seeded_layer(family, group, device, None))
        tokens = seeded_tokens(ranks.size * _TOKENS, layer.experts.hidden)
        report = measure(layer, tokens.to(device), group)
    found = {key: report[key] for key in ("family", "kernels", "max_row_error", "ok")}
    usual = kernels_for(FAMILIES[family], device, checked=True)["reason"]
    found["kernels_reason"] = layer.fallback_reason or usual
    return {**found, "transport": group.transport, "transport_reason": group.reason}


def _describe(report: Report) -> str:
    lines = [f"{report['ranks']} x {report['machine']}"]
    if report["gpus"]:
        known = (
            "tested" if report["platform"] in RUN_ON else "untested, so kernels check themselves"
        )
        lines += [
            f"{report['platform']}: {known}",
            f"GPUs: {report['gpus']}, of which rank 0 maps {report['gpus_mapped']}",
            f"RDMA card: {'found' if report['rdma'] else 'none'}",
            f"NVSHMEM: {report['nvshmem_obstacle'] or 'can run'}",
        ]
    return "\n".join(lines)


def _table(kernels: Report) -> str:
    rows = {"family": {"name": "kernels", "reason": "why"}, **kernels}
    return "\n".join(f"{family:15}{row['name']:11}{row['reason']}" for family, row in rows.items())


def _verdict(check: Report) -> str:
    error = error_text(check["max_row_error"])
    return (
        f"{'ok' if check['ok'] else 'FAILED'}: {check['family']}, {check['kernels']} kernels, "
        f"{check['transport']} transport ({check['transport_reason']}), max row error {error}"
    )
