"""The main loop: one block of weights times one tile of tokens.

It goes through the block in chunks, and adds each chunk's sum to a total. A decoded weight is
exact, and no tile changes the order of a sum, so a token's bits do not depend on the others.
"""

from contextlib import nullcontext

import torch

from epmoe.kernels.cpu import InstructionSet
from epmoe.kernels.cpu.native import amx, vectors
from epmoe.kernels.cpu.native.chunk import CHUNK, LINE, Chunk, columns_of_word
from epmoe.kernels.cpu.native.ir import LANES, Code, Pointer, Value, Variable
from epmoe.kernels.cpu.native.launch import Kernel
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.packing import SIDE


def token_dtype(machine: InstructionSet) -> torch.dtype:
    return torch.bfloat16 if machine.pairs else torch.float32


@Kernel
def products(
    code: Code,
    packing: Lanes,
    block: tuple[Pointer, Pointer | None],
    tile: tuple[Pointer, Pointer],
    count: Value,
    depth: Value,
    totals: Pointer,
) -> None:
    """`totals` [count, 64] gets the sums. There is at least one token.

    `block` is its words and scales. `tile` is the tokens [chunks, count, 128] in `token_dtype`,
    and their scales [chunks, count], which count only if the weights' are float32.
    """
    (words, scales), fmt, has_amx = block, packing.format, code.machine.amx
    multiply = amx.multiply if has_amx else vectors.multiply
    for at in code.range(0, count * SIDE, LANES):
        (totals + at).store(code.real(0, LANES))
    with amx.configured(code, count) if has_amx else nullcontext():
        for start in code.range(0, depth, CHUNK):
            columns, own = (depth - start).at_most(CHUNK), words + start * (SIDE * fmt.bits // 32)
            tokens = tile[0] + start * count // columns_of_word(code)
            token_scales = tile[1] + start // CHUNK * count
            ahead = Variable(own.address + CHUNK * SIDE * fmt.bits // 8)
            factors = None if scales is None else scales + start // fmt.block * SIDE
            if factors is not None:
                size = CHUNK // fmt.block * SIDE
                for line in range(0, size, LINE // factors.dtype.itemsize):
                    (factors + (2 * size + line)).prefetch()
            sides = own, factors, tokens, token_scales
            multiply(Chunk(packing, columns, *sides, count, totals, ahead))
