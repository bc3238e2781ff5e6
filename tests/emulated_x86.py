"""Runs the kernels for AVX-512 and AMX on a CPU with AVX2, so that every x86 machine tests them.

LLVM splits wide vectors by itself. The instructions that the kernels ask for by name get stand-ins
here, after their descriptions in Intel's manual.
"""

import re

import torch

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


class _Amx:
    """The registers lie on the kernel's stack. What a CPU would refuse ends the process."""

    def __init__(self, code):
        self.code, self.lines = code, code.array(8, torch.uint8)
        self.registers = code.array(8 * 16 * 16, torch.int32)

    def require(self, condition):
        with self.code.when(condition.equals(0)):
            self.code.perform("trap")

    def each_line(self, register):
        self.require(self.lines[register] > 0)
        for line in self.code.range(0, self.lines[register].to("i64")):
            yield line, self.registers + (register * 16 + line) * 16

    def ldtilecfg(self, layout):
        """Only whole lines, in all eight registers."""
        for at, byte in enumerate([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[None] * 8, *[0] * 8]):
            self.require(layout[at] <= 16 if byte is None else layout[at].equals(byte))
        self.lines.store((layout + 48).load(8))

    def tilerelease(self):
        self.lines.store(self.code.constant([0] * 8, "i8"))

    def tilezero(self, register):
        for _, own in self.each_line(register):
            own.store(self.code.constant([0] * 16, "i32"))

    def tileloadd64(self, register, start, stride):
        for line, own in self.each_line(register):
            own.store((start.view(torch.uint8) + line * stride).view(torch.int32).load(16))

    def tilestored64(self, register, start, stride):
        for line, own in self.each_line(register):
            (start.view(torch.uint8) + line * stride).view(torch.int32).store(own.load(16))

    def tdpbf16ps(self, sums, left, right):
        """The even and the odd columns are summed apart."""
        from epmoe.kernels.cpu.native.ir import Variable

        assert len({sums, left, right}) == 3
        self.require(self.lines[sums].equals(self.lines[left]) & self.lines[right].equals(16))
        for line, own in self.each_line(sums):
            halves = [Variable(self.code.real(0, 16)) for _ in range(2)]
            for pair, weights in self.each_line(right):
                words = weights.load(16), (self.registers + (left * 16 + line) * 16 + pair).load()
                for half, shift in zip(halves, (16, 0), strict=True):
                    a, b = ((each << shift & 0xFFFF0000).view("float") for each in words)
                    half.set(a.fma(b, half.get()))
            total = own.load(16).view("float") + (halves[0].get() + halves[1].get())
            own.store(total.view("i32"))


def emulated(monkeypatch, wanted):
    """That instruction set, as one that this CPU has."""
    from epmoe.kernels.cpu.native.ir import Code

    def define(found):
        return f"define {found[1]} @emulated.{found[2]}{_FUNCTIONS[found[2]]}"

    def text(code, original=Code.__str__):
        defined = re.sub(r"declare (.*) @llvm\.x86\.(avx512[\w.]*).*", define, original(code))
        return defined.replace("@llvm.x86.avx512", "@emulated.avx512")

    def perform(code, name, *arguments, original=Code.perform):
        if name == "x86.ldtilecfg":
            code.amx = _Amx(code)
        if not name.startswith("x86.") or name.startswith("x86.sse."):
            return original(code, name, *arguments)
        getattr(code.amx, name.removeprefix("x86."))(*arguments)

    monkeypatch.setattr(Code, "__str__", text)
    monkeypatch.setattr(Code, "perform", perform)
    return wanted._replace(features=cpu.INSTRUCTION_SETS[-1].features)
