"""What a GEMM kernel offers the host. There is one for each instruction set, not each family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from torch import Tensor

from epmoe.formats import Family
from epmoe.kernels.fragments import DECODED
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.narrowing import Narrowed
from epmoe.kernels.packing import Packing, Plain
from epmoe.kernels.problem import Problem

BoundGemm = Callable[[Tensor, Problem], None]  # takes the tiles first


class Share(NamedTuple):
    """The SMs that a GEMM may take."""

    sms: int
    partial: bool  # there are more, which a second program for each SM would spread onto


def hopper_obstacle(capability: tuple[int, int]) -> str | None:
    """It stands here so that it is known even where Hopper's kernels cannot be imported."""
    return None if capability[0] == 9 else "that is no Hopper GPU"


class MainLoop(ABC):
    """A kernel at one tile shape. No choice among these changes a bit of the result."""

    name: ClassVar[str]
    import_error: ClassVar[Exception | None] = None  # set in a stand-in for a loop that has one

    @classmethod
    @abstractmethod
    def obstacle(cls, capability: tuple[int, int], family: Family) -> str | None:
        """Why it cannot run this family on such a GPU, if it cannot."""

    @classmethod
    def packing(cls, family: Family) -> Packing:
        if family.narrows:
            return Narrowed()
        return DECODED.get(family.weights) or Plain(family.weights)

    @classmethod
    @abstractmethod
    def every(cls, packing: Packing, share: Share) -> list["MainLoop"]:
        """All that `choose` can give, the narrowest first."""

    @classmethod
    @abstractmethod
    def choose(cls, routes: int, fc1: Matrices, fc2: Matrices, share: Share) -> list["MainLoop"]:
        """One for FC1 and one for FC2, equally wide, that suit about so many routes."""

    @property
    @abstractmethod
    def widest(self) -> int:
        """The most tokens in a tile."""

    @abstractmethod
    def bind(self, matrices: Matrices, share: Share, settled: bool) -> BoundGemm:
        """`settled` says that the plan is complete when this starts, even if its tokens are not."""
