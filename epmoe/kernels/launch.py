"""Launching Triton kernels, and compiling them ahead of their first launch."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq
from triton.runtime.jit import JITCallable

from epmoe.kernels import ptx
from epmoe.kernels.replay import repeatable

_pending: ContextVar[list[Any] | None] = ContextVar("pending", default=None)
Watcher = Callable[[Callable[..., None], tuple[Any, ...]], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_dependent: ContextVar[bool] = ContextVar("dependent", default=True)


class Kernel:
    """A Triton function with its compile-time arguments and compiler options bound.

    Any kernel may be a dependent launch where the GPU has them, so it must call
    `ptx.follow_previous_kernel()` before it touches anything that earlier kernels use.
    Products and sums are never contracted: results must not depend on the compiler's choices.
    """

    def __init__(self, function: Any, **constants: Any) -> None:
        """The option `on_load` is a function that gets each variant's CUDA module, once loaded."""
        self._function, self._on_load = function, constants.pop("on_load", None)
        # For a global compile hook, as torch's NVSHMEM support sets, Triton would write our
        # constants as JSON, and fail.
        function._call_hook = lambda *_: None
        self._constants = {"enable_fp_fusion": False, **constants}
        self._trailing = [constants[name] for name in function.arg_names if name in constants]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        """Launch on the current stream of the first tensor's device. An empty grid does nothing."""
        pending = _pending.get()
        if ptx.INTERPRETED:
            if pending is None:
                self._function[grid](*args, **self._constants)
            return
        _hash_in_order()
        device = (args[0][0] if isinstance(args[0], tuple) else args[0]).get_device()
        if pending is not None:
            with torch.cuda.device(device):
                kernel = self._function.warmup(*args, grid=grid, **self._options())
            # Triton's own wrapper forgets why a kernel failed.
            pending.append((getattr(kernel, "future", None) or kernel, device, self._load))
            return
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(grid, *args)
        # Triton's own look-up takes several times as long.
        key = (device, _dependent.get(), *_traits(args))
        if key not in self._compiled:
            self._load(compiled := self._function.warmup(*args, grid=grid, **self._options()))
            self._compiled[key] = compiled
        compiled, sides, arguments = (
            self._compiled[key],
            (*grid, 1, 1)[:3],
            (*args, *self._trailing),
        )
        compiled[sides](*arguments)
        if (watcher := _watcher.get()) is not None:
            watcher(*repeatable(compiled, sides, arguments))

    def _load(self, compiled: Any) -> None:
        compiled[1, 1, 1]
        if self._on_load is not None:
            self._on_load(compiled.module)

    def _options(self) -> dict[str, Any]:
        return {"launch_pdl": _dependent.get() and cuda_capability_geq(9), **self._constants}


@cache
def _hash_in_order() -> None:
    """Triton's key for a function depends on which of its callees have one already.

    Processes that use kernels in different orders would miss each other's entries in its cache.
    """
    for name in sorted(name for name in sys.modules if name.startswith("epmoe.")):
        for value in list(vars(sys.modules[name]).values()):
            if isinstance(value, JITCallable):
                with suppress(Exception):  # a broken function is to stop only its own callers
                    hash(value)


def _traits(args: tuple[Any, ...]) -> list[Any]:
    """All that Triton may specialize a kernel on."""
    traits: list[Any] = []
    for arg in args:
        if arg is None:
            traits.append(None)
        elif isinstance(arg, torch.Tensor):
            traits += (arg.dtype, arg.data_ptr() % 16 == 0)
        elif isinstance(arg, int):
            traits.append((arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31))
        elif isinstance(arg, tuple):
            traits += _traits(arg)
        elif isinstance(arg, tl.constexpr):
            traits.append(arg.value)
        elif isinstance(arg, triton.JITFunction):
            traits.append(arg.fn)
        else:  # a float, or a tensor map, whose type the other arguments settle
            traits.append(type(arg))
    return traits


@contextmanager
def watch_launches(watcher: Watcher) -> Iterator[None]:
    """`watcher` gets each launch on a GPU, as the parts of a `replay.Launch`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def dependent_launches(enabled: bool) -> Iterator[None]:
    """Without them, each kernel compiled or launched inside starts when the last has ended."""
    token = _dependent.set(enabled)
    try:
        yield
    finally:
        _dependent.reset(token)


def is_compiling() -> bool:
    """True inside `compile_only`, where a launcher should call every variant it may choose."""
    return _pending.get() is not None


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Kernels called inside are compiled, in parallel, and not run. Lists them on exit."""
    kernels: list[Any] = []
    pending: list[Any] = []
    token = _pending.set(pending)
    try:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield kernels
    finally:
        _pending.reset(token)
    for kernel, device, load in pending:
        # Errors are raised here: inside, they would leave Triton's mode switched on.
        kernels.append(kernel.result() if hasattr(kernel, "result") else kernel)
        if device >= 0:
            # Loading waits for the device, which must not happen while another rank waits there.
            with torch.cuda.device(device):
                load(kernels[-1])


def as_constants(record: Any) -> Any:
    """A named tuple of integers and tuples of them, as a kernel's compile-time argument."""
    if not isinstance(record, tuple):
        return tl.constexpr(record)
    fields = map(as_constants, record)
    return record._make(fields) if hasattr(record, "_make") else tuple(fields)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_word(device: torch.device) -> torch.Tensor:
    """int64 [1], zero: `device` writes it, and the host reads it without waiting."""
    return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def uses_triton(tensor: torch.Tensor) -> bool:
    """CPU tensors take the CPU back end, unless Triton's interpreter is switched on."""
    return not tensor.is_cpu or is_interpreting()


def resolve_device(device: torch.device | str | None) -> torch.device:
    """With its index filled in. None means the current GPU, or the CPU where there is none."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=default if device is None else device).device


@cache
def processors(device: torch.device) -> int:
    """How many programs a persistent kernel has running side by side, at one for each SM."""
    if device.type != "cuda":
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count


def row_stride(rows: torch.Tensor) -> int:
    """torch leaves the stride of a single row arbitrary."""
    return rows.stride(0) if rows.shape[0] > 1 else rows.shape[1]


def is_aligned(rows: torch.Tensor) -> bool:
    """Whether kernels can move these rows 16 bytes at a time, as they were compiled to."""
    stride = row_stride(rows)
    return rows.stride(1) == 1 and rows.data_ptr() % 16 == 0 and stride % 16 == 0 and stride < 2**31


def aligned(rows: torch.Tensor) -> torch.Tensor:
    return rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


def writable(rows: torch.Tensor) -> torch.Tensor:
    """These rows, or new ones in their place if kernels cannot write them."""
    fits = is_aligned(rows) and row_stride(rows) >= rows.shape[1]
    return rows if fits else rows.new_empty(rows.shape)
