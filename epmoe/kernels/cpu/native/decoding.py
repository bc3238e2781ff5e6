"""Stored weights, to the vectors that the main loop multiplies: each code times its block scale.

That product is exact in bf16. So where the CPU multiplies pairs of bf16, it is made from bits, 32
at a time. Elsewhere it is a product of float32.
"""

from collections.abc import Callable
from functools import partial

from epmoe.formats import Format
from epmoe.kernels.cpu.native import codec
from epmoe.kernels.cpu.native.ir import LANES, Code, Value

# From a vector of words and the number of a pair of columns in them, to those two columns: one
# vector of pairs, or two of float32. All are typed as int32.
Decoder = Callable[[Value, int], list[Value]]

# The bits of bf16:
_ONE, _HALF_MORE, _SIGN = 0x3F80, 0x0040, 0x8000
_ABOVE_SCALES = 0x4800


def decoder(code: Code, fmt: Format, scales: Value | None) -> Decoder:
    """`scales` are the float32 block scales of the vector's rows."""
    if not code.machine.pairs:
        return partial(_floats, fmt, scales)
    if not fmt.quantized:
        return lambda words, _: [words]
    if fmt.bits == 8:
        return partial(_e4m3_pairs, None if scales is None else _ONE - _twice(scales))
    assert scales is not None
    scales = scales.at_least(2.0**-126)  # so that half of it has no negative exponent
    further = None if fmt.scale == "e8m0" else _twice(1.5 * scales) - (_HALF_MORE + _ABOVE_SCALES)
    return partial(_e2m1_pairs, _twice(scales) - _ABOVE_SCALES, further)


def _floats(fmt: Format, scales: Value | None, words: Value, pair: int) -> list[Value]:
    if not fmt.quantized:
        return [words << 16, words & 0xFFFF0000]
    decode = codec.from_e2m1 if fmt.bits == 4 else codec.from_e4m3
    columns = [decode(words >> half + fmt.bits * pair) for half in (0, 16)]
    return [(each if scales is None else each * scales).view("i32") for each in columns]


def _twice(values: Value) -> Value:
    """Float32 that bf16 holds, in both halves of their lanes."""
    return values.view("i16").shuffle([lane | 1 for lane in range(2 * LANES)])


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
    codes = _look_up(
        [_SIGN, *sizes, _SIGN, *(_SIGN | s for s in sizes)], (words >> 4 * pair).view("i16")
    )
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
