"""A whole call of the layer on the CPU, beside transformers' experts in bf16."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from epmoe import Experts, MoE, reference
from epmoe.cli.timing import machine
from epmoe.cli.workload import SHAPES, Dense, Shape, batch, dense_weights
from epmoe.formats import FAMILIES
from epmoe.kernels import cpu
from epmoe.selfcheck import as_reference, is_acceptable

Batch = dict[str, Tensor]
Contender = Callable[..., Tensor]

CPU = torch.device("cpu")
_COPIED_BYTES = 2**30  # batched_mm copies an expert for each route; beyond this it is left out
_CHECKED_TOKENS = 5
_FAMILIES = ["nvfp4", "nvfp4_a16", "nvfp4_a8"]


def peers(dense: Dense, shape: Shape) -> dict[str, Contender]:
    """Each of transformers' implementations that runs on a CPU. Each has its own weights, so
    that none finds them in the cache."""

    def peer(name: str) -> Contender:
        config = Qwen3MoeConfig(
            hidden_size=shape.H, moe_intermediate_size=shape.I, num_experts=shape.E
        )
        config._experts_implementation = name
        with torch.device("meta"):
            module = Qwen3MoeExperts(config)
        module.gate_up_proj = torch.nn.Parameter(torch.cat(dense[:2], 1))
        module.down_proj = torch.nn.Parameter(dense[2].clone())
        return lambda x, topk_ids, topk_weights: module(x, topk_ids, topk_weights)

    return {name: peer(name) for name in ("eager", "grouped_mm", "batched_mm")}


def batches(tokens: int, shape: Shape) -> list[Batch]:
    """Routed uniformly, with enough routes for all experts. Single tokens take them in turn."""
    drawn = [batch(tokens, shape, CPU) for _ in range(max(2, shape.E // (tokens * shape.K)))]
    if tokens == 1:
        turns = torch.randperm(shape.E).repeat(2).split(shape.K)
        drawn = [each | {"topk_ids": ids[None]} for each, ids in zip(drawn, turns, strict=False)]
    dtypes = {"x": torch.bfloat16, "topk_ids": torch.int64, "topk_weights": torch.bfloat16}
    return [{name: each[name].to(dtype) for name, dtype in dtypes.items()} for each in drawn]


def expected(experts: Experts, given: Batch) -> Tensor:
    """Of the first tokens. The reference holds weights in float32, so it gets one at a time."""
    x, ids, weights = (part[:_CHECKED_TOKENS] for part in given.values())
    dense = partial(as_reference, experts.family, experts.fc1, experts.fc2, token_scale=None)
    chosen = ids.unique().tolist()
    parts = (reference.moe(x, ids, weights, dense(slice(e, e + 1)), [e]) for e in chosen)
    return sum(parts, torch.zeros(x.shape))


def check(layers: dict[str, MoE], others: dict[str, Contender], given: Batch) -> None:
    for name, layer in layers.items():
        errors = reference.row_errors(
            layer(**given)[:_CHECKED_TOKENS], expected(layer.experts, given)
        )
        if not is_acceptable(errors, layer.experts.family):
            raise SystemExit(f"{name} is off by {errors.max():.3f} of a row")
    for name, other in others.items():  # they round more often
        if (error := reference.row_errors(other(**given), layers["bf16"](**given)).max()) > 0.02:
            raise SystemExit(f"transformers' {name} is off by {error:.3f} of a row")


def measure(
    contenders: dict[str, Contender], given: list[Batch], rounds: int
) -> dict[str, list[float]]:
    """The seconds of each call. The contenders take turns, each with one call for each batch."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for (name, contender), _ in zip(cycle(contenders.items()), range(rounds * len(contenders))):
        for each in given:
            start = time.perf_counter()
            contender(**each)
            seconds[name].append(time.perf_counter() - start)
    return seconds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", type=Shape.parse, nargs="+", default=SHAPES[:1], metavar="H,I,E,K")
    add("--families", nargs="+", choices=FAMILIES, default=_FAMILIES, help="and bf16")
    add("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 256, 1024, 4096])
    add("--rounds", type=int, default=7)
    add("--minimum", action="store_true", help="not the median; for a machine that is busy")
    options = parser.parse_args()
    summary = min if options.minimum else statistics.median
    torch.manual_seed(0)
    print(f"{machine(CPU)}, transformers {transformers.__version__}")
    print(f"{torch.get_num_threads()} threads, {cpu.describe()}; milliseconds")
    for shape in options.shapes:
        dense, families = dense_weights(shape, CPU), dict.fromkeys([*options.families, "bf16"])
        layers = {f: MoE(Experts.from_dense(*dense, f), shape.E, shape.K) for f in families}
        every_peer = peers(dense, shape)
        print(f"\nH,I,E,K = {shape}\n\n| Tokens | transformers | `{'` | `'.join(layers)}` |")
        print("|--:" * (2 + len(layers)) + "|")
        for tokens in options.tokens:
            given, others = batches(tokens, shape), dict(every_peer)
            if tokens * shape.K * 6 * shape.H * shape.I > _COPIED_BYTES:
                del others["batched_mm"]
            check(layers, others, given[0])
            seconds = measure(others | layers, given, options.rounds)
            times = {name: summary(each) * 1e3 for name, each in seconds.items()}
            best = min(others, key=times.__getitem__)
            cells = [f"{times[name]:.2f} ({times[best] / times[name]:.2f}x)" for name in layers]
            print(f"| {tokens} | {times[best]:.2f} ({best}) | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
