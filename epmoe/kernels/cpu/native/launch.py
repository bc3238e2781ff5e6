"""Kernels as Python functions: specialized on their arguments, and run on torch's own threads."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.errors import address_of
from epmoe.formats import Format
from epmoe.kernels import cpu
from epmoe.kernels.cpu.native import compiler
from epmoe.kernels.cpu.native.ir import Code, Operand, Value, Variable
from epmoe.kernels.cpu.packing import Lanes

_WORTH_THREADS = 2**15  # values to read: less is done before the other threads have started
_SHARED_WORDS = 16  # before a launch's arguments: two counters, on cache lines of their own
_DEFAULT_MODE = 0x1F80  # of MXCSR: round to nearest, keep subnormals, raise nothing
_CONSTANTS = {NoneType, bool, str, Format, Lanes}

# Symbols are also sought in what this library links to, so these are of torch's OpenMP runtime.
# With no second pool of threads, none spins on a core that another needs.
_torch = ctypes.CDLL(torch._C.__file__)
_parallel = getattr(_torch, "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _parallel.restype = None

_compiling = threading.Lock()


def _before_fork() -> None:
    """A child would wait for ever for threads that it lacks. These start again when needed."""
    _compiling.acquire()
    if hasattr(_torch, "omp_pause_resource_all"):
        _torch.omp_pause_resource_all(1)  # omp_pause_soft


os.register_at_fork(
    before=_before_fork, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def threads_for(values: int) -> int:
    """All or one: OpenMP ends the threads that a smaller team leaves out."""
    return torch.get_num_threads() if values >= _WORTH_THREADS and _parallel is not None else 1


class _Variant(NamedTuple):
    address: int
    run: Callable[[int], None]
    words: struct.Struct


class Kernel:
    """A function that writes code, as one that runs it.

    The function gets a `Code`, and then each argument as the code sees it: a tensor as a `Pointer`,
    an int or a float as a `Value`, and a tuple with its parts changed likewise. `_CONSTANTS`
    stay as they are, and each has a variant of its own, as each dtype has.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[Hashable, _Variant] = {}

    def __call__(self, threads: int, *arguments: Any) -> None:
        """Every thread runs it, without the GIL. See `jobs`."""
        traits: list[Any] = [cpu.supported()[0]]
        numbers: list[float] = []
        _flatten(arguments, traits, numbers)
        address, run, words = self._variant(traits, arguments, _SHARED_WORDS)
        memory = bytearray(words.pack(*numbers))
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if threads == 1 or _parallel is None:
            return run(start)
        _parallel(address, start, threads, 0)

    def address(self, *like: Any) -> int:
        """For `Code.call`, which passes those of such arguments that have no variants."""
        traits: list[Any] = [cpu.supported()[0]]
        _flatten(like, traits, [])
        return self._variant(traits, like, 0).address

    def _variant(self, traits: list[Any], arguments: tuple[Any, ...], first: int) -> _Variant:
        if (key := (first, *traits)) not in self._variants:
            with _compiling:
                if key not in self._variants:
                    self._variants[key] = self._compile(traits, arguments, first)
        return self._variants[key]

    def _compile(self, traits: list[Any], arguments: tuple[Any, ...], first: int) -> _Variant:
        code = Code(cpu.supported()[0])
        with _default_mode(code) if first else nullcontext():  # else its caller has set it
            self._function(code, *_received(code, arguments, count(first)))
        address = compiler.load(code)
        numbers = (each for each in traits if each in (int, float) or type(each) is torch.dtype)
        fields = "".join("f4x" if each is float else "q" for each in numbers)
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        return _Variant(address, run, struct.Struct(f"{8 * first}x{fields}"))


@contextmanager
def _default_mode(code: Code) -> Iterator[None]:
    """`torch.set_flush_denormal` reaches only some threads, and any thread may take any job."""
    modes = code.array(2, torch.int32)
    modes.store(_DEFAULT_MODE)
    code.perform("x86.sse.stmxcsr", modes + 1)
    code.perform("x86.sse.ldmxcsr", modes)
    yield
    code.perform("x86.sse.ldmxcsr", modes + 1)


def _flatten(arguments: tuple[Any, ...], traits: list[Any], numbers: list[float]) -> None:
    for each in arguments:
        kind = type(each)
        if kind in _CONSTANTS:
            traits.append(each)
        elif kind is int or kind is float:
            traits.append(kind)
            numbers.append(each)
        elif isinstance(each, tuple):
            _flatten(each, traits, numbers)
        else:
            traits.append(each.dtype)
            numbers.append(address_of(each))


def _received(code: Code, argument: Any, places: Iterator[int]) -> Any:
    if isinstance(argument, Tensor):
        return code.pointer(code.words[next(places)], argument.dtype)
    if type(argument) is int:
        return code.words[next(places)]
    if type(argument) is float:
        return (code.words + next(places)).view(torch.float32).load()
    if isinstance(argument, tuple) and not isinstance(argument, Format):
        parts = [_received(code, each, places) for each in argument]
        return argument._make(parts) if hasattr(argument, "_make") else tuple(parts)
    return argument


def thread_number(code: Code) -> Value:
    """Different for each thread of a launch, from 0 up. Ask once."""
    return (code.words + _SHARED_WORDS // 2).fetch_add(1)


def jobs(code: Code, total: Value, threads: Operand) -> Iterator[Value]:
    """A loop in which a launch's threads share out the numbers below `total`.

    They take runs, since neighbours lie together in memory, and ever shorter ones, so that they
    end together even if some are slower, or never start.
    """
    stop = Variable(code.integer(0))
    with code.repeat(lambda: stop.get() < total):
        left = (total - code.words.fetch_add(0)).at_least(0)
        size = (left // (threads * 4)).at_least(1)
        first = code.words.fetch_add(size)
        stop.set((first + size).at_most(total))
        yield from code.range(first, stop.get())
