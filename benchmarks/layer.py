"""epmoe's families beside other libraries' MoE layers. Run it as `python -m benchmarks.layer`.

Every answer is checked before it is timed. A peer that is missing, raises or is wrong is skipped,
with the reason. The exit status is 1 if one of epmoe's answers is wrong.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.comparison import Results
from benchmarks.rivals import RIVALS, weights
from epmoe.cli import plot, timing, workload
from epmoe.cli.measure import Row, measure_family, try_out
from epmoe.cli.workload import Dense, Shape
from epmoe.formats import FAMILIES
from epmoe.kernels.launch import resolve_device


def measure_peer(dense: Dense, shape: Shape, name: str, counts: list[int]) -> Iterator[Row]:
    rival = RIVALS[name]
    fc1, fc2, stored = weights.quantize(dense, rival.quantizer)
    read = shape.K * (fc1.bytes_of_an_expert + fc2.bytes_of_an_expert)
    copies = 1 + workload.spare_copies(read, fc1.data.device)
    layers = [rival.build(fc1.copy(), fc2.copy(), shape) for _ in range(copies)]
    case = {"shape": str(shape), "peer": name, "weights": rival.weight_format}
    for tokens in counts:
        trial = try_out(layers, stored, shape, tokens)
        if (error := float(trial.errors.max())) > rival.tolerance:
            raise ArithmeticError(f"at {tokens} tokens a row is wrong by {error:.3g}")
        yield {**case, "tokens": tokens, "error": error, "us": trial.microseconds()}


def measure(options: argparse.Namespace, device: torch.device, results: Results) -> Iterator[str]:
    """Fills `results`, and names each layer that is done."""
    shapes, counts = workload.cases(options, device)
    formats = {FAMILIES[family].weights.name for family in options.families}
    for shape in shapes:
        dense = workload.dense_weights(shape, device)
        for family in options.families:
            results.epmoe.extend(measure_family(dense, shape, family, counts))
            yield f"{family} at {shape}"
        for name in options.peers:
            if RIVALS[name].weight_format not in formats:
                continue
            try:
                for row in measure_peer(dense, shape, name, counts):
                    results.peers.append(row)
            except Exception as error:  # other libraries raise anything
                reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                results.skipped.append({"shape": str(shape), "peer": name, "reason": reason})
                yield f"{name} at {shape} is skipped: {reason}"
            else:
                yield f"{name} at {shape}"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_arguments(parser, list(FAMILIES))
    add = parser.add_argument
    add("--peers", nargs="*", choices=RIVALS, default=list(RIVALS), help="default: all")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    add("--json", metavar="FILE", type=Path, help="write all results, anew after each layer")
    add("--plot", metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    if options.json is not None and not options.json.parent.is_dir():
        parser.error(f"--json is {options.json}; pass a file in a folder that exists")
    if options.plot is not None:
        try:
            plot.check(options.plot)
        except (ValueError, ImportError) as error:
            parser.error(str(error))
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    device = resolve_device(options.device)
    torch.manual_seed(0)
    results = Results(timing.machine(device))
    for done in measure(options, device, results):
        print(done, file=sys.stderr, flush=True)
        if options.json is not None:  # a peer's fault may end the process
            derived = {"speed_ups": list(results.speed_ups()), "summary": list(results.summary())}
            options.json.write_text(json.dumps(asdict(results) | derived, indent=1))
    print(results.markdown())
    if options.plot is not None and any(results.speed_ups()):
        results.figure().savefig(options.plot)
    elif options.plot is not None:
        print("no peer ran, so there is nothing to draw", file=sys.stderr)
    return 0 if all(row["ok"] for row in results.epmoe) else 1


if __name__ == "__main__":
    sys.exit(main())
