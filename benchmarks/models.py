"""Layers of Qwen3-30B-A3B's shape in transformers: a block's time, packing, and loading's memory.

To try it on a CPU: --shape 256,128,16,4 --vocabulary 4096 --tokens 1 8
"""

import argparse
import gc
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from epmoe import Experts, MoE
from epmoe.cli.timing import machine
from epmoe.integrations.transformers import convert, load
from epmoe.reference import row_errors

BUILT_IN = ("eager", "batched_mm", "grouped_mm")
FAMILY = "nvfp4_a16"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="2048,768,128,8", help="H,I,E,K")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128])
    parts = {"blocks": time_blocks, "packing": time_packing, "loading": measure_loading}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{machine(DEVICE)}, transformers {transformers.__version__}; {FAMILY}")
    for part in options.only:
        with torch.inference_mode():
            parts[part](options)


def build(options: argparse.Namespace) -> Any:
    H, I, E, K = map(int, options.shape.split(","))
    config = transformers.Qwen3MoeConfig(
        vocab_size=options.vocabulary,
        num_hidden_layers=options.layers,
        hidden_size=H,
        head_dim=H // 16,
        moe_intermediate_size=I,
        num_experts=E,
        num_experts_per_tok=K,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def wall_seconds(calls: Sequence[Callable[[], object]]) -> float:
    """For one call, from the first launch until the device has finished the last."""
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    synchronize()
    return (time.perf_counter() - start) / len(calls)


def block_seconds(blocks: list[Any], x: Tensor) -> float:
    calls = [partial(block, x) for block in blocks]
    wall_seconds(calls * 2)
    turns = max(1, int(0.04 / wall_seconds(calls) / len(calls)))
    return statistics.median(wall_seconds(calls * turns) for _ in range(5))


def time_blocks(options: argparse.Namespace) -> None:
    model = build(options)
    blocks = [layer.mlp for layer in model.model.layers]
    shape = (1, max(options.tokens), model.config.hidden_size)
    x = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    want = [block(x)[0] for block in blocks]

    def row(name: str, tolerance: float) -> list[float]:
        # The median, since a token near a tie takes another expert if the logits round otherwise.
        for block, rows in zip(blocks, want, strict=True):
            for tokens in options.tokens:
                got = torch.cat([block(part)[0] for part in x[:, : 16 * tokens].split(tokens, 1)])
                if not (error := row_errors(got, rows[: len(got)]).median()) < tolerance:
                    raise SystemExit(f"{name} is off by {error:.3f} at {tokens} tokens")
        times = [block_seconds(blocks, x[:, :tokens]) for tokens in options.tokens]
        print(f"{name:12}" + "".join(f"{each * 1e6:9.0f}" for each in times), flush=True)
        return times

    print("\nThe MoE block with its router, eager, in microseconds")
    print(f"{'tokens':12}" + "".join(f"{tokens:9}" for tokens in options.tokens))
    theirs = []
    for name in BUILT_IN:
        model.set_experts_implementation(name)
        theirs.append(row(name, 0.02))
    convert(model, FAMILY)
    ours = row("epmoe", 0.25)  # NVFP4 rounds each of three matrices by 0.095
    ratios = [min(others) / own for own, *others in zip(ours, *theirs, strict=True)]
    print(f"{'speed-up':12}" + "".join(f"{ratio:8.2f}x" for ratio in ratios))


def time_packing(options: argparse.Namespace) -> None:
    H, I, E, _ = map(int, options.shape.split(","))
    shapes = [(E, I, H), (E, I, H), (E, H, I)]
    dense = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]
    print(f"\nExperts.from_dense on {E} experts, in seconds, three times")
    for family in (FAMILY, "mxfp4", "fp8_block"):
        times = [wall_seconds([partial(Experts.from_dense, *dense, family)]) for _ in range(3)]
        print(f"{family:12}" + "".join(f"{each:9.3f}" for each in times), flush=True)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@contextmanager
def resident_samples() -> Iterator[list[int]]:
    """Each millisecond, since not every kernel can reset a process's high-water mark."""
    samples, done = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(resident_bytes())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def measure_loading(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        build(options).save_pretrained(folder)
        stored = sum(file.stat().st_size for file in Path(folder).iterdir())
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_reserved(), time.perf_counter()
        with resident_samples() as samples:
            model = load(folder, FAMILY, device=DEVICE)
        took = time.perf_counter() - start

    tensors = [*model.parameters(), *model.buffers()]
    for experts in (each.experts for each in model.modules() if isinstance(each, MoE)):
        tensors += [*experts.fc1.tensors.values(), *experts.fc2.tensors.values()]
    kept = sum(tensor.nbytes for tensor in tensors)
    print(f"\nload read {stored // MIB} MiB in {took:.1f} s and keeps {kept // MIB} MiB")
    peaks = {"cpu": max(samples) - samples[0]}
    if DEVICE.type == "cuda":
        peaks["cuda"] = torch.cuda.max_memory_reserved() - before
    peaks[DEVICE.type] -= kept
    for device, peak in peaks.items():
        print(f"peak beyond that, {device:5}{peak // MIB:7} MiB")


if __name__ == "__main__":
    main()
