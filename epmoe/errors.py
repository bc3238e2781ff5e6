"""Checks of arguments, whose errors give the value and the remedy."""

import math
from collections.abc import Collection, Mapping
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

Value = TypeVar("Value")
Numbers = Literal["finite", "not negative", "positive"]

_FLOAT32 = torch.finfo(torch.float32)
_NUMBERS: dict[Numbers, tuple[float, str]] = {
    "finite": (_FLOAT32.min, "a finite number"),
    "not negative": (0.0, "a finite number, 0 or more"),
    "positive": (_FLOAT32.tiny, "a positive number"),
}


class GroupError(RuntimeError):
    """A group can no longer be used: a rank failed or disagreed, or the group was closed."""


def lookup(kind: str, name: str, table: Mapping[str, Value]) -> Value:
    if not isinstance(name, str) or name not in table:
        raise ValueError(f"unknown {kind} {name!r}; choose one of: {', '.join(table)}")
    return table[name]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_integer(name: str, value: int, low: int, high: int) -> int:
    if not _is_integer(value) or not low <= value <= high:
        raise ValueError(f"{name} is {value!r}; pass an integer from {low} to {high}")
    return int(value)


def check_number(name: str, value: float | Tensor, kind: Numbers = "finite") -> float:
    """The range is that of float32, which is what kernels get."""
    is_scalar = isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1
    number = value.item() if is_scalar else value  # type: ignore[union-attr]
    least, wanted = _NUMBERS[kind]
    if not isinstance(number, float | int) or not least <= number <= _FLOAT32.max:
        raise ValueError(f"{name} is {value!r}; pass {wanted}, within float32's range")
    return float(number)


def check_type(name: str, value: object, kind: type, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        package = kind.__module__.partition(".")[0]
        raise TypeError(f"{name} is a {type(value).__name__}; pass {package}.{kind.__name__}")


def check_width(name: str, width: int) -> None:
    if _is_integer(width) and (width <= 0 or width % 16):
        raise ValueError(f"{name} is {width}; pad it with zeros to a positive multiple of 16")
    check_integer(name, width, 16, 2**24)  # so that 64 bits count the bytes of all experts


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    if_quantized: str | None = None,
) -> None:
    """A string in `shape` names a dimension of any size.

    `if_quantized` is what else a caller can do who passed codes in place of floats.
    """
    check_type(name, tensor, Tensor)
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        remedy = f"convert it to {wanted}"
        if _holds_codes(tensor.dtype) and torch.float32 in dtypes:  # a cast would drop the scales
            remedy = ", or ".join(filter(None, [if_quantized, f"dequantize it to {wanted}"]))
        raise TypeError(f"{name} has dtype {tensor.dtype}; {remedy}")
    if tensor.shape != shape and (
        tensor.dim() != len(shape)
        or any(isinstance(n, int) and n != got for n, got in zip(shape, tensor.shape, strict=True))
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass one of shape [{wanted}]")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}")


def address_of(tensor: Tensor) -> int:
    """Where there is no memory, torch counts from the address 0."""
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise TypeError(
            f"got a {type(tensor).__name__} that has no memory of its own; pass a plain tensor, "
            "such as a DTensor's to_local() or a collective's wait()"
        )
    return address


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory holds its negative. Kernels see only the memory."""
    if type(tensor) is not Tensor:
        address_of(tensor)
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.is_neg() else tensor


def check_in_place(name: str, tensor: Tensor) -> None:
    """For a buffer that kernels must use where it lies."""
    if in_memory(tensor) is not tensor:
        raise ValueError(f"{name} is a negated view; pass a plain tensor, such as its clone()")


def viewed_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a negated view, torch refuses even the view in its own dtype."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _holds_codes(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def check_writable_rows(name: str, tensor: Tensor) -> None:
    """Kernels write whole rows, so these must be contiguous and must not overlap."""
    check_in_place(name, tensor)
    rows, width = tensor.shape
    if rows and ((width > 1 and tensor.stride(1) != 1) or (rows > 1 and tensor.stride(0) < width)):
        raise ValueError(
            f"{name} has strides {list(tensor.stride())}; pass a tensor whose rows are "
            "contiguous and do not overlap"
        )


def check_codes(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    dtype: torch.dtype,
    device: torch.device | None,
    otherwise: str | None = None,
) -> Tensor:
    """`check_tensor` for codes or scales. Those of one byte may come as uint8, and leave as it.

    No cast turns one format into another. `otherwise` says what does.
    """
    check_type(name, tensor, Tensor)
    assert tensor is not None
    if dtype.itemsize == 1:
        if tensor.dtype not in (dtype, torch.uint8):
            remedies = filter(None, [f"pass {dtype} or its bytes as torch.uint8", otherwise])
            raise TypeError(f"{name} has dtype {tensor.dtype}; {', or '.join(remedies)}")
        tensor, dtype = viewed_as(tensor, torch.uint8), torch.uint8
    check_tensor(name, tensor, shape, [dtype], device)
    return tensor
