"""Runs the kernels for AVX-512 on a CPU with AVX2, so that every x86 machine tests all of them.

LLVM splits wide vectors by itself. The four instructions that the kernels ask for by name get
functions here, after their descriptions in Intel's manual.
"""

import re

from epmoe.kernels import cpu


def _look_up(kind, lanes, within):
    """Each index chooses among `within` neighbouring lanes. A negative byte chooses zero."""
    vector, choose = f"<{lanes} x {kind}>", "slt" if kind == "i8" else "ult"
    return f"""({vector} %table, {vector} %indices) noinline {{
    entry:
        br label %loop
    loop:
        %lane = phi {kind} [0, %entry], [%next, %loop]
        %before = phi {vector} [poison, %entry], [%after, %loop]
        %index = extractelement {vector} %indices, {kind} %lane
        %low = and {kind} %index, {within - 1}
        %high = and {kind} %lane, {-within}
        %place = or {kind} %low, %high
        %found = extractelement {vector} %table, {kind} %place
        %is_zero = icmp {choose} {kind} %index, 0
        %value = select i1 %is_zero, {kind} 0, {kind} %found
        %after = insertelement {vector} %before, {kind} %value, {kind} %lane
        %next = add {kind} %lane, 1
        %is_last = icmp eq {kind} %next, {lanes}
        br i1 %is_last, label %end, label %loop
    end:
        ret {vector} %after
    }}"""


def _dot_product():
    """The upper bf16 of each pair is added first. A product of two bf16 is exact in float32."""
    floats, words, lines = "<16 x float>", "<16 x i32>", []
    halves = ("and {} %{}, splat (i32 -65536)", "shl {} %{}, splat (i32 16)")
    for at, half in enumerate(halves):
        for name in "ab":
            lines.append(f"%{name}{at} = {half.format(words, name)}")
            lines.append(f"%{name}f{at} = bitcast {words} %{name}{at} to {floats}")
        lines.append(f"%product{at} = fmul {floats} %af{at}, %bf{at}")
        lines.append(f"%sum{at + 1} = fadd {floats} %sum{at}, %product{at}")
    head = f"({floats} %sum0, {words} %a, {words} %b) noinline {{"
    return "\n".join([head, *lines, f"ret {floats} %sum2", "}"])


_FUNCTIONS = {
    "avx512.permvar.si.512": _look_up("i32", 16, 16),
    "avx512.permvar.hi.512": _look_up("i16", 32, 32),
    "avx512.pshuf.b.512": _look_up("i8", 64, 16),
    "avx512bf16.dpbf16ps.512": _dot_product(),
}


def emulated(monkeypatch, wanted):
    """That instruction set, as one that this CPU has."""
    from epmoe.kernels.cpu.native.ir import Code

    def define(found):
        return f"define {found[1]} @emulated.{found[2]}{_FUNCTIONS[found[2]]}"

    def text(code, original=Code.__str__):
        defined = re.sub(r"declare (.*) @llvm\.x86\.(avx512[\w.]*).*", define, original(code))
        return defined.replace("@llvm.x86.avx512", "@emulated.avx512")

    monkeypatch.setattr(Code, "__str__", text)
    return wanted._replace(features=cpu.INSTRUCTION_SETS[-1].features)
