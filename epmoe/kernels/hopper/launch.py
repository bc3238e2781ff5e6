"""The kernel's entry, and its launch."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from epmoe.formats import Family
from epmoe.kernels import ptx
from epmoe.kernels.hopper import loader, multiplier, ring, tilings
from epmoe.kernels.hopper.tilings import Tiling
from epmoe.kernels.launch import Kernel, as_constants
from epmoe.kernels.main_loop import BoundGemm, MainLoop, Share, hopper_obstacle
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import SIDE, Packing
from epmoe.kernels.problem import Problem

_PREFETCH_BYTES = 16 * 2**20  # over all programs: a third of L2


@gluon.jit
def _role(
    tiles: gl.tensor,
    problem: Problem,
    maps: ring.Maps,
    stages: ring.Ring,
    T: Tiling,
    ROLE: gl.constexpr,
) -> None:
    # Were the loader a worker, ptxas would count the multipliers' registers against its few.
    if ROLE == 0:
        loader.load(tiles, problem, maps, stages, T)
    else:
        multiplier.multiply(tiles, problem, stages, T, ROLE - 1)


@gluon.jit(do_not_specialize=["prefetch_bytes"])
def _hopper_gemm(
    tiles: gl.tensor,
    problem: Problem,
    words: "TensorDescriptor",
    scales: "TensorDescriptor | None",
    prefetch_bytes: gl.tensor,
    T: Tiling,
) -> None:
    maps = ring.Maps(words, scales)
    stages = ring.allocate(problem, maps, T)
    if T.early:
        loader.prefetch(tiles, problem, prefetch_bytes, T)
    else:
        ptx.follow_previous_kernel()
    gl.warp_specialize(
        [(_role, (tiles, problem, maps, stages, T, i)) for i in (0, 1, 2)[: T.multipliers + 1]],
        [4] * T.multipliers,
        [T.registers] * T.multipliers,
    )


@cache
def _kernel(tiling: Tiling) -> Kernel:
    return Kernel(_hopper_gemm, T=as_constants(tiling), maxnreg=tiling.launch_registers())


def _map_to_decode(packed: Tensor, tiling: Tiling) -> TensorDescriptor:
    """[E, blocks, steps, n], in boxes of one stage. A box has no side longer than 256."""
    length = min(packed.shape[3], 256)
    rows = packed.view(-1, packed.shape[2] * packed.shape[3] // length, length)
    box = [tiling.panel, tiling.steps * packed.shape[3] // length, length]
    return TensorDescriptor.from_tensor(rows, box, gl.NVMMASharedLayout(0, 8 * rows.itemsize, 3))


def _map_to_multiply(words: Tensor, tiling: Tiling) -> TensorDescriptor:
    """The same, swizzled for the tensor cores, and with the blocks of a step next to each other."""
    rows = words.flatten(0, 1).unflatten(2, (SIDE, -1)).transpose(0, 1)
    box = [tiling.steps, tiling.panel, *rows.shape[2:]]
    return TensorDescriptor.from_tensor(rows, box, gl.NVMMASharedLayout(128, 32, 4))


@dataclass(frozen=True)
class Hopper(MainLoop):
    name = "hopper"
    tiling: Tiling

    @classmethod
    def obstacle(cls, capability: tuple[int, int], family: Family) -> str | None:
        return hopper_obstacle(capability)

    @classmethod
    def every(cls, packing: Packing, share: Share) -> list[MainLoop]:
        return [cls(tiling) for tiling in tilings.every(packing, share)]

    @classmethod
    def choose(cls, routes: int, fc1: Matrices, fc2: Matrices, share: Share) -> list[MainLoop]:
        return [cls(tiling) for tiling in tilings.choose(routes, fc1, fc2, share)]

    @property
    def widest(self) -> int:
        return self.tiling.widths[-1]

    def bind(self, matrices: Matrices, share: Share, settled: bool) -> BoundGemm:
        tiling = tilings.fitted(self.tiling, matrices)
        kernel, programs = _kernel(tiling._replace(early=settled)), share.sms * tiling.programs
        if matrices.packing.decode is None or matrices.scales is None:
            words, scales = _map_to_multiply(matrices.words, tiling), None
        else:
            words, scales = (_map_to_decode(t, tiling) for t in (matrices.words, matrices.scales))

        ahead = _PREFETCH_BYTES // programs
        return lambda tiles, problem: kernel((programs,), tiles, problem, words, scales, ahead)
