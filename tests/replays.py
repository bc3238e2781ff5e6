"""Tapes in Triton's interpreter, so that what they replay can be tested without a GPU."""

import ctypes

import torch

from epmoe.kernels import launch, ptx, tape


def _pointers(values, like):
    """Addresses as tensors again. The interpreter takes only their address and dtype."""
    if isinstance(like, torch.dtype):
        memory = (ctypes.c_char * 8).from_address(values)
        return torch.frombuffer(memory, dtype=like) if values else torch.empty(0, dtype=like)
    if not isinstance(like, tuple):
        return values
    return _as(like, map(_pointers, values, like))


def _dtypes(value):
    if isinstance(value, tuple):
        return _as(value, map(_dtypes, value))
    return value.dtype if isinstance(value, torch.Tensor) else value


def _as(like, parts):
    return like._make(parts) if hasattr(like, "_make") else tuple(parts)


def enable_tapes(monkeypatch):
    """Returns a list that grows by one with each replay."""
    replays, replay, run = [], tape.Tape.__call__, launch.Kernel.__call__

    def counted(self, inputs, stream):
        replays.append(None)
        replay(self, inputs, stream)

    def watched(kernel, grid, *arguments):
        run(kernel, grid, *arguments)
        if (watcher := launch._watcher.get()) is not None:
            like = _dtypes(arguments)
            watcher(lambda *values: run(kernel, grid, *_pointers(values, like)), arguments)

    monkeypatch.setattr(tape.Tape, "__call__", counted)
    if ptx.INTERPRETED:
        monkeypatch.setattr(launch.Kernel, "__call__", watched)
        monkeypatch.setattr(tape, "can_tape", lambda device: True)
        monkeypatch.setattr(tape, "current_stream", lambda device: 0)
    return replays
