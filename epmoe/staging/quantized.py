"""Tokens that the caller holds in a family's token format."""

from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.errors import check_codes, check_number, check_tensor, check_width, in_memory, lookup
from epmoe.formats import FAMILIES, FLOAT_DTYPES, Family, Format, Rows, Staging
from epmoe.kernels.launch import aligned
from epmoe.kernels.workspace import allocator
from epmoe.staging.convert import convert

_OTHER_FORMAT = "quantize floats for this family with epmoe.staging.quantize"


class Quantized(NamedTuple):
    """Tokens [T, H] in the token format of a layer's family. Scales are row-major, and multiply.

    Anything of one byte may come as uint8.
    """

    data: Tensor  # E4M3 [T, H], or E2M1 pairs [T, H/2] for NVFP4
    scale: Tensor | None = None  # E4M3 [T, H/16], E8M0 [T, H/32] or float32 [T, H/128]
    per_token_scale: Tensor | None = None  # float32 [T]; None is the calibrated scale, or else 1


@torch.no_grad()
def quantize(x: Tensor, family: str, token_scale: float | None = None) -> Quantized:
    """[T, H] as a layer of this family sends it. Without `token_scale`, rows get their own."""
    fmt = _token_format(lookup("family", family, FAMILIES))
    check_tensor("x", x, ("T", "H"), FLOAT_DTYPES)
    check_width("the hidden size", x.shape[1])
    if token_scale is not None:
        if not fmt.tensor_scaled:
            raise ValueError(f"token_scale is {token_scale}; pass None, since {fmt.name} has none")
        token_scale = check_number("token_scale", token_scale, "positive")
    data, scales, row_scales = rows = Rows.allocate(len(x), x.shape[1], fmt, allocator(x.device))
    convert(float_rows(x), rows, fmt, Staging(token_scale))
    data = data.view(torch.float8_e4m3fn) if fmt.bits == 8 else data
    return Quantized(data, None if scales is None else scales.view(fmt.scale_dtype), row_scales)


def check_float_tokens(x: Tensor, shape: tuple[int | str, ...], device: torch.device) -> None:
    """Where `Quantized` tokens are the other choice."""
    check_tensor("x", x, shape, FLOAT_DTYPES, device, "pass it with its scales as epmoe.Quantized")


def float_rows(x: Tensor) -> Rows:
    """Checked floats [T, H], copied if kernels could not read them as they lie."""
    return Rows(in_memory(aligned(x)))


def quantized_rows(
    x: Quantized,
    family: Family,
    hidden: int,
    device: torch.device,
    lead: tuple[int | str, ...] = ("T",),
) -> Rows:
    """Checked, and copied where kernels could not read them as they lie.

    Every field starts with the dimensions `lead`, which become one.
    """
    fmt, scales, row_scales = _token_format(family), None, x.per_token_scale
    shape = (*lead, fmt.row_bytes(hidden))
    data = check_codes("x.data", x.data, shape, fmt.code_dtype, device, _OTHER_FORMAT)
    lead, data = data.shape[:-1], data.flatten(0, -2)
    if fmt.block:
        shape = (*lead, fmt.row_blocks(hidden))
        scales = check_codes("x.scale", x.scale, shape, fmt.scale_dtype, device, _OTHER_FORMAT)
        scales = in_memory(scales.flatten(0, -2).contiguous())
    elif x.scale is not None:
        raise ValueError(f"{fmt.name} tokens have no block scales; pass per_token_scale= instead")
    if row_scales is not None:
        if not fmt.tensor_scaled:
            raise ValueError(f"{fmt.name} tokens have no per_token_scale; fold it into x.scale")
        is_column = isinstance(row_scales, Tensor) and row_scales.dim() == len(lead) + 1
        wanted = (*lead, 1) if is_column else lead
        check_tensor("x.per_token_scale", row_scales, wanted, [torch.float32], device)
        row_scales = in_memory(row_scales.flatten().contiguous())
    # Rows of NVFP4 are multiples of 8 bytes only, so `aligned` would copy some for nothing.
    is_dense = data.is_contiguous() and data.data_ptr() % 16 == 0
    return Rows(in_memory(data if is_dense else aligned(data)), scales, row_scales)


def _token_format(family: Family) -> Format:
    if not family.tokens.quantized:
        raise ValueError(f"family {family.name!r} takes no quantized tokens; pass floats")
    return family.tokens
