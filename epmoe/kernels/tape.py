"""Repeating a call's launches on new tensors, without the Python that chose them.

At few tokens that Python takes many times as long as the kernels. A tape keeps each launch with
its tensors as addresses, and says which of those lie in the caller's tensors or in scratch memory.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.kernels.launch import watch_launches
from epmoe.kernels.replay import STREAM

_ALIGNMENT = 512  # as torch's allocator gives


class _Seen(NamedTuple):
    """A tensor that a kernel was given, without keeping it alive."""

    address: int
    input: int | None  # which of the caller's tensors it is
    storage: weakref.ref[torch.UntypedStorage]
    offset: int  # in bytes, within the storage
    size: int  # of the storage


class _Arguments(NamedTuple):
    values: list[Any]
    moving: list[tuple[int, int, int]]  # position, which base address, and the offset from it
    nested: list[tuple[int, "_Arguments"]]  # position, and a tuple that has moving addresses

    def filled(self, bases: list[int]) -> list[Any]:
        values = self.values.copy()
        for position, base, offset in self.moving:
            values[position] = bases[base] + offset
        for position, inner in self.nested:
            values[position] = tuple(inner.filled(bases))
        return values


class Tape:
    def __init__(
        self, launches: list[tuple[Any, list[Any]]], inputs: Sequence[Tensor], device: torch.device
    ) -> None:
        self.device = device
        self._last: tuple[list[int] | None, list[tuple[Any, list[Any]]]] = (None, [])
        self._stream_base, self._scratch_base, self._scratch_bytes = len(inputs), len(inputs) + 1, 0
        self._temporaries: dict[int, int] = {}
        self._kept: set[torch.UntypedStorage] = set()
        self._launches = [(launch, self._arguments(seen)) for launch, seen in launches]
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)
        # Where a kernel got a view of one of the caller's tensors, its place cannot be known.
        self.is_complete = self._kept.isdisjoint(tensor.untyped_storage() for tensor in inputs)

    def _arguments(self, seen: list[Any]) -> _Arguments:
        result = _Arguments(list(seen), [], [])
        for position, value in enumerate(seen):
            if isinstance(value, list):
                inner = self._arguments(value)
                result.values[position] = tuple(inner.values)
                if inner.moving or inner.nested:
                    result.nested.append((position, inner))
            elif value is STREAM:
                result.moving.append((position, self._stream_base, 0))
            elif isinstance(value, _Seen):
                result.values[position] = value.address
                if value.input is not None:
                    result.moving.append((position, value.input, 0))
                elif (storage := value.storage()) is not None:
                    self._kept.add(storage)
                else:  # it lived for that call only
                    offset = self._temporary(value) + value.offset
                    result.moving.append((position, self._scratch_base, offset))
        return result

    def _temporary(self, tensor: _Seen) -> int:
        key = id(tensor.storage)  # an object has only one plain weak reference
        if key not in self._temporaries:
            self._temporaries[key] = self._scratch_bytes
            self._scratch_bytes += -(-max(tensor.size, 1) // _ALIGNMENT) * _ALIGNMENT
        return self._temporaries[key]

    def __call__(self, inputs: Sequence[Tensor], stream: int) -> None:
        """`inputs` have the shapes, strides and dtypes of those recorded, on the current device."""
        bases = [tensor.data_ptr() for tensor in inputs]
        bases.append(stream)
        if self._scratch_bytes:
            scratch = self._bytes.new_empty(self._scratch_bytes)
            bases.append(scratch.data_ptr())
        last_bases, launches = self._last
        if bases != last_bases:  # torch's allocator tends to give the same memory again
            launches = [(launch, arguments.filled(bases)) for launch, arguments in self._launches]
            self._last = bases, launches
        for launch, values in launches:
            launch(*values)


def can_tape(device: torch.device) -> bool:
    return device.type == "cuda"


def current_stream(device: torch.device) -> int | None:
    """Where to replay a tape; None if its device is not the current one."""
    # The public functions cost microseconds each.
    index = torch._C._cuda_getDevice()
    return torch._C._cuda_getCurrentRawStream(index) if index == device.index else None


def record(run: Callable[[], None], inputs: Sequence[Tensor], device: torch.device) -> Tape | None:
    """Call `run`, and return its tape if it can have one.

    All of its work on the device must be `Kernel` launches. `inputs` must be distinct objects.
    The tape keeps alive, and goes on using, every other tensor that outlives the call.
    """
    numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    def see(value: Any) -> Any:
        if isinstance(value, tuple):
            return [see(part) for part in value]
        if not isinstance(value, Tensor):
            return value
        storage, offset = value.untyped_storage(), int(value.storage_offset()) * value.itemsize
        reference = weakref.ref(storage)
        return _Seen(value.data_ptr(), numbers.get(id(value)), reference, offset, storage.nbytes())

    launches: list[tuple[Any, list[Any]]] = []
    with watch_launches(lambda launch, arguments: launches.append((launch, see(arguments)))):
        run()
    tape = Tape(launches, inputs, device)
    return tape if tape.is_complete else None
