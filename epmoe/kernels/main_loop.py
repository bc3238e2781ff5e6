"""What a GEMM kernel offers the host. There is one for each instruction set, not each family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from epmoe.kernels.matrices import Matrices
from epmoe.kernels.problem import Problem

# The flag says that another of our kernels has run since the one that wrote the tiles, so that
# they may be read before the previous kernel has ended.
BoundGemm = Callable[[Tensor, Problem, bool], None]


class MainLoop(ABC):
    """A kernel at one tile shape. No choice among these changes a bit of the result."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def every(cls) -> list["MainLoop"]:
        """All that `choose` can give."""

    @classmethod
    @abstractmethod
    def choose(cls, routes: int, fc1: Matrices, fc2: Matrices) -> list["MainLoop"]:
        """One for FC1 and one for FC2, equally wide, that suit about so many routes."""

    @property
    @abstractmethod
    def widest(self) -> int:
        """The most tokens in a tile."""

    @abstractmethod
    def bind(self, matrices: Matrices) -> BoundGemm: ...
