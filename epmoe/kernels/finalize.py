"""The end of a step: the weighted sum over a token's K rows, or the rows themselves.

The sum is in float32 and in slot order, wherever the rows came from.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from epmoe.formats import Norm
from epmoe.kernels import cpu, ptx
from epmoe.kernels.launch import Kernel, row_stride, uses_triton
from epmoe.kernels.routes import INVALID, NOWHERE, Routes, load_slots

_BLOCK = 1024


class Terms(NamedTuple):
    """What a step has to add up."""

    # [T * K, parts * H], contiguous and unweighted; undefined where a route leads nowhere.
    # Where ranks split I, a route's row is the sum of its parts
    rows: Tensor
    routes: Routes
    weights: Tensor  # [T, K]
    shared: Tensor | None = None  # [T, H]
    failure: Tensor | None = None  # a word, set if the rows cannot be trusted
    bad_id: Tensor | None = None  # a word that gets an id out of range


@triton.jit
def _place(hidden: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's token and columns."""
    parts = tl.cdiv(hidden, BLOCK)
    token = (tl.program_id(0) // parts).to(tl.int64)
    return token, tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_row(
    cells: tl.tensor, present: tl.tensor, hidden: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    row = ptx.widen(tl.load(cells, present, 0.0))
    for part in tl.static_range(1, PARTS):
        row += ptx.widen(tl.load(cells + part * hidden, present, 0.0))
    if PARTS > 1:  # a row is bf16, so that unfinalized rows give the same sum
        row = ptx.widen(ptx.narrow(row, tl.bfloat16))
    return row


@triton.jit
def _report(ids: tl.tensor, slots: tl.tuple, bad_id: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Whether one of a token's ids is out of range. If so, it goes to `bad_id`."""
    found = tl.full((), 0, tl.int1)
    for k in tl.static_range(TOP_K):
        found |= slots[k] == INVALID
    if bad_id is not None:  # noqa: SIM102 (decided at compile time)
        if found:
            for k in tl.static_range(TOP_K):
                tl.store(bad_id, tl.load(ids + k), slots[k] == INVALID)
    return found


@triton.jit(do_not_specialize=["ids", "padding", "experts", "weights"])
def _finalize_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    padding: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    failure: tl.tensor,
    bad_id: tl.tensor,
    norm: Norm,
    out: tl.tensor,
    out_stride: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEXED: tl.constexpr,
) -> None:
    token, column = _place(hidden, BLOCK)
    inside = column < hidden
    # In a layer, kernels before this one have read the routing, so it is there already.
    # A caller's index may come from the very last kernel.
    if INDEXED:
        ptx.follow_previous_kernel()
    slots: tl.tuple = ()
    factors: tl.tuple = ()
    for k in tl.static_range(TOP_K):
        slots += (load_slots(ids, padding, table, experts, token, k, True, TOP_K),)
        factors += (ptx.widen(tl.load(weights + token * TOP_K + k)),)
    if not INDEXED:
        ptx.follow_previous_kernel()

    if norm is not None:
        gains = ptx.widen(tl.load(norm.weight + column, inside, 0.0)) + norm.center
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        present = column < tl.where(slots[k] >= 0, hidden, 0)
        number = slots[k].to(tl.int64) if INDEXED else token * TOP_K + k
        row = _load_row(rows + number * PARTS * hidden + column, present, hidden, PARTS)
        if norm is not None:
            row *= gains
            mean = tl.div_rn(tl.sum(row * row, 0), hidden.to(tl.float32))
            row = tl.where(present, row * tl.div_rn(1.0, tl.sqrt_rn(mean + norm.eps)), 0.0)
        total += tl.where(slots[k] >= 0, factors[k], 0.0) * row
    if shared is not None:
        wanted = inside
        if padding is not None:
            wanted = column < tl.where(tl.load(padding + token) == 0, hidden, 0)
        total += ptx.widen(tl.load(shared + token * hidden + column, wanted, 0.0))

    spoiled = _report(ids + token * TOP_K, slots, bad_id, TOP_K)
    if failure is not None:
        spoiled |= tl.load(failure) != 0
    # Infinity becomes NaN too, and every NaN comes from one instruction, so it has the same bits.
    total = tl.fma(total, tl.where(spoiled, float("nan"), 0.0), total)
    tl.store(out + token * out_stride + column, ptx.narrow(total, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["ids", "padding", "experts", "weights"])
def _hand_over_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    padding: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    failure: tl.tensor,
    bad_id: tl.tensor,
    out: tl.tensor,
    out_weights: tl.tensor,
    out_index: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = _place(hidden, BLOCK)
    ptx.follow_previous_kernel()
    terms: tl.tuple = ()  # each is a slot, a weight and a row's address
    slots: tl.tuple = ()
    for k in tl.static_range(TOP_K):
        slots += (load_slots(ids, padding, table, experts, token, k, True, TOP_K),)
        weight = ptx.widen(tl.load(weights + token * TOP_K + k))
        terms += ((slots[k], weight, rows + (token * TOP_K + k) * PARTS * hidden),)
    if shared is not None:
        slot = tl.zeros((), tl.int32)
        if padding is not None:
            slot = tl.where(tl.load(padding + token) == 0, slot, NOWHERE)
        terms += ((slot, 1.0, shared + token * hidden),)
    _report(ids + token * TOP_K, slots, bad_id, TOP_K)

    for k in tl.static_range(len(terms)):
        slot, weight, start = terms[k]
        spoiled = slot == INVALID
        if failure is not None:
            spoiled |= tl.load(failure) != 0
        present = column < tl.where(slot >= 0, hidden, 0)
        row = _load_row(start + column, present, hidden, PARTS if k < TOP_K else 1)
        row = ptx.narrow(tl.where(spoiled, float("nan"), row), tl.bfloat16)
        number = token * len(terms) + k
        tl.store(out + number * hidden + column, row, column < hidden)
        tl.store(out_weights + number, weight)  # all of a token's programs store the same
        tl.store(out_index + number, tl.where((slot >= 0) | spoiled, number, NOWHERE))


@cache
def _summing(top_k: int, parts: int, block: int, indexed: bool) -> Kernel:
    constants = {"TOP_K": top_k, "PARTS": parts, "BLOCK": block, "INDEXED": indexed}
    return Kernel(_finalize_kernel, **constants, num_warps=min(block // 256, 16))


@cache
def _handing_over(top_k: int, parts: int) -> Kernel:
    return Kernel(_hand_over_kernel, TOP_K=top_k, PARTS=parts, BLOCK=_BLOCK)


def count_programs(tokens: int, hidden: int, block: int = _BLOCK) -> int:
    return tokens * -(-hidden // block)


def finalize(terms: Terms, norm: Norm | None, out: Tensor, indexed: bool = False) -> None:
    """out[t] = sum over k of weights[t, k] * norm(rows[t * K + k]), plus shared[t].

    The norm applies its gain first. With `indexed`, the ids are the rows' numbers. Every row is
    NaN after a failure, and so is a token with an id out of range.
    """
    rows, routes, weights = terms[:3]
    if not uses_triton(out):
        return cpu.back_end().finalize(*_on_cpu(terms, out.shape[1]), norm, out, indexed)
    tokens, hidden = out.shape
    # A norm needs the whole row in one program.
    block = _BLOCK if norm is None else max(_BLOCK, triton.next_power_of_2(hidden))
    arguments = (rows, *routes, *terms[2:], norm, out, row_stride(out), hidden)
    kernel = _summing(weights.shape[1], rows.shape[1] // hidden, block, indexed)
    kernel((count_programs(tokens, hidden, block),), *arguments)


def hand_over(terms: Terms, out: Tensor, out_weights: Tensor, out_index: Tensor) -> None:
    """Copy the terms to where `finalize` with `indexed` gives the same sum.

    A token has S slots: its K routes, and then its shared row, if any, with the weight 1. `out` is
    bf16 [T, S * H], `out_weights` float32 [T, S] and `out_index` int32 [T, S], all contiguous.
    A slot that adds nothing has zeros and the index -1. One that spoils the sum has NaN.
    """
    rows, routes, weights, shared = terms[:4]
    results, hidden = (out, out_weights, out_index), out.shape[1] // out_index.shape[1]
    assert out_index.shape[1] == weights.shape[1] + (shared is not None)
    if not uses_triton(out):
        return cpu.plain.hand_over(*_on_cpu(terms, hidden), *results)
    kernel = _handing_over(weights.shape[1], rows.shape[1] // hidden)
    kernel((count_programs(len(out), hidden),), rows, *routes, *terms[2:], *results, hidden)


def _on_cpu(
    terms: Terms, hidden: int
) -> tuple[Tensor, Routes, Tensor, Tensor | None, Tensor | None]:
    rows, routes, weights, shared, failure, bad_id = terms
    if rows.shape[1] > hidden:
        rows = rows.unflatten(1, (-1, hidden)).float().sum(1).to(rows.dtype)
    if failure is not None and failure:  # every route becomes invalid, and none is reported
        return rows, Routes(routes.ids * 0, None, None, 0), weights, shared, None
    return rows, routes, weights, shared, bad_id
