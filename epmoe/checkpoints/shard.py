"""One safetensors file. It is read, not mapped: mapped pages would stay in the process's memory."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open

Shape = tuple[int, ...]

_LARGEST_HEADER = 10**8  # bytes, as in safetensors
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Shard:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # It checks the whole header: that shapes fit offsets, and offsets the file.
            with safe_open(path, framework="numpy"), path.open("rb") as file:
                header = _header(file)
                self._start, self._version = file.tell(), _version(file.fileno())
        except (OSError, SafetensorError) as error:
            fault = f"is truncated or is not a safetensors file ({error})"
            if (name := _first_cut(path)) is not None:
                fault = f"is truncated: it ends before {name} does"
            raise ValueError(f"{path} {fault}; download it again") from error
        self.entries: dict[str, tuple[str, Shape, int]] = {  # type, shape and offset
            name: (entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def shape(self, name: str) -> Shape:
        return self.entries[name][1]

    def dtype(self, name: str) -> torch.dtype:
        if (stored := self.entries[name][0]) not in _DTYPES:
            raise ValueError(f"{name} holds {stored}; epmoe reads {', '.join(_DTYPES)}")
        return _DTYPES[stored]

    def read(self, name: str, index: int | slice | None) -> torch.Tensor:
        """The whole tensor, or an entry or a run of its first axis."""
        _, shape, offset = self.entries[name]
        dtype = self.dtype(name)
        if index is not None:
            rows = range(shape[0])[index]
            first, sides = (rows, ()) if isinstance(rows, int) else (rows.start, (len(rows),))
            offset += first * math.prod(shape[1:]) * dtype.itemsize
            shape = (*sides, *shape[1:])
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        try:
            with self._path.open("rb") as file:
                file.seek(self._start + offset)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
                if count != tensor.nbytes or _version(file.fileno()) != self._version:
                    raise OSError("it has changed since it was opened")
        except OSError as error:
            raise ValueError(f"cannot read {name} from {self._path}: {error}") from error
        return tensor


def _header(file: BinaryIO) -> dict[str, Any]:
    size = int.from_bytes(file.read(8), "little")
    header: dict[str, Any] = json.loads(file.read(min(size, _LARGEST_HEADER)))
    header.pop("__metadata__", None)
    return header


def _first_cut(path: Path) -> str | None:
    """The first tensor that a refused file does not hold whole, if its header can tell."""
    with suppress(Exception), path.open("rb") as file:  # that header may hold anything
        ends = {name: entry["data_offsets"][1] for name, entry in _header(file).items()}
        held = path.stat().st_size - file.tell()
        return min((end, name) for name, end in ends.items() if end > held)[1]
    return None


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
