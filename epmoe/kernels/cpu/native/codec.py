"""The number formats in vectors. Codes are held as the float32 values that they stand for.

No step passes through a subnormal float32, which some CPUs multiply slowly and others flush.
"""

import math
import struct
from collections.abc import Iterator

import torch

from epmoe.formats import Format, codec
from epmoe.kernels.cpu.native.ir import LANES, Operand, Pointer, Value, Variable

_SIGN, _EXPONENT, _MAGNITUDE = 0x80000000, 0x7F800000, 0x7FFFFFFF
_NAN_BF16 = 0x7FC0
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# By the bits of a code: those of its mantissa, and the exponent of its smallest normal value.
_GRIDS = {4: (1, 0), 8: (3, -6)}


def float_bits(number: float) -> int:
    return int.from_bytes(struct.pack(">f", number))


def load_floats(at: Pointer, lanes: int = LANES) -> Value:
    if at.dtype == torch.bfloat16:
        return (at.load(lanes).to("i32") << 16).view("float")
    return at.load(lanes).to("float")


def store_floats(at: Pointer, values: Value) -> None:
    if at.dtype != torch.bfloat16:
        return at.store(values.to("half" if at.dtype == torch.float16 else "float"))
    bits = values.view("i32")
    rounded = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    at.store(rounded.where(values.equals(values), _NAN_BF16).to("i16"))


def is_finite(values: Value) -> Value:
    return abs(values) < math.inf


def round_to_code(values: Value, bits: int, unit: float = 1.0) -> Value:
    """To the nearest E2M1 or E4M3 times `unit`, a power of two. Ties go to even; nothing clips."""
    mantissa, lowest = _GRIDS[bits]
    # The sum's last bit is worth one step of the grid, and subtracting again is exact.
    exponent = (values.view("i32") & _EXPONENT).at_least(float_bits(unit * 2.0**lowest))
    large = (exponent + (23 - mantissa << 23 | 1 << 22)).view("float")
    return values + large - large


def to_codes(values: Value, bits: int) -> Value:
    """int32, from values on the grid. NaN has the code of E4M3's."""
    mantissa, lowest = _GRIDS[bits]
    halves = (abs(values) * 2.0 ** (-14 - lowest)).to("half").view("i16").to("i32")
    magnitudes = (halves >> 10 - mantissa).at_most(codec.NAN_E4M3)
    return (magnitudes | values.view("i32") >> 31 << bits - 1).where(
        values.equals(values), codec.NAN_E4M3
    )


def from_e4m3(codes: Value) -> Value:
    """From the low byte of int32s. The NaN code gives 480."""
    normal = ((codes << 20 & 0x07F00000) + (120 << 23)).view("float")
    # Where the exponent is zero, the line through the next binade's values lies below.
    magnitudes = normal.at_most(normal.fma(2.0, -(2.0**-6)))
    return (magnitudes.view("i32") | codes << 24 & _SIGN).view("float")


def from_e4m3_or_nan(codes: Value) -> Value:
    return from_e4m3(codes).where((codes & 0x7F).differs(codec.NAN_E4M3), math.nan)


def from_e2m1(codes: Value) -> Value:
    """From the low four bits of a vector of int32s."""
    code = codes.code
    if code.machine.wide:
        table = code.constant([float_bits(sign * m) for sign in (1, -1) for m in E2M1], "i32")
        return code.intrinsic("x86.avx512.permvar.si.512", table, table, codes).view("float")
    # The table holds only magnitudes. Its entries cancel the bits that come along with the sign.
    table = code.constant([float_bits(m) ^ at << 28 for at, m in enumerate(E2M1)], "i32")
    low, high = (
        code.intrinsic("x86.avx2.permd", table, table, codes.shuffle(range(first, first + 8)))
        for first in (0, 8)
    )
    return (low.shuffle(range(LANES), high) ^ codes << 28).view("float")


def load_codes(row: Pointer, column: Value, fmt: Format) -> Value:
    if fmt.bits == 8:
        return from_e4m3_or_nan((row + column).load(LANES).to("i32"))
    twice = (row + (column >> 1)).load(LANES // 2).shuffle([lane // 2 for lane in range(LANES)])
    return from_e2m1(twice.to("i32") >> row.code.constant([0, 4] * (LANES // 2), "i32"))


def store_codes(row: Pointer, column: Value, values: Value, fmt: Format) -> None:
    codes = to_codes(values, fmt.bits)
    if fmt.bits == 8:
        return (row + column).store(codes.to("i8"))
    pairs = codes.view("i64")
    (row + (column >> 1)).store((pairs | pairs >> 28).to("i8"))


def load_scale(at: Pointer, fmt: Format) -> Value:
    if fmt.scale == "float32":
        return at.load()
    stored = at.load().to("i32")
    if fmt.scale == "e4m3":
        return from_e4m3_or_nan(stored)
    scale = (stored << 23).at_least(float_bits(2.0**-127)).view("float")
    return scale.where(stored.differs(codec.NAN_E8M0), math.nan)


def store_scale(at: Pointer, scale: Value, fmt: Format) -> None:
    if fmt.scale == "float32":
        return at.store(scale)
    at.store((to_codes(scale, 8) if fmt.scale == "e4m3" else scale.view("i32") >> 23).to("i8"))


def amax(row: Pointer, start: Operand, stop: Value) -> Value:
    """NaN if any value is: as an integer, its magnitude is the largest."""
    largest = Variable(row.code.constant([0] * LANES, "i32"))
    for column in row.code.range(start, stop, LANES):
        largest.set(largest.get().at_least(load_floats(row + column).view("i32") & _MAGNITUDE))
    return largest.get().reduce("smax").view("float")


def tensor_scale(largest: Value, fmt: Format) -> Value:
    top = fmt.largest * (codec.LARGEST_E4M3 if fmt.scale == "e4m3" else 1)
    return (largest / top).at_least(codec.SMALLEST_SCALE)


def _block_scale(largest: Value, fmt: Format, scale: Value) -> Value:
    if fmt.scale == "float32":
        found = tensor_scale(largest, fmt)
    elif fmt.scale == "e4m3":
        wanted = largest * (1 / (fmt.largest * scale))
        found = round_to_code(wanted.at_least(codec.SMALLEST_E4M3).at_most(codec.LARGEST_E4M3), 8)
    else:  # the carry rounds the exponent up where the mantissa is above that of the largest code
        top, shift = math.frexp(fmt.largest)
        exponent = (largest.view("i32") + int((1 - top) * 2**24 - 1) >> 23) - (shift - 1)
        found = (exponent.at_least(1) << 23).view("float").at_least(codec.SMALLEST_SCALE)
        found = found.where(largest > 0, 1)
    return found.where(is_finite(largest), math.nan)


def encode(
    row: Pointer, width: Value, fmt: Format, scale: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over floats under a tensor scale: a column, the codes from it, and their block scale.

    Those floats have been read for the last time, so they may be overwritten.
    """
    code, size = row.code, fmt.block or LANES
    for start in code.range(0, width, size):
        stop = start + size if size == LANES else (start + size).at_most(width)
        own = _block_scale(amax(row, start, stop), fmt, scale) if fmt.block else code.real(1)
        for column in code.range(start, stop, LANES):
            values = load_floats(row + column)
            scaled = (values / (own * scale)).at_least(-fmt.largest).at_most(fmt.largest)
            if fmt.bits == 4:
                codes = round_to_code(scaled.where(scaled.equals(scaled), 0), 4)
            else:  # it has a NaN, and keeps the sign of a zero
                codes = round_to_code(scaled + 0 * values, 8).intrinsic("copysign", scaled)
            yield column, codes, own


def decode(
    row: Pointer, scales: Pointer | None, width: Value, fmt: Format
) -> Iterator[tuple[Value, Value, Value]]:
    """The same loop over a row of bytes."""
    for column in row.code.range(0, width, LANES):
        own = row.code.real(1) if scales is None else load_scale(scales + column // fmt.block, fmt)
        yield column, load_codes(row, column, fmt), own
