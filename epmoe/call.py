"""The arguments of one call of a layer: checked, and flattened to what the kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.comm.inputs import Inputs
from epmoe.errors import check_tensor, check_type, in_memory, viewed_as
from epmoe.formats import FLOAT_DTYPES, NVFP4, Rows
from epmoe.formats.tensors import Allocator
from epmoe.kernels.launch import writable
from epmoe.kernels.routes import ID_DTYPES
from epmoe.kernels.workspace import LayerShape, allocator
from epmoe.limits import MAX_ROUTES
from epmoe.staging.megamoe import packed_rows
from epmoe.staging.quantized import Quantized, check_float_tokens, float_rows, quantized_rows
from epmoe.unfinalized import Unfinalized

Tokens = Tensor | Quantized | Inputs
Result = Tensor | Unfinalized


class Arguments(NamedTuple):
    """A call as the caller made it."""

    x: Tokens
    logits: Tensor | None = None
    ids: Tensor | None = None
    weights: Tensor | None = None
    padding: Tensor | None = None
    out: Tensor | None = None
    do_finalize: bool = True

    def outline(self) -> tuple[Any, ...] | None:
        """All that checks and launches see of plain tensors which kernels can use where they lie.

        None for any other arguments.
        """
        outline: list[Any] = []
        for part in self[:-1]:
            if part is None:
                outline.append(None)
            elif (
                type(part) is Tensor
                and part.is_contiguous()
                and not (part.data_ptr() % 16 or part.is_neg())
            ):
                outline += (part.shape, part.dtype, part.device)
            else:
                return None
        return tuple(outline) if self.do_finalize is True else None


class Call(NamedTuple):
    tokens: Rows  # [T, H]
    logits: Tensor | None  # [T, E], contiguous like the next three
    ids: Tensor | None  # [T, K]
    weights: Tensor | None  # [T, K]
    padding: Tensor | None  # [T]
    out: Tensor  # [T, H]; or, with the next two, the unfinalized rows of S slots as [T, S * H]
    out_weights: Tensor | None = None  # [T, S]
    out_index: Tensor | None = None  # [T, S]
    unit_scale: bool = False  # the tokens' tensor scale is 1, whatever the layer's

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind run the same kernels."""
        dtypes = [None if part is None else part.dtype for part in (*self.tokens, *self[1:-1])]
        return (*dtypes, self.unit_scale)

    def layout(self) -> tuple[Any, ...]:
        """All else that a launch takes from the tensors, apart from their addresses."""
        x = self.tokens.data
        layout = (x.shape[0], x.stride(0), self.out.stride(0))
        if not self.tokens.packed:
            return layout
        # Kernels are compiled for an alignment, and quantized tokens are read wherever they lie.
        parts = [part for part in self.tokens if part is not None]
        return (*layout, *[(part.stride(), part.data_ptr() % 16) for part in parts])

    def tensors(self) -> list[Tensor]:
        return [part for part in (*self.tokens, *self[1:-1]) if part is not None]

    def aliased(self) -> "Call":
        """With a tensor object of its own for each part, even where the caller passed one twice."""
        return self._map(Tensor.detach)

    def select(self, tokens: slice) -> "Call":
        return self._map(lambda part: part[tokens])

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        tokens, rest = (
            [p if p is None else function(p) for p in each] for each in (self[0], self[1:-1])
        )
        return Call._make([Rows._make(tokens), *rest, self.unit_scale])


class Signature(NamedTuple):
    """What a layer takes and gives."""

    shape: LayerShape
    num_experts: int
    device: torch.device
    has_shared: bool
    has_input_norm: bool
    has_expert_norm: bool

    @property
    def unfinalized_slots(self) -> int | None:
        """None if the rows would need different treatment, which an index cannot express."""
        if self.has_shared and self.has_expert_norm:
            return None
        return self.shape.top_k + self.has_shared


def check_call(layer: Signature, given: Arguments) -> tuple[Call, Result]:
    """The call, and what to return: `call.out` is a view of that where kernels can write it."""
    shape, num_experts, device = layer[:3]
    x, logits, ids, weights, padding, out, do_finalize = _with_staged_routing(given)
    check_type("do_finalize", do_finalize, bool)
    tokens, lead, dtype = _check_tokens(layer, x)
    count = lead.numel()
    slots = shape.top_k if do_finalize else _unfinalized_slots(layer, out)
    if count * slots > MAX_ROUTES:
        raise ValueError(f"got {count} tokens; split them into calls of {MAX_ROUTES // slots}")

    def flat(name: str, tensor: Tensor, last: tuple[int, ...], dtypes: Any) -> Tensor:
        """Given for each token, with x's leading dimensions or with those flattened."""
        is_flat = isinstance(tensor, Tensor) and tensor.dim() == 1 + len(last)
        check_tensor(name, tensor, (count, *last) if is_flat else (*lead, *last), dtypes, device)
        return in_memory((tensor if is_flat else tensor.reshape(count, *last)).contiguous())

    if (ids is None) != (weights is None):
        raise ValueError("got only one of topk_ids and topk_weights; pass both")
    if ids is not None and weights is not None:
        if logits is not None:
            raise ValueError("got both router_logits and topk_ids; pass one of them")
        ids = flat("topk_ids", ids, (shape.top_k,), ID_DTYPES)
        weights = flat("topk_weights", weights, (shape.top_k,), FLOAT_DTYPES)
    elif logits is not None:
        logits = flat("router_logits", logits, (num_experts,), FLOAT_DTYPES)
    if padding is not None:
        padding = flat("is_padding", padding, (), [torch.bool])
    inputs, unit_scale = (tokens, logits, ids, weights, padding), isinstance(x, Inputs)

    if not do_finalize:
        kept = unfinalized_outputs(count, slots, shape.hidden, allocator(device))
        result = Unfinalized(kept[0].view(count * slots, shape.hidden), *kept[1:])
        return Call(*inputs, *kept, unit_scale), result
    if out is None:
        out = torch.empty((*lead, shape.hidden), dtype=dtype, device=device)
    else:
        check_tensor("out", out, (*lead, shape.hidden), [dtype], device)
    return Call(*inputs, writable(_rows(in_memory(out))), None, None, unit_scale), out


def _with_staged_routing(given: Arguments) -> Arguments:
    x = given.x
    if not isinstance(x, Inputs) or (x.topk_idx is None and x.topk_weights is None):
        return given
    if given.logits is not None or given.ids is not None or given.weights is not None:
        raise ValueError("staged inputs carry their routing; pass no logits, ids or weights")
    return given._replace(ids=x.topk_idx, weights=x.topk_weights)


def _check_tokens(layer: Signature, x: Tokens) -> tuple[Rows, torch.Size, torch.dtype]:
    """The rows, and the leading dimensions and dtype of the output."""
    family, hidden, device = layer.shape.family, layer.shape.hidden, layer.device
    if not isinstance(x, (Inputs, Quantized)):
        lead = x.shape[:-1] if isinstance(x, Tensor) else torch.Size()
        check_float_tokens(x, (*lead, hidden), device)
        return float_rows(_rows(x)), lead, x.dtype
    if layer.has_input_norm:
        raise ValueError(
            "input_norm cannot apply to quantized tokens; pass floats, or normalize before "
            "quantizing and build the layer without it"
        )
    if isinstance(x, Quantized):
        rows = quantized_rows(x, family, hidden, device)
    elif family.tokens != NVFP4:
        raise ValueError(f"family {family.name!r} takes no NVFP4 tokens; pass x itself")
    else:
        rows = packed_rows(x.x_packed, x.x_sf, "T", hidden, device)
    return rows, rows.data.shape[:1], torch.bfloat16


def _unfinalized_slots(layer: Signature, out: Tensor | None) -> int:
    if out is not None:
        raise ValueError("got out with do_finalize=False; pass it to epmoe.finalize instead")
    if layer.unfinalized_slots is None:
        raise ValueError(
            "do_finalize=False cannot keep a shared expert's rows from expert_norm; run the "
            "shared expert as a layer of its own"
        )
    return layer.unfinalized_slots


def unfinalized_outputs(
    count: int, slots: int, hidden: int, empty: Allocator
) -> tuple[Tensor, Tensor, Tensor]:
    rows = empty((count, slots * hidden), torch.bfloat16)
    return rows, empty((count, slots), torch.float32), empty((count, slots), torch.int32)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def copied_inputs(call: Call, given: Arguments) -> list[tuple[Tensor, Tensor]]:
    """Each input that `check_call` had to copy: that copy, in the original's shape, and it."""
    x, *routing = _with_staged_routing(given)[:5]
    originals = (x,) if isinstance(x, Tensor) else x
    pairs = [*zip(call.tokens, originals, strict=False), *zip(call[1:5], routing, strict=True)]
    return [
        (part.view(original.shape), viewed_as(original.detach(), part.dtype))
        for part, original in pairs
        if isinstance(part, Tensor)
        and isinstance(original, Tensor)
        and part.data_ptr() != original.data_ptr()
    ]


def usual_calls(layer: Signature, has_router_weight: bool) -> list[Call]:
    """Calls without tokens that cover bf16 and quantized input, however it is routed."""
    shape, empty = layer.shape, allocator(layer.device)
    x = empty((0, shape.hidden), torch.bfloat16)
    weights = empty((0, shape.top_k), torch.float32)
    by_ids = [Call(Rows(x), None, weights.to(dtype), weights, None, x) for dtype in ID_DTYPES]
    calls = list(by_ids)
    if has_router_weight:
        calls.append(Call(Rows(x), None, None, None, None, x))
    if shape.top_k <= layer.num_experts:
        for dtype in (torch.float32, torch.bfloat16):
            calls.append(Call(Rows(x), empty((0, layer.num_experts), dtype), None, None, None, x))
    if (slots := layer.unfinalized_slots) is not None:
        kept = unfinalized_outputs(0, slots, shape.hidden, empty)
        calls += [Call(*call[:5], *kept) for call in by_ids]
    rows = Rows.allocate(0, shape.hidden, shape.family.tokens, empty)
    if rows.packed and not layer.has_input_norm:
        bare = rows._replace(row_scales=None)
        calls += [call._replace(tokens=each) for call in by_ids for each in (rows, bare)]
        if shape.family.tokens == NVFP4:
            calls.append(Call(bare, None, weights.long(), weights, None, x, unit_scale=True))
    return [*calls, *(call._replace(padding=empty((0,), torch.bool)) for call in calls)]
