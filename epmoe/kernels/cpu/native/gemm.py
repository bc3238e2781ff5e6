"""One projection of every tile: gather its tokens, run the main loop, and finish each row."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epmoe.formats import Format, Rows
from epmoe.kernels import cpu
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.activations import ACTIVATIONS
from epmoe.kernels.cpu.native.chunk import CHUNK
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel, jobs, thread_number, threads_for
from epmoe.kernels.cpu.native.plan import TILE, WIDEST, Plan
from epmoe.kernels.cpu.native.products import products, token_dtype
from epmoe.kernels.cpu.native.rows import Strided
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import RUN, SIDE


class _Weights(NamedTuple):
    """`Matrices`, as a kernel's argument."""

    words: Any
    scales: Any
    words_of_block: Any
    scales_of_block: Any
    blocks: Any
    width: Any
    depth: Any
    alphas: Any
    channel_scales: Any
    biases: Any
    limits: Any
    in_scales: Any
    out_scales: Any
    gated: bool
    activation: str | None
    out_format: Format | None

    @classmethod
    def of(cls, m: Matrices) -> "_Weights":
        _, blocks, steps, size = m.words.shape
        sizes = steps * size, None if m.scales is None else steps * m.scales.shape[3]
        tables = m.alphas, m.channel_scales, m.biases, m.limits, m.in_scales, m.out_scales
        kind = m.parts == 2, None if m.activation is None else m.activation.name, m.out_format
        return cls._make((m.words, m.scales, *sizes, blocks, m.width, m.depth, *tables, *kind))


class _Tile(NamedTuple):
    expert: Value
    first: Value
    size: Value


def _gather(
    x: Strided, order: Any, tile: _Tile, depth: Value, into: tuple[Pointer, Pointer]
) -> None:
    """To the layout that `products` takes. A row's own scale is left to `_finish`."""
    code, (tokens, token_scales) = depth.code, into
    tokens = tokens.view(token_dtype(code.machine))
    for token in code.range(0, tile.size):
        data, scales = x.row(_row(order, tile.first + token))
        for start in code.range(0, depth, CHUNK):
            at = start // CHUNK * tile.size + token
            if scales is not None:
                token_scales[at] = scales[start // CHUNK]
            for column in code.range(0, (depth - start).at_most(CHUNK), LANES):
                source = data + (start + column)
                values = source.load(LANES) if code.machine.pairs else codec.load_floats(source)
                (tokens + (at * CHUNK + column)).store(values)


def _row(order: tuple[Pointer, Value] | None, place: Value) -> Value:
    """With an order, a place's row is its route divided by a number."""
    return place if order is None else order[0][place] // order[1]


def _finish(w: _Weights, tile: _Tile, block: Value, totals: Pointer, x: Any, out: Any) -> None:
    """`x` is the input's row scales and order, and `out` the output and its order."""
    code, expert, rows = totals.code, tile.expert, range(0, SIDE, LANES)

    def of_expert(table: Pointer | None, default: float) -> Value:
        return code.real(default) if table is None else table[expert]

    def of_rows(table: Pointer, row: int) -> Value:
        return (table + ((expert * w.blocks + block) * SIDE + row)).load(LANES)

    alphas = (w.alphas + 2 * expert).load(2).shuffle([lane // RUN for lane in range(LANES)])
    factors = [
        (alphas if w.channel_scales is None else alphas * of_rows(w.channel_scales, row))
        * of_expert(w.in_scales, 1)
        for row in rows
    ]
    limit, columns = of_expert(w.limits, math.inf), SIDE // (1 + w.gated)
    width, results = (w.width - block * columns).at_most(columns), code.array(SIDE, torch.float32)
    for token in code.range(0, tile.size):
        values = [(totals + (token * SIDE + row)).load(LANES) for row in rows]
        if x[0] is not None:
            values = [each * x[0][_row(x[1], tile.first + token)] for each in values]
        values = [each * factor for each, factor in zip(values, factors, strict=True)]
        if w.biases is not None:
            values = [each + of_rows(w.biases, row) for each, row in zip(values, rows, strict=True)]
        if w.activation is not None:
            function = ACTIVATIONS[w.activation]
            # A limit must not hide an infinity.
            values = [function(g, u, limit) + 0 * u for g, u in _gates_and_ups(values, w.gated)]
        for row, each in zip(rows, values, strict=False):
            (results + row).store(each)
        target = out[0].row(_row(out[1], tile.first + token))[0] + block * columns
        if w.out_format is None:
            for column in code.range(0, width, LANES):
                codec.store_floats(target + column, (results + column).load(LANES))
        else:
            scale = of_expert(w.out_scales, 1)
            for column, codes, own in codec.encode(results, width, w.out_format, scale):
                codec.store_floats(target + column, codes * own)


def _gates_and_ups(values: list[Value], gated: bool) -> list[tuple[Value, Value]]:
    if not gated:
        return [(each, each) for each in values]
    gate = [lane for lane in range(2 * LANES) if lane // RUN % 2 == 0]
    up = [lane + RUN for lane in gate]
    pairs = zip(values[::2], values[1::2], strict=True)
    return [(a.shuffle(gate, b), a.shuffle(up, b)) for a, b in pairs]


@Kernel
def _gemm(
    code: Code,
    w: _Weights,
    x: tuple[Strided, Any],
    out: tuple[Strided, Any],
    work: tuple[Pointer, Value, Value],
    scratch: tuple[Pointer, Value, Value],
    main_loop: Value,
) -> None:
    """A job is one block of weights for one tile."""
    (tiles, tile_count, threads), (memory, scales_start, share) = work, scratch
    tokens = memory + thread_number(code) * share
    gathered = tokens, (tokens + scales_start).view(torch.float32)
    held, totals = Variable(code.integer(-1)), code.array(WIDEST * SIDE, torch.float32)
    for job in jobs(code, tile_count * w.blocks, threads):
        number, block = job // w.blocks, job % w.blocks
        tile = _Tile(*(tiles[number * TILE + at] for at in range(TILE)))
        with code.when(number.differs(held.get())):
            _gather(*x, tile, w.depth, gathered)
            held.set(number)
        at = tile.expert * w.blocks + block
        stored = [w.words + at * w.words_of_block]
        if w.scales is not None:
            stored.append(w.scales + at * w.scales_of_block)
        code.call(main_loop, *stored, *gathered, tile.size, w.depth, totals)
        _finish(w, tile, block, totals, (x[0].row_scales, x[1]), out)


@cache
def _main_loop(packing: Lanes, _: cpu.InstructionSet) -> int:
    """It takes the longest to compile, so it is a function of its own, which epilogues share."""

    def like(dtype: torch.dtype) -> Tensor:
        return torch.empty(0, dtype=dtype, device="cpu")

    words, floats, fmt = like(torch.int32), like(torch.float32), packing.format
    block = words, like(fmt.scale_storage) if fmt.block else None
    return products.address(packing, block, (words, floats), 0, 0, floats)


def gemm(matrices: Matrices, plan: Plan, x: Rows, out: Tensor, top_k: int | None) -> None:
    """With `top_k`, from tokens to places. Without, from places to routes. Rows are bf16."""
    weights, machine = _Weights.of(matrices), cpu.supported()[0]
    threads = threads_for(plan.places * matrices.width * matrices.depth // LANES)
    chunks = plan.widest * -(-matrices.depth // CHUNK)
    token_words = chunks * CHUNK * token_dtype(machine).itemsize // 4
    share = token_words + -(-chunks // LANES) * LANES  # whole cache lines
    scratch = out.new_empty(threads * share, dtype=torch.int32), token_words, share
    orders = (None, (plan.routes, 1)) if top_k is None else ((plan.routes, top_k), None)
    sides = (Strided.of(x), orders[0]), (Strided.of(Rows(out)), orders[1])
    work = plan.tiles, plan.tile_count, threads
    _gemm(threads, weights, *sides, work, scratch, _main_loop(matrices.packing, machine))
