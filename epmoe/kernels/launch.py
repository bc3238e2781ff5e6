"""Launching Triton kernels, and compiling them ahead of their first launch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from triton.language.target_info import cuda_capability_geq

_pending: ContextVar[list[Any] | None] = ContextVar("pending", default=None)


class Kernel:
    """A Triton function with its compile-time arguments and compiler options bound.

    Every kernel is a dependent launch where the GPU has them, so it must call
    `ptx.follow_previous_kernel()` before it touches anything that earlier kernels use.
    Products and sums are never contracted: results must not depend on the compiler's choices.
    """

    def __init__(self, function: Any, **constants: Any) -> None:
        self._function = function
        self._constants = {"enable_fp_fusion": False, **constants}

    def __call__(self, grid: tuple[int, ...], first: torch.Tensor, *args: Any) -> None:
        """Launch on the current stream of `first`'s device. An empty grid does nothing."""
        pending = _pending.get()
        if triton.knobs.runtime.interpret:
            if pending is None:
                self._function[grid](first, *args, **self._constants)
            return
        with torch.cuda.device(first.get_device()):
            options = {"launch_pdl": cuda_capability_geq(9), **self._constants}
            if pending is None:
                self._function[grid](first, *args, **options)
            else:
                pending.append(self._function.warmup(first, *args, grid=grid, **options))


def is_compiling() -> bool:
    """True inside `compile_only`, where a launcher should call every variant it may choose."""
    return _pending.get() is not None


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Kernels called inside are compiled, in parallel, and not run. Lists them on exit."""
    kernels: list[Any] = []
    token = _pending.set(kernels)
    try:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _pending.reset(token)
    kernels[:] = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels]
