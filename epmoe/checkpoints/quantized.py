"""Reads a quantized projection so that every scale multiplies, and refuses bad scales."""

import math
from dataclasses import replace

import torch

from epmoe.checkpoints.encodings import Encoding
from epmoe.checkpoints.projection import Projection
from epmoe.checkpoints.shard import Shape
from epmoe.checkpoints.validity import Names, magnitudes, valid
from epmoe.formats import Format, Weight, codec


def read_weight(encoding: Encoding, projection: Projection) -> Weight:
    fmt = encoding.format
    projection = _oriented(encoding, projection)
    data, scale = _read_data(encoding, projection), _read_scale(encoding, projection)
    global_scale = torch.ones((), dtype=torch.float32, device="cpu")
    if encoding.global_scale:
        global_scale = multiplier(encoding, projection, encoding.global_scale, allow_zero=True)
    suffixes = encoding.data, encoding.scale, encoding.global_scale or ""
    names = Names(*(projection.name + suffix for suffix in suffixes))
    weight = valid(Weight(data, scale, global_scale), fmt, names)
    if global_scale != 0 and _erases_codes(scale, data, fmt):
        raise ValueError(f"{names.scale} is 0 where the weights are not; quantize the model again")
    return weight


def multiplier(
    encoding: Encoding, projection: Projection, suffix: str, allow_zero: bool = False
) -> torch.Tensor:
    """Reads a global or input scale as a float32 scalar that multiplies on decode."""
    stored = projection.scalar(suffix)
    value = stored.reciprocal() if encoding.reciprocal else stored
    if allow_zero and (stored == 0 or value == 0):  # as an all-zero matrix has
        return torch.zeros_like(value)
    if not 0 < value < math.inf:
        raise ValueError(
            f"{projection.name}{suffix} is {stored.item()}, but a scale must be positive and "
            "finite; quantize the model again, with calibration data that reaches every expert"
        )
    return value


def data_shape(encoding: Encoding, projection: Projection) -> Shape:
    return _oriented(encoding, projection).stored_shape(*_data_sides(encoding, projection))


def has_shapes_of(encoding: Encoding, projection: Projection) -> bool:
    """Judged from the file's header alone."""
    data = projection.tensors.shape(projection.name + encoding.data)
    if data != data_shape(encoding, projection):
        return False
    if not encoding.format.block and projection.has_scalar(encoding.scale):
        return True
    return _scale_sides(encoding, projection)[1]


def _oriented(encoding: Encoding, projection: Projection) -> Projection:
    return replace(projection, transposed=False) if encoding.in_blocks else projection


def _data_sides(encoding: Encoding, projection: Projection) -> Shape:
    fmt = encoding.format
    if encoding.in_blocks:
        return projection.rows, fmt.row_blocks(projection.columns), fmt.row_bytes(fmt.block)
    return projection.rows, fmt.row_bytes(projection.columns)


def _scale_grid(fmt: Format, projection: Projection) -> Shape:
    if not fmt.block:
        return projection.rows, 1
    return -(-projection.rows // fmt.block_rows), fmt.row_blocks(projection.columns)


def _scale_sides(encoding: Encoding, projection: Projection) -> tuple[Shape, bool]:
    """The form in which the grid of scales is stored, and whether the tensor really has it."""
    forms = [grid := _scale_grid(encoding.format, projection)]
    if not projection.stack:  # ModelOpt's forms of scales per row and per tile
        forms.append((grid[0], 1, grid[1], 1) if encoding.format.block else grid[:1])
    found = projection.tensors.shape(projection.name + encoding.scale)
    matching = [form for form in forms if projection.stored_shape(*form) == found]
    return (matching or forms)[0], bool(matching)


def _read_data(encoding: Encoding, projection: Projection) -> torch.Tensor:
    fmt, name = encoding.format, projection.name + encoding.data
    if fmt.bits == 4 and projection.columns % fmt.block:
        raise ValueError(
            f"{name} has {projection.columns} columns; {fmt.name} needs a multiple of {fmt.block}"
        )
    data = projection.read(encoding.data, *_data_sides(encoding, projection))
    _check_dtype(name, data, fmt, encoding.packed if fmt.bits == 4 else fmt.code_dtype)
    return (data.view(torch.uint8) if fmt.bits == 4 else data).flatten(1)


def _read_scale(encoding: Encoding, projection: Projection) -> torch.Tensor:
    """Float32, or in the format's own type of one byte."""
    fmt, name = encoding.format, projection.name + encoding.scale
    if not fmt.block and projection.has_scalar(encoding.scale):
        return projection.scalar(encoding.scale)
    scale = projection.read(encoding.scale, *_scale_sides(encoding, projection)[0])
    scale = scale.reshape(_scale_grid(fmt, projection))
    if fmt.scale == "e8m0":
        _check_dtype(name, scale, fmt, torch.uint8, fmt.scale_dtype)
    elif fmt.scale == "e4m3":
        _check_dtype(name, scale, fmt, fmt.scale_dtype)
    else:
        floats = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)
        _check_dtype(name, scale, fmt, *floats)
        return scale.float()
    return scale.view(fmt.scale_dtype)


def _erases_codes(scale: torch.Tensor, data: torch.Tensor, fmt: Format) -> bool:
    if scale.itemsize == 1:  # a single block's scale may underflow, but the largest one cannot
        return not scale.view(torch.uint8).any() and bool(magnitudes(data, fmt).any())
    if scale.all():
        return False
    sizes = magnitudes(data, fmt)
    if fmt.block:
        sizes = codec.tile_amax(sizes, fmt)
    return bool((sizes * (scale == 0)).any())


def _check_dtype(name: str, tensor: torch.Tensor, fmt: Format, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} holds {tensor.dtype}, but {fmt.name} stores it as {dtypes[0]}")
