"""The back end for CPU tensors: `native` kernels where the CPU has them, and else `plain` torch.

Both packages have the functions `convert`, `run_experts` and `finalize`, and read one layout.
"""

from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch

from epmoe.kernels.cpu import plain


class InstructionSet(NamedTuple):
    name: str
    needs: tuple[str, ...]  # of `torch.cpu.get_capabilities()`
    features: str  # for LLVM
    wide: bool  # has 32 registers of 512 bits, not 16 of 256
    pairs: bool  # multiplies pairs of bf16, not float32


_AVX2 = ("avx2", "fma3", "f16c"), "+avx2,+fma,+f16c"
_AVX512 = (
    (*_AVX2[0], "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"),
    f"{_AVX2[1]},+avx512f,+avx512bw,+avx512dq,+avx512vl",
)
INSTRUCTION_SETS = (
    InstructionSet(
        "AVX-512 BF16", (*_AVX512[0], "avx512_bf16"), f"{_AVX512[1]},+avx512bf16", True, True
    ),
    InstructionSet("AVX-512", *_AVX512, True, False),
    InstructionSet("AVX2", *_AVX2, False, False),
)


@cache
def supported() -> tuple[InstructionSet, ...]:
    """The best first. Where `ATEN_CPU_CAPABILITY` holds torch back, it holds these back too."""
    level, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    allowed = (each for each in INSTRUCTION_SETS if level == "AVX512" or not each.wide)
    if level not in ("AVX2", "AVX512"):
        return ()
    return tuple(each for each in allowed if all(map(has.get, each.needs)))


def back_end() -> ModuleType:
    return _native() if supported() else plain


@cache
def _native() -> ModuleType:
    from epmoe.kernels.cpu import native  # LLVM loads when a CPU tensor first needs it

    return native


def describe() -> str:
    return f"kernels for {supported()[0].name}" if supported() else "plain torch"
