"""All inline PTX, and the operations that Triton's interpreter needs written another way."""

import time
from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_host_clock: Any = time.monotonic_ns if INTERPRETED else None  # the compiler would refuse it


@triton.jit
def wait_for_previous_kernel() -> None:
    """Returns when the previous kernel of the stream has ended and its stores are visible."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def release_next_kernel() -> None:
    """Lets the next kernel of the stream start, and run up to its own wait."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def follow_previous_kernel() -> None:
    """Wait, then release. So a kernel may read early what was written two kernels before it."""
    wait_for_previous_kernel()
    release_next_kernel()


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Start moving `size` bytes (a positive multiple of 16) from each pointer into L2. Hopper."""
    tl.inline_asm_elementwise(
        """{ .reg .pred live; setp.gt.s32 live, $2, 0;
        @live cp.async.bulk.prefetch.L2.global [$1], $2; } // $0""",
        "=r,l,r",
        [pointer, size],
        tl.int32,
        False,
        1,
    )


@triton.jit
def store_release(pointer: tl.tensor, value: tl.tensor) -> None:
    """Store int64 words. Whoever acquires one, on any GPU, sees this thread's earlier stores."""
    if INTERPRETED:
        tl.atomic_xchg(pointer, value, sem="release", scope="sys")
    else:
        tl.inline_asm_elementwise(
            "st.release.sys.global.b64 [$1], $2; // $0",
            "=r,l,l,~{memory}",
            [pointer, value],
            tl.int32,
            False,
            1,
        )


@triton.jit
def load_acquire(pointer: tl.tensor) -> tl.tensor:
    """Load int64 words that `store_release` wrote."""
    if INTERPRETED:
        return tl.atomic_add(pointer, 0, sem="acquire", scope="sys")
    else:
        return tl.inline_asm_elementwise(
            "ld.acquire.sys.global.b64 $0, [$1];", "=l,l,~{memory}", [pointer], tl.int64, False, 1
        )


@triton.jit
def nanoseconds() -> tl.tensor:
    if INTERPRETED:
        return tl.full((), _host_clock(), tl.int64)
    else:
        return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to `dtype`, ties to even. The interpreter's own cast to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To float32. The interpreter's own cast from bf16 is slow and mishandles subnormals."""
    if INTERPRETED and value.dtype == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits.to(tl.float32, bitcast=True)
    else:
        return value.to(tl.float32)


@triton.constexpr_function
def holds_bytes(pointer: Any) -> bool:
    """For the type of a pointer."""
    return bool(pointer.element_ty == tl.uint8)


@triton.constexpr_function
def has_e4m3() -> bool:
    """Ampere lacks the type, and the interpreter's casts to it are wrong."""
    return not INTERPRETED and cuda_capability_geq(8, 9)


@triton.jit
def e4m3_bytes(values: tl.tensor) -> tl.tensor:
    """Float32 to E4M3 in one rounding, where `has_e4m3`."""
    return tl.inline_asm_elementwise(
        """{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }""",
        "=r,f,f,f,f",
        [values],
        tl.uint8,
        True,
        4,
    )


@triton.jit
def from_e4m3(data: tl.tensor) -> tl.tensor:
    """Bytes to fp16."""
    if has_e4m3():
        return data.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # in the low end of fp16's exponent, the bits stand for the value times 2^-8
        bits = data.to(tl.int16) << 8 >> 1 & ~0x4000
        bits = tl.where(data & 0x7F == 0x7F, 0x7E00, bits).to(tl.int16)
        return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores, for bf16 or for the bytes of E4M3."""
    if a.dtype == tl.uint8:
        if has_e4m3():
            a, b = a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True)
        else:
            a, b = from_e4m3(a), from_e4m3(b)
    if INTERPRETED:  # it multiplies the bits of bf16 as integers
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(values: tl.tensor) -> tl.tensor:
    """The largest magnitude along the last axis, or NaN if there is one."""
    if INTERPRETED:  # it runs other reductions value by value. As an integer, NaN is largest
        bits = tl.abs(values).to(tl.int32, bitcast=True)
        return tl.max(bits, len(values.shape) - 1).to(tl.float32, bitcast=True)
    else:
        return tl.reduce(tl.abs(values), len(values.shape) - 1, _larger)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """To 1 ulp, and 0 where it would be subnormal."""
    if INTERPRETED:
        return 1.0 / value
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, True, 1
        )


@triton.jit
def divide(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The rounded quotient, in three instructions a value when many share one divisor."""
    if INTERPRETED:  # its fma rounds twice
        return value / divisor
    else:
        inverse = reciprocal(divisor)
        estimate = value * inverse
        return tl.fma(tl.fma(estimate, divisor * -1.0, value), inverse, estimate)


@triton.jit
def clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """To the range from -limit to limit, in one instruction where there is one."""
    if not INTERPRETED and cuda_capability_geq(8, 6):
        return tl.inline_asm_elementwise(
            "min.xorsign.abs.f32 $0, $1, $2;", "=f,f,f", [value, limit], tl.float32, True, 1
        )
    else:
        return tl.maximum(tl.minimum(value, limit), -limit)


@triton.jit
def spread_bytes(pair: tl.tensor) -> tl.tensor:
    """int16 0xAABB to int32 0x00AA00BB."""
    if INTERPRETED:
        wide = pair.to(tl.int32)
        return (wide & 0xFF) | (wide & 0xFF00) << 8
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $2, 0, 0x4140; prmt.b32 $1, $2, 0, 0x4342;",
            "=&r,=r,r",
            [pair],
            tl.int32,
            True,
            2,
        )


@triton.jit
def halves(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high bf16 of an int32."""
    if INTERPRETED:
        low, high = word.to(tl.int16), (word >> 16).to(tl.int16)
        return low.to(tl.bfloat16, bitcast=True), high.to(tl.bfloat16, bitcast=True)
    else:
        return tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (tl.bfloat16, tl.bfloat16), True, 1
        )


@triton.jit
def scale_pair(word: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Both bf16 of an int32 times a bf16 factor, on a new last axis."""
    if INTERPRETED:
        low, high = halves(word)
        scaled = tl.join(widen(low) * widen(factor), widen(high) * widen(factor))
        return narrow(scaled, tl.bfloat16)
    else:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 both, zero; mov.b32 both, {$3, $3}; mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 both, $2, both, zero; mov.b32 {$0, $1}, both; }""",
            "=h,=h,r,h",
            [word, factor],
            (tl.bfloat16, tl.bfloat16),
            True,
            1,
        )
        return tl.join(low, high)


@triton.jit
def advance(address: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """An addition that the compiler leaves alone, so each address keeps its own registers."""
    return tl.inline_asm_elementwise(
        "add.s64 $0, $1, $2;", "=l,l,l", [address, tl.cast(BYTES, tl.int64)], tl.int64, True, 1
    )


@triton.jit
def e2m1_pair(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """The byte of two E2M1 values, given as float32."""
    # Scaled so that the narrow exponent is the low end of a wide one, the bits can be cut out.
    if INTERPRETED:
        low = (even * 2.0**-126).to(tl.uint32, bitcast=True)
        both = (odd * 2.0**-126).to(tl.uint32, bitcast=True) + (low >> 4)
        return ((both >> 18 & 0x77) | (both >> 24 & 0x88)).to(tl.uint8)
    else:  # four bytes at a time, from the high bytes of fp16: s000eem0
        return tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, c, d, tiny; mov.b32 tiny, 0x04000400;
            cvt.rn.f16x2.f32 a, $2, $1; cvt.rn.f16x2.f32 b, $4, $3;
            cvt.rn.f16x2.f32 c, $6, $5; cvt.rn.f16x2.f32 d, $8, $7;
            mul.f16x2 a, a, tiny; mul.f16x2 b, b, tiny; mul.f16x2 c, c, tiny; mul.f16x2 d, d, tiny;
            prmt.b32 a, a, b, 0x7531; prmt.b32 c, c, d, 0x7531;
            shr.u32 b, a, 1; shr.u32 a, a, 4; lop3.b32 a, b, a, 0x07070707, 0xE4;
            shl.b32 d, c, 3; lop3.b32 c, d, c, 0x70707070, 0xE4;
            lop3.b32 $0, a, c, 0x0F0F0F0F, 0xE4; }""",
            "=r,f,f,f,f,f,f,f,f",
            [even, odd],
            tl.uint8,
            True,
            4,
        )


@triton.jit
def widen_row(values: tl.tensor) -> tl.tensor:
    """`widen` for neighbours that were loaded together, in fewer instructions."""
    if not INTERPRETED and values.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;",
            "=&r,=r,r",
            [values],
            tl.int32,
            True,
            2,
        ).to(tl.float32, bitcast=True)
    else:
        return widen(values)


@triton.jit
def from_e4m3_pair(pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high byte of an int16 to fp16, where `has_e4m3`."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 both; cvt.rn.f16x2.e4m3x2 both, $2; mov.b32 {$0, $1}, both; }",
        "=h,=h,h",
        [pair],
        (tl.float16, tl.float16),
        True,
        1,
    )


@triton.jit
def e2m1_table(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """E2M1's eight magnitudes times an fp16 scale over 8, as E4M3 in two int32. Likewise."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 s, a, b, c, d; .reg .b16 w, x, y, z; mov.b32 s, {$2, $2};
        mov.b32 a, 0x2C000000; mov.b32 b, 0x32003000; mov.b32 c, 0x36003400; mov.b32 d, 0x3A003800;
        mul.f16x2 a, a, s; mul.f16x2 b, b, s; mul.f16x2 c, c, s; mul.f16x2 d, d, s;
        cvt.rn.satfinite.e4m3x2.f16x2 w, a; cvt.rn.satfinite.e4m3x2.f16x2 x, b;
        cvt.rn.satfinite.e4m3x2.f16x2 y, c; cvt.rn.satfinite.e4m3x2.f16x2 z, d;
        mov.b32 $0, {w, x}; mov.b32 $1, {y, z}; }""",
        "=r,=r,h",
        [scale],
        (tl.int32, tl.int32),
        True,
        1,
    )


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two int32, by the low four nibbles of `choices`, each below 8."""
    if INTERPRETED:
        word = 0
        for i in tl.static_range(4):
            choice = choices >> 4 * i & 7
            word |= (tl.where(choice < 4, low, high) >> (choice & 3) * 8 & 0xFF) << 8 * i
        return word
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )


@triton.jit
def word_bytes(words: tl.tensor) -> tl.tensor:
    """Rows of int32 to their bytes."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def keep_order() -> None:
    """ptxas moves no instruction across this. It only counts an event that nobody reads."""
    tl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], tl.int32, False, 1)
