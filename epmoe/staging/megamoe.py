"""Staging for callers who fill the buffers themselves, with the arguments of vLLM's functions.

Both use a tensor scale of 1, so magnitudes above 2688 are clipped.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.errors import (
    check_codes,
    check_in_place,
    check_integer,
    check_tensor,
    check_width,
    check_writable_rows,
    in_memory,
)
from epmoe.formats import FLOAT_DTYPES, NVFP4, Rows, Staging
from epmoe.kernels import ptx
from epmoe.kernels.launch import Kernel, uses_triton
from epmoe.kernels.routes import ID_DTYPES
from epmoe.norm import RMSNorm, checked_fields
from epmoe.staging import row as one_row
from epmoe.staging.convert import convert
from epmoe.staging.quantized import float_rows
from epmoe.staging.row import RowShape, Strided


@triton.jit
def _row_of(matrix: tl.tuple, token: tl.tensor, k: tl.tensor) -> tl.tensor:
    """`matrix` is a pointer and its two strides."""
    return matrix[0] + token.to(tl.int64) * matrix[1] + k * matrix[2]


@triton.jit(do_not_specialize=["padding"])
def _inputs_kernel(
    source: Strided,
    sink: Strided,
    routing: tl.tuple,
    padding: tl.tensor,
    TOP_K: tl.constexpr,
    ROW: RowShape,
) -> None:
    ptx.follow_previous_kernel()
    token, k = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    ids = tl.load(_row_of(routing[0], token, k), k < TOP_K)
    weights = tl.load(_row_of(routing[1], token, k), k < TOP_K)
    padded = False if padding is None else tl.load(padding + token) != 0
    payload = one_row.read(source, token, 1.0, None, sink, ROW)
    one_row.write(sink, token, 0, payload, ROW)
    weights = ptx.narrow(tl.where(padded, 0.0, ptx.widen(weights)), routing[3][0].dtype.element_ty)
    tl.store(_row_of(routing[2], token, k), tl.where(padded, -1, ids), k < TOP_K)
    tl.store(_row_of(routing[3], token, k), weights, k < TOP_K)


@cache
def _kernel(top_k: int, width: int) -> Kernel:
    return Kernel(_inputs_kernel, TOP_K=top_k, **one_row.row_options(width, NVFP4))


def packed_rows(
    x_packed: Tensor, x_sf: Tensor, tokens: int | str, hidden: int, device: torch.device
) -> Rows:
    """A caller's buffers for NVFP4 rows, checked. A string for `tokens` allows any number."""
    check_width("the hidden size", hidden)
    x_packed = check_codes("x_packed", x_packed, (tokens, hidden // 2), NVFP4.code_dtype, device)
    x_sf = check_codes("x_sf", x_sf, (len(x_packed), hidden // 16), NVFP4.scale_dtype, device)
    check_writable_rows("x_packed", x_packed)
    check_writable_rows("x_sf", x_sf)
    return Rows(x_packed, x_sf)


@torch.no_grad()
def prepare_megamoe_nvfp4_inputs(
    hidden_states: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    x_packed: Tensor,
    x_sf: Tensor,
    topk_idx_out: Tensor,
    topk_weights_out: Tensor,
    is_padding: Tensor | None = None,
) -> None:
    """Quantize [T, H] into `x_packed` [T, H/2] and `x_sf` [T, H/16], and copy the routing [T, K].

    Where `is_padding` [T] is set, the ids become -1 and the weights 0.
    """
    check_tensor("hidden_states", hidden_states, ("T", "H"), FLOAT_DTYPES)
    (tokens, hidden), device = hidden_states.shape, hidden_states.device
    source = float_rows(hidden_states)
    sink = packed_rows(x_packed, x_sf, tokens, hidden, device)
    check_tensor("topk_ids", topk_ids, (tokens, "K"), ID_DTYPES, device)
    shape = tuple(topk_ids.shape)
    check_integer("the number of ids for each token", shape[1], 1, 1024)
    check_tensor("topk_weights", topk_weights, shape, FLOAT_DTYPES, device)
    # Narrowing could turn an id that is out of range into one that is not.
    check_tensor("topk_idx_out", topk_idx_out, shape, {torch.int64, topk_ids.dtype}, device)
    check_tensor("topk_weights_out", topk_weights_out, shape, FLOAT_DTYPES, device)
    check_in_place("topk_idx_out", topk_idx_out)
    check_in_place("topk_weights_out", topk_weights_out)
    if is_padding is not None:
        check_tensor("is_padding", is_padding, (tokens,), [torch.bool], device)
        is_padding = in_memory(is_padding.contiguous())

    if uses_triton(hidden_states):
        parts = (in_memory(topk_ids), in_memory(topk_weights), topk_idx_out, topk_weights_out)
        routing = tuple((part, *part.stride()) for part in parts)
        arguments = (Strided.of(source), Strided.of(sink), routing, is_padding)
        _kernel(shape[1], source.width(NVFP4))((tokens,), *arguments)
    else:
        convert(source, sink, NVFP4, Staging(1.0))
        topk_idx_out.copy_(topk_ids)
        topk_weights_out.copy_(topk_weights)
        if is_padding is not None:
            topk_idx_out[is_padding] = -1
            topk_weights_out[is_padding] = 0


@torch.no_grad()
def prepare_megamoe_nvfp4_with_norm(
    hidden_states: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    gain_center: float,
    x_packed: Tensor,
    x_sf: Tensor,
) -> None:
    """RMS-normalize [T, H] with the gain `norm_weight + gain_center`, and quantize from float32."""
    check_tensor("hidden_states", hidden_states, ("T", "H"), FLOAT_DTYPES)
    (tokens, hidden), device = hidden_states.shape, hidden_states.device
    sink = packed_rows(x_packed, x_sf, tokens, hidden, device)
    given = RMSNorm(norm_weight, norm_eps, gain_center)
    norm = checked_fields(("norm_weight", "norm_eps", "gain_center"), given, hidden, device)
    convert(float_rows(hidden_states), sink, NVFP4, Staging(1.0, norm))
