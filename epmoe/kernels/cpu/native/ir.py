"""Writing a function in LLVM's IR with Python's operators.

An operation on a `Value` appends an instruction to its `Code`. Python's own loops and branches
therefore unroll and specialize, while `Code.range` and `Code.when` act at run time. Integers are
signed, and products and sums are never contracted.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

import torch

from epmoe.kernels.cpu import InstructionSet

LANES = 16  # of every vector; without AVX-512, LLVM gives one two registers

Operand: TypeAlias = "Value | int | float"

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32}
_KINDS = {
    torch.bool: "i8",
    torch.uint8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "i16",
    torch.float16: "half",
    torch.float32: "float",
}


def _type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(number: float, kind: str) -> str:
    if kind == "float":  # written as the double of the same value
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    assert isinstance(number, int)
    return str(number - 2 ** _BITS[kind] if number >= 2 ** (_BITS[kind] - 1) else number)


def _operator(integer: str, floating: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = self.matched(other)
        name = floating if a.kind == "float" else integer
        return a.code.emit(f"{name} {a}, {b.name}", "i1" if "cmp" in name else a.kind, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. Where the two meet, the number is repeated."""

    code: "Code"
    name: str
    kind: str
    lanes: int = 1

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")  # of numbers that are not negative, like the next
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")  # fills with zeros
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use Code.when or where")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return _type(self.kind, self.lanes)

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return self.code.constant([other] * self.lanes, self.kind)
        return other.spread(max(self.lanes, other.lanes))

    def matched(self, other: Operand) -> tuple["Value", "Value"]:
        other = self.like(other)
        return other.like(self), other

    def spread(self, lanes: int = LANES) -> "Value":
        if self.lanes == lanes:
            return self
        text = f"insertelement {_type(self.kind, lanes)} poison, {self}, i32 0"
        return self.code.emit(text, self.kind, lanes).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Chosen from this vector's lanes, followed by those of the other."""
        second, order = self if other is None else other, self.code.constant(lanes, "i32")
        return self.code.emit(f"shufflevector {self}, {second}, {order}", self.kind, len(lanes))

    def to(self, kind: str, signed: bool = False) -> "Value":
        """Between integers, or between floats."""
        if kind == self.kind:
            return self
        widen, narrow = ("sext" if signed else "zext", "trunc")
        if not kind.startswith("i"):
            widen, narrow = "fpext", "fptrunc"
        name = widen if _BITS[kind] > _BITS[self.kind] else narrow
        return self.code.emit(f"{name} {self} to {_type(kind, self.lanes)}", kind, self.lanes)

    def view(self, kind: str) -> "Value":
        lanes = self.lanes * _BITS[self.kind] // _BITS[kind]
        return self.code.emit(f"bitcast {self} to {_type(kind, lanes)}", kind, lanes)

    def where(self, condition: "Value", other: Operand) -> "Value":
        a, b = self.matched(other)
        return self.code.emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)

    def at_least(self, bound: Operand) -> "Value":
        """NaN stays, as in the next."""
        return self.like(bound).where(self < bound, self)

    def at_most(self, bound: Operand) -> "Value":
        return self.like(bound).where(self > bound, self)

    def fma(self, factor: Operand, term: Operand) -> "Value":
        return self.intrinsic("fma", factor, term)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """One of LLVM's that works on any type, and gives that type."""
        return self.code.intrinsic(f"{name}.{self._suffix}", self, self, *map(self.like, others))

    def reduce(self, name: str, *start: "Value") -> "Value":
        result = Value(self.code, "", self.kind)
        return self.code.intrinsic(f"vector.reduce.{name}.{self._suffix}", result, *start, self)

    @property
    def _suffix(self) -> str:
        return f"v{self.lanes}" * (self.lanes > 1) + self.kind.replace("float", "f32")


@dataclass(frozen=True)
class Pointer:
    """To elements of `dtype`, at any alignment. bf16 is loaded and stored as its bits."""

    code: "Code"
    name: str
    dtype: torch.dtype

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset if isinstance(offset, Value) else self.code.constant([offset], "i64")
        text = f"getelementptr {_KINDS[self.dtype]}, ptr {self.name}, {index}"
        return Pointer(self.code, self.code.emit(text, "ptr").name, self.dtype)

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.code, self.name, dtype)

    def load(self, lanes: int = 1) -> Value:
        kind = _KINDS[self.dtype]
        return self.code.emit(f"load {_type(kind, lanes)}, ptr {self.name}, align 1", kind, lanes)

    def store(self, value: Operand) -> None:
        if not isinstance(value, Value):
            value = self.code.constant([value], _KINDS[self.dtype])
        assert value.kind == _KINDS[self.dtype]
        self.code.write(f"store {value}, ptr {self.name}, align 1")

    def __getitem__(self, index: Value | int) -> Value:
        """Indices come as int64."""
        value = (self + index).load()
        return value.to("i64", signed=True) if self.dtype == torch.int32 else value

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(value.to(_KINDS[self.dtype]) if isinstance(value, Value) else value)

    def fetch_add(self, amount: Operand) -> Value:
        """Of an int64, atomically. It orders nothing."""
        amount = self.code.integer(amount)
        return self.code.emit(f"atomicrmw add ptr {self.name}, {amount} monotonic", "i64")

    def prefetch(self) -> None:
        """It cannot fault, so it may lie past the end of a tensor."""
        self.code.perform("prefetch.p0", self, *(self.code.constant([n], "i32") for n in (0, 3, 1)))

    @property
    def address(self) -> Value:
        return self.code.emit(f"ptrtoint ptr {self.name} to i64", "i64")


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, first: Value) -> None:
        self._like, self._place = first, first.code.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        like = self._like
        return like.code.emit(f"load {like.type}, ptr {self._place}", like.kind, like.lanes)

    def set(self, value: Operand) -> None:
        self._like.code.write(f"store {self._like.like(value)}, ptr {self._place}")


class Code:
    """The function `void kernel(int64 *words)`."""

    def __init__(self, machine: InstructionSet) -> None:
        self.machine, self.words = machine, Pointer(self, "%words", torch.int64)
        self._numbers = count()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}

    def __str__(self) -> str:
        head = 'define void @kernel(ptr %words) nounwind "min-legal-vector-width"="512" {'
        return "\n".join([*self._declared, head, *self._stack, *self._lines, "ret void", "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.write(f"{name} = {instruction}")
        return Value(self, name, kind, lanes)

    def declare(self, signature: str) -> None:
        self._declared[f"declare {signature}"] = None

    def intrinsic(self, name: str, like: Value, *arguments: Value) -> Value:
        function = f"{like.type} @llvm.{name}"
        self.declare(f"{function}({', '.join(each.type for each in arguments)})")
        return self.emit(
            f"call {function}({', '.join(map(str, arguments))})", like.kind, like.lanes
        )

    def perform(self, name: str, *arguments: Value | Pointer | int) -> None:
        """An intrinsic that gives nothing. An int is a byte of the instruction."""
        given = [str(self.constant([x], "i8") if isinstance(x, int) else x) for x in arguments]
        self.declare(f"void @llvm.{name}({', '.join(each.split()[0] for each in given)})")
        self.write(f"call void @llvm.{name}({', '.join(given)})")

    def constant(self, numbers: Sequence[float], kind: str) -> Value:
        if len(numbers) == 1:
            return Value(self, _literal(numbers[0], kind), kind)
        if len(set(numbers)) == 1:
            return Value(self, f"splat ({kind} {_literal(numbers[0], kind)})", kind, len(numbers))
        elements = ", ".join(f"{kind} {_literal(number, kind)}" for number in numbers)
        return Value(self, f"<{elements}>", kind, len(numbers))

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant([number], "i64")

    def real(self, number: float, lanes: int = 1) -> Value:
        return self.constant([number] * lanes, "float")

    def pointer(self, address: Value, dtype: torch.dtype) -> Pointer:
        return Pointer(self, self.emit(f"inttoptr {address} to ptr", "ptr").name, dtype)

    def allocate(self, type: str) -> str:
        name = f"%s{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {type}, align 64")
        return name

    def array(self, size: int, dtype: torch.dtype) -> Pointer:
        """On the stack."""
        return Pointer(self, self.allocate(f"[{size} x {_KINDS[dtype]}]"), dtype)

    def call(self, address: Value, *arguments: Value | Pointer) -> None:
        """Another kernel, with these pointers and int64s."""
        words = self.array(len(arguments), torch.int64)
        for at, each in enumerate(arguments):
            words[at] = each.address if isinstance(each, Pointer) else each
        self.write(f"call void {self.pointer(address, torch.uint8).name}(ptr {words.name})")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self.write(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.write(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """While the condition holds."""
        with self.when(condition()):
            label = f"b{next(self._numbers)}"
            self.write(f"br label %{label}\n{label}:")
            yield
            self.write(f"br {condition()}, label %{label}, label %{label}.end\n{label}.end:")

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Yields once: the body of Python's loop becomes that of the kernel's."""
        counter = Variable(self.integer(start))
        with self.repeat(lambda: counter.get() < stop):
            yield (index := counter.get())
            counter.set(index + step)
