"""A caller's weights: checked, and brought to a family's format one matrix at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from epmoe.checkpoints.validity import check_finite
from epmoe.errors import check_codes, check_tensor, check_width, in_memory
from epmoe.formats import (
    BF16,
    FLOAT_DTYPES,
    NVFP4,
    Family,
    Format,
    Matrix,
    Rows,
    Staging,
    Weight,
    codec,
)
from epmoe.kernels import cpu
from epmoe.kernels.launch import uses_triton
from epmoe.kernels.workspace import allocator

_OTHER_FORMAT = "name its format with weight_format=, or give floats to from_dense"


def logical_shape(up: Weight, fmt: Format) -> tuple[int, int, int]:
    """(E_local, I, H)"""
    if not isinstance(up, Weight):
        raise TypeError(f"up is a {type(up).__name__}; pass a Weight, or call from_dense")
    sides = ("E_local", "I", "H/2" if fmt.bits == 4 else "H")
    count, rows, size = check_codes(
        "up.data", up.data, sides, fmt.code_dtype, None, _OTHER_FORMAT
    ).shape
    return count, rows, size * 8 // fmt.bits


def checked(
    name: str, weight: Weight, fmt: Format, shape: tuple[int, int, int], device: torch.device
) -> Weight:
    """A weight in `fmt` that is logically `shape`, with one global scale for each expert."""
    if (
        not isinstance(weight, Weight)
        or weight.scale is None
        or (weight.global_scale is None and fmt == NVFP4)
    ):
        fields = "data, scale, global_scale" if fmt == NVFP4 else "data, scale"
        raise TypeError(
            f"{name} is incomplete; pass Weight({fields}) in {fmt.name}, or {_OTHER_FORMAT}"
        )
    (count, rows, columns), scale = shape, weight.scale
    check_width(f"the length of {name}'s rows", columns)
    sides = (count, rows, fmt.row_bytes(columns))
    data = check_codes(f"{name}.data", weight.data, sides, fmt.code_dtype, device, _OTHER_FORMAT)
    if fmt.block:
        sides = (count, -(-rows // fmt.block_rows), fmt.row_blocks(columns))
        if fmt.scale == "float32":
            check_tensor(f"{name}.scale", scale, sides, FLOAT_DTYPES, device)
        else:
            scale = check_codes(
                f"{name}.scale", scale, sides, fmt.scale_dtype, device, _OTHER_FORMAT
            )
    elif isinstance(scale, Tensor) and scale.dim() > 1 and scale.shape[1:].numel() > 1:
        check_tensor(f"{name}.scale", scale, (count, rows, 1)[: scale.dim()], FLOAT_DTYPES, device)
        scale = scale.reshape(count, rows, 1)
    else:
        scale = for_each(f"{name}.scale", scale, count)
    factor = 1 if weight.global_scale is None else weight.global_scale
    factors = for_each(f"{name}.global_scale", factor, count)
    return replace(weight, data=data, scale=scale, global_scale=factors)


def for_each(name: str, values: float | Sequence[float] | Tensor, count: int) -> Tensor:
    """One number for all experts, or one for each, as float32 [count]."""
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is {values!r}; pass a number, or one for each expert") from error
    if tensor.numel() not in (1, count):
        raise ValueError(
            f"{name} has {tensor.numel()} values; pass 1, or {count}: one for each expert"
        )
    if tensor.squeeze().dim() > 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass one of shape [{count}]")
    return tensor.flatten().expand(count)


def positive(name: str, values: Tensor, finite: bool = True) -> Tensor:
    for e, value in enumerate(values.tolist()):
        if not value > 0 or (finite and value == torch.inf):
            raise ValueError(f"{name} of local expert {e} is {value}; pass a positive number")
    return values


def converted(
    name: str, weight: Weight, stored: Format, family: Family, device: torch.device
) -> Matrix:
    """One matrix on `device` and in the family's format. A quantized one has passed `valid`."""
    wanted = family.weights
    if not stored.quantized:
        matrix = _quantized(name, weight.data.to(device), wanted)
    else:
        matrix = as_stored(weight, stored, device)
        if wanted == BF16:  # exact, unless the block scales are float32
            products = decoded(matrix._replace(factor=matrix.factor.new_ones(())), torch.bfloat16)
            matrix = Matrix(BF16, products, None, matrix.factor)
        elif wanted != stored:
            matrix = _quantized(name, decoded(matrix, torch.float32), wanted)
    if family.narrows:
        return matrix.lifted()
    if wanted.scale != "e8m0" or matrix.scales is None:
        return matrix
    # The part of the scales above 1 moves to the factor, so that bf16 holds what kernels decode.
    excess = matrix.scales.max().clamp(min=127)
    scales = (matrix.scales.int() - excess + 127).clamp(min=0).to(torch.uint8)
    return matrix._replace(
        scales=scales, factor=matrix.factor * excess.view(wanted.scale_dtype).float()
    )


def decoded(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    values = torch.empty_like(matrix.codes, dtype=dtype)
    for rows in codec.pieces(values.shape, values.device):
        piece = matrix.rows(rows)
        values[rows] = piece.products() * piece.factor
    return values


def _quantized(name: str, values: Tensor, fmt: Format) -> Matrix:
    runs = codec.pieces(values.shape, values.device)
    row_amax = _concatenated([values[rows].abs().amax(1, keepdim=True) for rows in runs]).float()
    amax, factor = row_amax.max(), row_amax.new_ones(())
    if not float(amax) < torch.inf:
        check_finite(name, values)
    if not fmt.quantized:
        return Matrix(fmt, values.bfloat16(), None, factor)
    if fmt.tensor_scaled:  # without block scales, each row has its own
        factor = codec.tensor_scale(amax if fmt.block else row_amax, fmt)
    each = [_encoded(values[r], fmt, factor[r] if factor.dim() else factor) for r in runs]
    codes, scales = zip(*each, strict=True)
    return Matrix(fmt, _concatenated(codes), _concatenated(scales) if fmt.block else None, factor)


def _encoded(values: Tensor, fmt: Format, factor: Tensor) -> tuple[Tensor, Tensor | None]:
    # The CPU has a kernel for such rows. A checkpoint may also hold float64.
    if not uses_triton(values) and fmt.block_rows == 1 and values.dtype in FLOAT_DTYPES:
        rows = Rows.allocate(len(values), values.shape[1], fmt, allocator(values.device))
        staging = Staging(None if factor.dim() else float(factor))
        cpu.back_end().convert(Rows(in_memory(values.contiguous())), rows, fmt, staging)
        return codec.from_bytes(rows.data, fmt), rows.scales
    values, scales = values.float(), None
    if fmt.block_rows > 1:
        tiles = codec.tile_amax(values, fmt)
        scales = _for_each_row(codec.block_scales(tiles, fmt, factor), fmt, len(values))
    return codec.encode(values, fmt, factor, scales)


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def _for_each_row(scales: Tensor, fmt: Format, rows: int) -> Tensor:
    return scales.repeat_interleave(fmt.block_rows, 0)[:rows]


def as_stored(weight: Weight, fmt: Format, device: torch.device) -> Matrix:
    assert weight.scale is not None and weight.global_scale is not None
    codes = codec.from_bytes(weight.data.to(device).view(torch.uint8), fmt)
    scales, factor = weight.scale.to(device), weight.global_scale.to(device).float()
    scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales.float()
    if not fmt.block:
        return Matrix(fmt, codes, None, scales * factor)
    return Matrix(fmt, codes, _for_each_row(scales, fmt, len(codes)), factor)
