"""Stored weights, to the vectors that the main loop multiplies: each code times its block scale.

That product is exact in bf16. So where the CPU multiplies pairs of bf16, it is made from bits, 32
at a time. Elsewhere it is a product of float32, which may come with a `gain`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from epmoe.formats import Format
from epmoe.formats.codec import NARROWING_GAIN
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.ir import LANES, Code, Value
from epmoe.kernels.cpu.packing import SMALLEST_SCALE_BITS, Lanes

# From a vector of words and the number of a pair of columns in them, to those two columns: one
# vector of pairs, or two of float32. All are typed as int32.
Decoder = Callable[[Value, int], list[Value]]

# The bits of bf16:
_ONE, _HALF_MORE, _SIGN = 0x3F80, 0x0040, 0x8000
_ABOVE_SCALES = 0x4800

_BYTE_UNIT = 2.0**-130  # 16 to 32 of these are float32's lowest normal binade


def decoders(code: Code, packing: Lanes, scales: list[Any]) -> Iterator[list[Decoder]]:
    """One for each vector, from the bytes of its rows' block scales, or None.

    Where the choice depends on their values, each comes in a branch of its own.
    """
    fmt, pairs = packing.format, code.machine.pairs
    e2m1_decoder = _e2m1_decoder if pairs else _e2m1_float_decoder
    if packing.narrows:  # rounding commutes with powers of two, unless the result is subnormal
        smallest = reduce(lambda a, b: a.intrinsic("umin", b), scales).to("i16")
        least = _bf16(2.0**-6 / NARROWING_GAIN / codec.E2M1[1])
        is_normal = (_scale_bits(smallest, fmt) >= least).reduce("and")
        with code.when(is_normal):
            yield [e2m1_decoder(packing, each) for each in scales]
        with code.when(is_normal.equals(0)):
            floats = [_float_decoder(packing, each) for each in scales]
            yield [partial(_paired, each) for each in floats] if pairs else floats
    elif fmt.bits == 4:
        yield [e2m1_decoder(packing, each) for each in scales]
    elif not pairs:
        yield [_float_decoder(packing, each) for each in scales]
    elif fmt.quantized:
        less = (s if s is None else _ONE - _scale_bits(_twice(s), fmt) for s in scales)
        yield [partial(_e4m3_pairs, each) for each in less]
    else:
        yield [lambda words, _: [words]] * len(scales)


def gain(code: Code, fmt: Format) -> float:
    """Decoded weights are this many times their value. With more, `_e2m1_bytes` would overflow."""
    if code.machine.wide or fmt.bits != 4:
        return 1.0
    return 2.0**-12 if fmt.scale == "e4m3" else 2.0**-3


def _scale_bits(stored: Value, fmt: Format) -> Value:
    """Those of bf16. Half of a scale has no negative exponent either."""
    return stored.at_least(1) << 7 if fmt.scale == "e8m0" else (stored << 4) + SMALLEST_SCALE_BITS


def _float_scale_bits(stored: Value, fmt: Format) -> Value:
    return _scale_bits(stored.to("i32"), fmt) << 16


def _twice(stored: Value) -> Value:
    """Bytes, each in both int16s of its lane."""
    # Every 16 bytes of the result are chosen from a copy of all, which takes one instruction.
    copies = stored.shuffle([*range(LANES)] * 4)
    order = stored.code.constant([0x80 if at % 2 else at // 4 for at in range(4 * LANES)], "i8")
    return stored.code.intrinsic("x86.avx512.pshuf.b.512", copies, copies, order).view("i16")


def _float_decoder(packing: Lanes, stored: Value | None) -> Decoder:
    fmt = packing.format
    scales = None if stored is None else _float_scale_bits(stored, fmt).view("float")

    def column(codes: Value) -> Value:
        values = codec.from_e2m1(codes) if fmt.bits == 4 else codec.from_e4m3(codes)
        values = values if scales is None else values * scales
        if packing.narrows:
            values = codec.round_to_code(values, 8, 1 / NARROWING_GAIN) * gain(codes.code, fmt)
        return values.view("i32")

    if not fmt.quantized:
        return lambda words, _: [words << 16, words & 0xFFFF0000]
    return lambda words, pair: [column(words >> half + fmt.bits * pair) for half in (0, 16)]


def _e2m1_float_decoder(packing: Lanes, stored: Value) -> Decoder:
    code, scales = stored.code, _float_scale_bits(stored, packing.format)
    if packing.narrows:
        # Only 1.5 times a mantissa of 9/8 or 13/8 rounds up. With 1/16 more, cutting off does that.
        scales = (scales | 1 << 19).where((scales & 3 << 20).equals(1 << 20), scales)
    if not code.machine.wide:
        scales += int(math.log2(gain(code, packing.format) / _BYTE_UNIT)) << 23
        offsets = scales.view("float") * (-24 * _BYTE_UNIT)
    factors = scales.view("float")

    def column(words: Value, nibble: int) -> Value:
        if code.machine.wide:
            values = codec.from_e2m1(words >> 4 * nibble) * factors
        else:
            values = _e2m1_bytes(words, nibble).fma(factors, offsets)
        return values.view("i32") & 0xFFF00000 if packing.narrows else values.view("i32")

    return lambda words, pair: [column(words, pair), column(words, pair + 4)]


def _e2m1_bytes(words: Value, nibble: int) -> Value:
    """(24 + code) * `_BYTE_UNIT`: a normal float32, of which only one byte is not zero.

    AVX2 looks up 32 bytes at once, but only 8 words. LLVM shares a look-up among its four nibbles.
    """
    code, size = words.code, 4 * LANES
    entries = [_bf16((24 + sign * size) * _BYTE_UNIT) for sign in (1, -1) for size in codec.E2M1]
    table = code.constant(entries * 2, "i8")
    indices = (words >> nibble % 2 * 4 & 0x0F0F0F0F).view("i8")
    low, high = (
        code.intrinsic("x86.avx2.pshuf.b", table, table, indices.shuffle(range(first, first + 32)))
        for first in (0, 32)
    )
    order = [at - 2 + nibble // 2 if at % 4 == 2 else size for at in range(size)]
    return low.shuffle(range(size), high).shuffle(order, indices.like(0)).view("float")


def _paired(floats: Decoder, words: Value, pair: int) -> list[Value]:
    even, odd = floats(words, pair)
    return [even >> 16 | odd]


def _e2m1_decoder(packing: Lanes, stored: Value) -> Decoder:
    scales, further = _scale_bits(twice := _twice(stored), packing.format) - _ABOVE_SCALES, None
    if packing.format.scale == "e4m3":  # what 1.5 adds to the bits depends on the mantissa
        before = [_bf16(1 + eighths / 8) for eighths in range(8)]
        after = [_bf16(1.5 * (1 + eighths / 8)) for eighths in range(8)]
        if packing.narrows:
            after = [16 * round(bits / 16) for bits in after]
        steps = [new - old - _HALF_MORE for old, new in zip(before, after, strict=True)]
        further = scales + _look_up(steps, twice)
    return partial(_e2m1_pairs, scales, further)


def _bf16(value: float) -> int:
    return codec.float_bits(value) >> 16


def _look_up(table: list[int], indices: Value) -> Value:
    """It is repeated to 32 entries, so an index's higher bits do not count."""
    entries = indices.code.constant(table * (32 // len(table)), "i16")
    return indices.code.intrinsic("x86.avx512.permvar.hi.512", entries, entries, indices)


def _e2m1_pairs(scales: Value, further: Value | None, words: Value, pair: int) -> list[Value]:
    """A code is a power of two, or 1.5 times one. Adding its exponent to the bits of the scale, or
    of 1.5 times the scale, multiplies them. Those bits come less `_ABOVE_SCALES`, and so negative:
    a zero code is the lowest int16, at which the sum saturates, and that is -0."""
    sizes = [_bf16(size) - _ONE + _ABOVE_SCALES for size in codec.E2M1[1:]]
    table = [_SIGN, *sizes, _SIGN, *(_SIGN | size for size in sizes)]
    codes = _look_up(table, (words >> 4 * pair).view("i16"))
    if further is not None:
        scales = scales.where((codes & _HALF_MORE).equals(0), further)
    return [codes.intrinsic("sadd.sat", scales).view("i32")]


def _e4m3_pairs(less: Value | None, words: Value, pair: int) -> list[Value]:
    """`less` is what a scale, a power of two up to 1, takes from an exponent."""
    halves = words.view("i16")
    codes, signs = (halves >> 8, halves) if pair else (halves, halves << 8)
    subnormal = _look_up([_bf16(steps * 2.0**-9) for steps in range(8)], codes)
    normal = (codes << 4 & 0x07F0) + _bf16(2.0**-7)
    sizes = subnormal.where((codes & 0x78).equals(0), normal)
    if less is not None:
        sizes = sizes.intrinsic("usub.sat", less)
    return [(sizes | signs & _SIGN).view("i32")]
