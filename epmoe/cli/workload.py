"""What benchmarks time: random layers and tokens, and the same sum in plain torch."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from epmoe import Experts, MoE
from epmoe.cli.ranks import positive
from epmoe.formats import FAMILIES

Dense = tuple[Tensor, Tensor, Tensor]  # gate and up [E, I, H], down [E, H, I]
Item = TypeVar("Item")


class Shape(NamedTuple):
    H: int
    I: int
    E: int
    K: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        sizes = [positive(size) for size in text.split(",")]
        if len(sizes) != 4 or sizes[3] > sizes[2]:
            raise argparse.ArgumentTypeError(f"got {text!r}; pass H,I,E,K with K at most E")
        return cls(*sizes)

    def __str__(self) -> str:
        return ",".join(map(str, self))


# Qwen3-30B-A3B, an eighth of DeepSeek-V3, and Mixtral-8x7B
SHAPES = [Shape(2048, 768, 128, 8), Shape(7168, 2048, 32, 8), Shape(4096, 14336, 8, 2)]
_SHAPES = {"cuda": SHAPES, "cpu": [Shape(512, 256, 16, 4)]}
_TOKENS = {"cuda": [1, 8, 32, 128, 512, 2048, 8192], "cpu": [1, 8, 64, 512]}


def add_arguments(parser: argparse.ArgumentParser, families: list[str]) -> None:
    add = parser.add_argument
    add("--families", nargs="+", choices=FAMILIES, default=families, help="default: %(default)s")
    add("--shapes", nargs="+", type=Shape.parse, help="each H,I,E,K (default: by device)")
    add("--tokens", nargs="+", type=positive, help="token counts (default: by device)")


def cases(options: argparse.Namespace, device: torch.device) -> tuple[list[Shape], list[int]]:
    """The shapes and the token counts."""
    tokens = options.tokens or _TOKENS[device.type]
    return options.shapes or _SHAPES[device.type], sorted(set(tokens))


def dense_weights(shape: Shape, device: torch.device) -> Dense:
    def draw(n: int, k: int) -> Tensor:
        return torch.randn(shape.E, n, k, device=device, dtype=torch.bfloat16) / k**0.5

    return draw(shape.I, shape.H), draw(shape.I, shape.H), draw(shape.H, shape.I)


def batch(tokens: int, shape: Shape, device: torch.device) -> dict[str, Tensor]:
    """A layer's arguments: normal tokens, routed uniformly."""
    x = torch.randn(tokens, shape.H, device=device, dtype=torch.bfloat16)
    scores, ids = torch.randn(tokens, shape.E, device=device).topk(shape.K)
    return {"x": x, "topk_ids": ids.int(), "topk_weights": scores.softmax(1)}


def expert_bytes(experts: Experts) -> int:
    """One expert's codes and block scales."""
    parts = [part for each in (experts.fc1, experts.fc2) for part in (each.words, each.scales)]
    return sum(part[0].nbytes for part in parts if part is not None)


def spare_copies(bytes_read: int, device: torch.device) -> int:
    """Of weights of which a call reads so much, for twice L2's size to be read between two uses."""
    if device.type != "cuda":
        return 0
    return math.ceil(2 * torch.cuda.get_device_properties(device).L2_cache_size / bytes_read)


def build(dense: Dense, family: str, top_k: int, main_loop: str | None = None) -> list[MoE]:
    """Equal layers, enough that each finds its weights cold."""
    first = Experts.from_dense(*dense, family)
    copies = spare_copies(top_k * expert_bytes(first), first.device)
    each = [first, *(Experts.from_dense(*dense, family) for _ in range(copies))]
    return [MoE(experts, first.count, top_k, main_loop=main_loop) for experts in each]


def in_turn(layers: list[Item], tokens: int) -> list[Item]:
    """Whole rounds of the layers, as many as make a run long enough to time."""
    return layers * math.ceil((12 if tokens <= 128 else 2) / len(layers))


def plain_torch(
    dense: Dense, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Callable[[], Tensor]:
    """A loop over the experts, in bf16. Tokens are grouped beforehand, so a graph can hold it."""
    groups = []
    for expert in topk_ids.unique().tolist():
        rows, slots = torch.where(topk_ids == expert)
        groups.append((rows, topk_weights[rows, slots, None], *(w[expert] for w in dense)))

    def call() -> Tensor:
        y = torch.zeros_like(x, dtype=torch.float32)
        for rows, weights, gate, up, down in groups:
            own = x[rows]
            y.index_add_(0, rows, weights * linear(silu(linear(own, gate)) * linear(own, up), down))
        return y.to(x.dtype)

    return call
