"""Getting a layer's calls onto the GPU: compiled ahead, and replayed from a tape."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from epmoe.call import Arguments, Call
from epmoe.kernels import tape as tapes
from epmoe.kernels.launch import compile_only, is_compiling
from epmoe.kernels.tape import Tape

_MAX_TAPED_TOKENS = 1024  # beyond, the GPU is the limit and token counts seldom repeat
_MAX_TAPES = 512

Step = Callable[[Call], None]


class Launcher:
    """`settings` are all that a step depends on besides its call, or None if it cannot be taped."""

    def __init__(self) -> None:
        self._compiled: set[Hashable] = set()
        self._bound: WeakSet[BoundCall] = WeakSet()
        self.tapes: dict[Hashable, Tape | None] = {}
        self._shortcuts: dict[Hashable, Tape] = {}

    def compile(self, step: Step, *calls: Call) -> None:
        """For each kind of call not seen before, compile what any token count needs.

        Without a GPU there is nothing to compile, but a step still raises what it would refuse.
        """
        new = {kind: call for call in calls if (kind := call.kind()) not in self._compiled}
        if new and not is_compiling():
            with compile_only():
                for call in new.values():
                    step(call.select(slice(0)))
        self._compiled.update(new)

    def __call__(
        self, step: Step, call: Call, settings: Hashable | None, outline: Hashable | None
    ) -> None:
        """`outline` is that of the arguments which `call` was checked from."""
        key = (call.layout(), call.kind(), settings)
        tape = self.tapes.get(key)
        if tape is not None and (stream := tapes.current_stream(tape.device)) is not None:
            if outline is not None:
                if len(self._shortcuts) == _MAX_TAPES:
                    self._shortcuts.clear()
                self._shortcuts[outline, settings] = tape
            return tape(call.tensors(), stream)
        self.compile(step, call)
        is_small = tapes.can_tape(call.out.device) and len(call.out) <= _MAX_TAPED_TOKENS
        if settings is None or not is_small or key in self.tapes:
            return step(call)
        if len(self.tapes) == _MAX_TAPES:
            self.tapes.clear()
        call = call.aliased()
        self.tapes[key] = tapes.record(partial(step, call), call.tensors(), call.out.device)

    def repeat(self, given: Arguments, outline: Hashable, settings: Hashable) -> Tensor | None:
        """The result, if arguments with this outline have been checked and taped before."""
        tape = self._shortcuts.get((outline, settings))
        if tape is None or (stream := tapes.current_stream(tape.device)) is None:
            return None
        tensors: list[Any] = [part for part in given[:-1] if part is not None]
        if given.out is None:
            tensors.append(torch.empty_like(tensors[0]))
        tape(tensors, stream)
        return tensors[-1]

    def bind(self, step: Step, call: Call) -> "BoundCall":
        self.compile(step, call)
        self._bound.add(bound := BoundCall(step, call.aliased()))
        return bound

    def forget(self) -> None:
        """Tapes keep alive the buffers and weights that they use."""
        self.tapes.clear()
        self._shortcuts.clear()
        for bound in self._bound:
            bound.tape = None


class BoundCall:
    """A call whose tensors stay where they are, so its tape has nothing but scratch to move."""

    def __init__(self, step: Step, call: Call) -> None:
        self.call, self._run = call, partial(step, call)
        self.tape: Tape | None = None
        self._settings: Hashable | None = None

    def __call__(self, settings: Hashable | None) -> None:
        tape = self.tape if settings == self._settings else None
        if tape is not None and (stream := tapes.current_stream(tape.device)) is not None:
            return tape((), stream)
        device = self.call.out.device
        if settings is None or not tapes.can_tape(device):
            return self._run()
        self.tape, self._settings = tapes.record(self._run, (), device), settings
