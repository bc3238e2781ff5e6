"""A layer's result before its last sum, and that sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from epmoe.errors import check_integer, check_tensor, check_width, in_memory
from epmoe.formats import FLOAT_DTYPES
from epmoe.kernels import finalize as kernel
from epmoe.kernels.launch import aligned, writable
from epmoe.kernels.routes import ID_DTYPES, Routes
from epmoe.limits import MAX_ROUTES, MAX_TOP_K
from epmoe.norm import RMSNorm, check_norm


class Unfinalized(NamedTuple):
    """What `do_finalize=False` gives. A shared expert is one more slot, the last, of weight 1."""

    rows: Tensor  # bf16 [P, H], unweighted
    expert_weights: Tensor  # float32 [T, K]
    expanded_idx_to_permuted_idx: Tensor  # int32 [T, K]: a route's row, or -1 if it adds nothing


@torch.no_grad()
def finalize(
    rows: Tensor,
    expert_weights: Tensor,
    index: Tensor,
    *,
    expert_norm: RMSNorm | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """out[t] = sum over k of expert_weights[t, k] * rows[index[t, k]], in float32 and slot order.

    `rows` [P, H] may be in any order. The index -1 adds nothing, and any other that is out of range
    makes its token NaN. `out` [T, H] has any float dtype; the default is that of the rows.
    """
    check_tensor("rows", rows, ("P", "H"), FLOAT_DTYPES)
    (count, hidden), device = rows.shape, rows.device
    check_width("the hidden size H", hidden)
    check_integer("the number of rows", count, 0, MAX_ROUTES)
    check_tensor("index", index, ("T", "K"), ID_DTYPES, device)
    tokens, top_k = index.shape
    check_integer("the number of slots for each token", top_k, 1, MAX_TOP_K + 1)
    check_tensor("expert_weights", expert_weights, (tokens, top_k), FLOAT_DTYPES, device)
    norm = check_norm("expert_norm", expert_norm, hidden, device)
    if out is None:
        out = rows.new_empty(tokens, hidden)
    check_tensor("out", out, (tokens, hidden), FLOAT_DTYPES, device)

    # One token's sum must not replace a row that another has yet to read.
    overlaps = out.untyped_storage() is rows.untyped_storage()
    target = out.new_empty(out.shape) if overlaps else writable(in_memory(out))
    rows, weights, index = (in_memory(each.contiguous()) for each in (rows, expert_weights, index))
    terms = kernel.Terms(aligned(rows), Routes(index, None, None, count), weights)
    kernel.finalize(terms, norm, target, indexed=True)
    return out if target is out else out.copy_(target)
