"""A step in kernels for x86-64, which Python writes and LLVM compiles on their first use."""

from epmoe.kernels.cpu.native.experts import run_experts
from epmoe.kernels.cpu.native.logits import project
from epmoe.kernels.cpu.native.rows import convert
from epmoe.kernels.cpu.native.sums import finalize

__all__ = ["convert", "finalize", "project", "run_experts"]
