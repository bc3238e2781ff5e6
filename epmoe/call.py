"""The arguments of one call of a layer: checked, and flattened to what the kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.comm.fabric import Inputs
from epmoe.errors import check_tensor
from epmoe.formats import FLOAT_DTYPES, NVFP4, Rows
from epmoe.kernels.launch import aligned, is_aligned
from epmoe.kernels.routes import ID_DTYPES
from epmoe.kernels.workspace import LayerShape
from epmoe.limits import MAX_ROUTES
from epmoe.staging.megamoe import packed_rows


class Call(NamedTuple):
    tokens: Rows  # [T, H]
    logits: Tensor | None  # [T, E], contiguous like the next three
    ids: Tensor | None  # [T, K]
    weights: Tensor | None  # [T, K]
    padding: Tensor | None  # [T]
    out: Tensor  # [T, H]

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind run the same kernels."""
        return tuple(
            [None if part is None else part.dtype for part in (self.tokens.data, *self[1:])]
        )

    def tensors(self) -> list[Tensor]:
        return [part for part in (*self.tokens, *self[1:]) if part is not None]

    def aliased(self) -> "Call":
        """With a tensor object of its own for each part, even where the caller passed one twice."""
        return self._map(Tensor.detach)

    def emptied(self) -> "Call":
        return self._map(lambda part: part[:0])

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        tokens, rest = (
            [p if p is None else function(p) for p in each] for each in (self[0], self[1:])
        )
        return Call._make([Rows._make(tokens), *rest])


def check_call(
    shape: LayerShape,
    num_experts: int,
    device: torch.device,
    x: Tensor | Inputs,
    logits: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    padding: Tensor | None,
    out: Tensor | None,
) -> tuple[Call, Tensor]:
    """The call, and the tensor to return: `call.out` is a view of it where kernels can write it."""
    hidden = shape.hidden
    if isinstance(x, Inputs):
        if logits is not None or ids is not None or weights is not None:
            raise ValueError("staged inputs carry their routing; pass no logits, ids or weights")
        if shape.family.tokens != NVFP4:
            raise ValueError(f"family {shape.family.name!r} takes no NVFP4 tokens; pass x itself")
        lead, dtype, ids, weights = x.x_packed.shape[:1], torch.bfloat16, *x[2:]
        tokens = packed_rows(x.x_packed, x.x_sf, torch.Size([*lead, hidden]), device)
    else:
        lead = x.shape[:-1] if isinstance(x, Tensor) else torch.Size()
        check_tensor("x", x, (*lead, hidden), FLOAT_DTYPES, device)
        tokens, dtype = Rows(aligned(_rows(x))), x.dtype
    count = lead.numel()
    if count * shape.top_k > MAX_ROUTES:
        raise ValueError(
            f"got {count} tokens; split them into calls of {MAX_ROUTES // shape.top_k}"
        )

    def flat(name: str, tensor: Tensor, last: tuple[int, ...], dtypes: Any) -> Tensor:
        """Given for each token, with x's leading dimensions or with those flattened."""
        is_flat = isinstance(tensor, Tensor) and tensor.dim() == 1 + len(last)
        check_tensor(name, tensor, (count, *last) if is_flat else (*lead, *last), dtypes, device)
        return tensor if is_flat else tensor.reshape(count, *last)

    if (ids is None) != (weights is None):
        raise ValueError("got only one of topk_ids and topk_weights; pass both")
    if ids is not None and weights is not None:
        if logits is not None:
            raise ValueError("got both router_logits and topk_ids; pass one of them")
        ids = flat("topk_ids", ids, (shape.top_k,), ID_DTYPES).contiguous()
        weights = flat("topk_weights", weights, (shape.top_k,), FLOAT_DTYPES).contiguous()
    elif logits is not None:
        logits = flat("router_logits", logits, (num_experts,), FLOAT_DTYPES).contiguous()
    if padding is not None:
        padding = flat("is_padding", padding, (), [torch.bool]).contiguous()

    if out is None:
        out = torch.empty((*lead, hidden), dtype=dtype, device=device)
    else:
        check_tensor("out", out, (*lead, hidden), [dtype], device)
    rows = _rows(out)
    if not is_aligned(rows) or (count > 1 and rows.stride(0) < hidden):
        rows = out.new_empty(count, hidden)
    return Call(tokens, logits, ids, weights, padding, rows), out


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
