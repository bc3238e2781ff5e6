"""A step in plain torch. It runs on every CPU, and rounds at the same points as the kernels."""

from epmoe.kernels.cpu.plain.experts import run_experts
from epmoe.kernels.cpu.plain.logits import project
from epmoe.kernels.cpu.plain.rows import convert
from epmoe.kernels.cpu.plain.sums import finalize, hand_over

__all__ = ["convert", "finalize", "hand_over", "project", "run_experts"]
