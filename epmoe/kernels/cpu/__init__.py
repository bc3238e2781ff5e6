"""The back end for CPU tensors: `native` kernels where the CPU has them, and else `plain` torch.

Both packages have the functions `project`, `convert`, `run_experts` and `finalize`, and read one
layout. LLVM is not loaded until a CPU tensor needs one of those.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from epmoe.kernels.cpu import plain


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as LLVM names them
    wide: bool  # has 32 registers of 512 bits, not 16 of 256
    pairs: bool  # multiplies pairs of bf16, not float32
    amx: bool = False  # does that in matrix registers


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_BF16 = (*_AVX512, "avx512bf16")
INSTRUCTION_SETS = (
    InstructionSet("AMX", (*_BF16, "amx-tile", "amx-bf16"), wide=True, pairs=True, amx=True),
    InstructionSet("AVX-512 BF16", _BF16, wide=True, pairs=True),
    InstructionSet("AVX-512", _AVX512, wide=True, pairs=False),
    InstructionSet("AVX2", _AVX2, wide=False, pairs=False),
)


def _obstacle() -> str | None:
    """Where `ATEN_CPU_CAPABILITY` holds torch back, it holds these kernels back too."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "torch uses neither AVX2 nor AVX-512"
    return None if find_spec("llvmlite") else "llvmlite is not installed"


@cache
def supported() -> tuple[InstructionSet, ...]:
    """The best first."""
    if _obstacle():
        return ()
    has = import_module("llvmlite.binding").get_host_cpu_features()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    allowed = (each for each in INSTRUCTION_SETS if is_wide or not each.wide)
    present = (each for each in allowed if all(map(has.get, each.features)))
    # A process must ask Linux for AMX's registers, and a sandbox may refuse them.
    return tuple(each for each in present if not each.amx or torch.cpu._init_amx())


def describe() -> str:
    if supported():
        return f"native kernels for {supported()[0].name}"
    return f"plain torch, since {_obstacle() or 'the CPU lacks AVX2, FMA or F16C'}"


def back_end() -> ModuleType:
    """What `torch.compile` traces has no memory for a kernel, and `make_fx` would not see one."""
    is_traced = torch.compiler.is_compiling() or get_proxy_mode() is not None
    return plain if is_traced or not supported() else _native()


@cache
def _native() -> ModuleType:
    return import_module("epmoe.kernels.cpu.native")
