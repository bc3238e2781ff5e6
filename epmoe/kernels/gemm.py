"""Launching the grouped GEMM on the main loop that suits the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import Rows
from epmoe.kernels import activations, portable, tilings
from epmoe.kernels.launch import Kernel, as_constants, processors, row_stride
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import BLOCK_SCALES, PACKINGS, SIDE, VECTOR_WORDS
from epmoe.kernels.problem import Problem

_SHARED_MEMORY = 228 * 1024  # of a Hopper SM; each program costs 1 KiB of it
_REGISTERS = 65536
_PREFETCH_BYTES = 16 * 2**20  # over all programs: what L2 holds without evicting activations


def describe(
    x: Rows, sources: Tensor | None, matrices: Matrices, out: Tensor, targets: Tensor | None
) -> Problem:
    packing, activation = PACKINGS[matrices.format], matrices.activation
    return Problem(
        x.data,
        row_stride(x.data),
        x.row_scales,
        sources,
        out,
        targets,
        matrices.words,
        matrices.scales,
        matrices.alphas,
        matrices.in_scales,
        matrices.biases,
        matrices.limits,
        matrices.out_scales,
        matrices.depth,
        matrices.width,
        packing.decode,
        activation and getattr(activations, activation.name),
        tl.constexpr(packing.vectors),
        tl.constexpr(SIDE // matrices.parts),
    )


class MainLoop(ABC):
    """A kernel at one tile shape."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def every(cls) -> list["MainLoop"]: ...

    @classmethod
    @abstractmethod
    def choose(cls, routes: int, experts: int) -> "MainLoop": ...

    @property
    @abstractmethod
    def widest(self) -> int:
        """The most tokens in a tile."""

    @abstractmethod
    def __call__(self, tiles: Tensor, problem: Problem, tiles_settled: bool) -> None:
        """`tiles_settled` says that another of our kernels ran after the one that wrote them."""


@dataclass(frozen=True)
class Portable(MainLoop):
    name = "portable"
    tokens: int

    @classmethod
    def every(cls) -> list[MainLoop]:
        return [cls(tokens) for tokens in tilings.PORTABLE]

    @classmethod
    def choose(cls, routes: int, experts: int) -> MainLoop:
        return cls(tilings.choose_portable(routes, experts))

    @property
    def widest(self) -> int:
        return self.tokens

    def __call__(self, tiles: Tensor, problem: Problem, tiles_settled: bool) -> None:
        grid = (4 * processors(tiles.device),)
        Kernel(portable.gemm_kernel, TOKENS=self.tokens, num_stages=4)(grid, tiles, problem)


@dataclass(frozen=True)
class Hopper(MainLoop):
    name = "hopper"
    tiling: tilings.Tiling

    @classmethod
    def every(cls) -> list[MainLoop]:
        return [cls(tiling) for tiling in tilings.HOPPER]

    @classmethod
    def choose(cls, routes: int, experts: int) -> MainLoop:
        return cls(tilings.choose_hopper(routes, experts))

    @property
    def widest(self) -> int:
        return self.tiling.widths[-1]

    def __call__(self, tiles: Tensor, problem: Problem, tiles_settled: bool) -> None:
        output_bytes = problem.outputs.value * (2 if problem.out_scales is None else 4)
        kernel = _hopper_kernel(self.tiling, problem.vectors.value, output_bytes)
        programs = processors(tiles.device) * self.tiling.programs
        kernel((programs,), tiles, problem, tiles_settled * _PREFETCH_BYTES // programs)


@cache
def _hopper_kernel(tiling: tilings.Tiling, vectors: int, output_bytes: int) -> Kernel:
    from epmoe.kernels import hopper  # Gluon cannot be imported under the interpreter

    widest, blocks = tiling.widths[-1], tiling.multipliers * tiling.blocks
    block_bytes = 4 * vectors * VECTOR_WORDS.value + 2 * BLOCK_SCALES.value
    epilogue = tiling.multipliers * output_bytes * (1 << widest.bit_length() - 1)
    room = _SHARED_MEMORY // tiling.programs - epilogue - 1024 * (2 + tiling.multipliers)
    steps = tiling.steps
    # Wide weights get shorter stages; a multiplier needs two blocks in each to overlap its work.
    while (stages := room // (steps * (2 * SIDE * widest + blocks * block_bytes))) < 4:
        if steps == 1 or steps * tiling.blocks == 2:
            break
        steps //= 2
    threads = 128 * (tiling.multipliers + 1) * tiling.programs
    return Kernel(
        hopper.gemm_kernel,
        T=as_constants(tiling._replace(steps=steps, stages=tiling.stages or stages)),
        maxnreg=_REGISTERS // threads // 8 * 8,
    )


MAIN_LOOPS = {loop.name: loop for loop in (Hopper, Portable)}


def default_main_loop(device: torch.device) -> type[MainLoop]:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return Hopper if is_hopper and not triton.knobs.runtime.interpret else Portable
