"""What any quantized matrix must satisfy, whether it comes from a checkpoint or from a caller."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.formats import NVFP4, Format, Weight, codec


class Names(NamedTuple):
    """What errors call the parts of a `Weight`."""

    data: str
    scale: str
    global_scale: str


def valid(weight: Weight, fmt: Format, names: Names) -> Weight:
    """One matrix, unless its codes or scales stand for no finite weights."""
    data, scale, global_scale = weight.data, weight.scale, weight.global_scale
    assert scale is not None and global_scale is not None
    is_byte = fmt.block and fmt.scale_storage == torch.uint8
    values, factor = (
        (scale.view(fmt.scale_dtype) if is_byte else scale).float(),
        float(global_scale),
    )
    if fmt == NVFP4 and factor == 0 and (values.isnan().all() or not magnitudes(data, fmt).any()):
        # An all-zero matrix. ModelOpt divides by its global scale, which leaves NaN in every
        # block scale, and arbitrary codes.
        return Weight(torch.zeros_like(data), torch.zeros_like(scale), global_scale)
    if not (~values.signbit() & (values < math.inf)).all():
        raise ValueError(f"{names.scale} has a negative or non-finite scale; quantize it again")
    if fmt.bits == 8 and magnitudes(data, fmt).max() == codec.NAN_E4M3:
        raise ValueError(f"{names.data} holds nan; weights must be finite")
    if not 0 <= factor < math.inf or (factor == 0 and magnitudes(data, fmt).any()):
        raise ValueError(f"{names.global_scale} has the global scale {factor}; pass a positive one")
    if fmt != NVFP4 and not values.any() and magnitudes(data, fmt).any():
        raise ValueError(
            f"every scale of {names.scale} is 0, but not its values; quantize it again"
        )
    return weight


def magnitudes(data: Tensor, fmt: Format) -> Tensor:
    """The bytes without their sign bits."""
    return data.view(torch.uint8) & (0x77 if fmt.bits == 4 else 0x7F)


def check_finite(name: str, values: Tensor) -> None:
    for extreme in values.aminmax() if values.numel() else ():
        if not (extreme := extreme.float()).isfinite():
            raise ValueError(f"{name} holds {float(extreme)}; weights must be finite")
