"""Getting a layer's calls onto the GPU: compiled ahead, and replayed from a tape when small."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import triton

from epmoe.call import Call
from epmoe.kernels.launch import compile_only
from epmoe.kernels.tape import Tape, record

_MAX_TAPED_TOKENS = 1024  # beyond, the GPU is the limit and token counts seldom repeat
_MAX_TAPES = 512

Step = Callable[[Call], None]


class Launcher:
    def __init__(self) -> None:
        self._compiled: set[Hashable] = set()
        self.tapes: dict[Hashable, Tape | None] = {}

    def compile(self, step: Step, *calls: Call) -> None:
        """For each kind of call not seen before, compile what any token count needs."""
        new = {kind: call for call in calls if (kind := call.kind()) not in self._compiled}
        if new and calls[0].out.is_cuda:
            with compile_only():
                for call in new.values():
                    step(call.emptied())
        self._compiled.update(new)

    def __call__(self, step: Step, call: Call, settings: Hashable | None) -> None:
        """`settings` are all else that `step` depends on; None if it runs more than our kernels."""
        x, out = call.tokens.data, call.out
        key = (x.shape[0], x.stride(0), out.stride(0), call.kind(), settings)
        tape = self.tapes.get(key)
        if tape is not None and (device := x.get_device()) == torch.cuda.current_device():
            return tape(call.tensors(), triton.runtime.driver.active.get_current_stream(device))
        self.compile(step, call)
        is_small = x.is_cuda and len(x) <= _MAX_TAPED_TOKENS
        if settings is None or not is_small or call.tokens.scales is not None or key in self.tapes:
            return step(call)
        if len(self.tapes) == _MAX_TAPES:
            self.tapes.clear()
        call = call.aliased()
        self.tapes[key] = record(partial(step, call), call.tensors())
