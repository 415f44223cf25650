"""Run-time values in kernels. Each Python operator emits one LLVM instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from llvmlite import ir

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
STORAGE_TYPES = {
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,  # converted by integer arithmetic, which every target has
    torch.int64: I64,
    torch.int32: I32,
    torch.int16: I16,
    torch.int8: I8,
    torch.uint8: I8,
}


def get_vector_type(element: ir.Type, lanes: int) -> ir.Type:
    """Return `element`, or a vector type of any length, which LLVM splits across registers."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _define_arithmetic(
    int_opcode: str, float_opcode: str = "", swap: bool = False
) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.broadcast_with(other)[:: -1 if swap else 1]
        emit = getattr(self.builder, float_opcode if self.is_float else int_opcode)
        return Value(self.builder, emit(a.ir, b.ir))

    return operator


def _define_comparison(predicate: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = self.broadcast_with(other)
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(predicate, a.ir, b.ir))

    return operator


class Value:
    """A run-time scalar or vector. Scalars broadcast; `//` rounds towards zero."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 1)
        self.element: ir.Type = getattr(value.type, "element", value.type)
        self.is_float = self.element in (F16, F32)

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__, __rsub__ = (
        _define_arithmetic("sub", "fsub"),
        _define_arithmetic("sub", "fsub", swap=True),
    )
    __truediv__, __rtruediv__ = (
        _define_arithmetic("", "fdiv"),
        _define_arithmetic("", "fdiv", swap=True),
    )
    __floordiv__, __mod__ = _define_arithmetic("sdiv"), _define_arithmetic("srem")
    __and__, __or__, __xor__ = (
        _define_arithmetic("and_"),
        _define_arithmetic("or_"),
        _define_arithmetic("xor"),
    )
    __lshift__, __rshift__ = _define_arithmetic("shl"), _define_arithmetic("lshr")
    shift_signed = _define_arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_define_comparison, ("<", "<=", ">", ">="))
    equals, not_equals = _define_comparison("=="), _define_comparison("!=")

    def __neg__(self) -> Value:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError(
            "a Value has no truth value at compile time; use Emitter.if_then or Value.select"
        )

    def broadcast_with(self, *others: Operand) -> list[Value]:
        """Return this value and `others`, converted to `Value`s with the same lane count."""
        values = [self] + [
            other if isinstance(other, Value) else Value(self.builder, self.element(other))
            for other in others
        ]
        lanes = max(value.lanes for value in values)
        return [value.broadcast(lanes) for value in values]

    def broadcast(self, lanes: int) -> Value:
        return self if lanes in (1, self.lanes) else self.shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return the lanes at `indices` in the concatenation of this value and `other`."""
        first = self.ir
        if self.lanes == 1:
            first = self.builder.insert_element(ir.VectorType(self.element, 1)(None), first, I32(0))
        mask = ir.VectorType(I32, len(indices))(list(indices))
        second = first if other is None else other.ir
        return Value(self.builder, self.builder.shuffle_vector(first, second, mask))

    def __getitem__(self, index: int | slice) -> Value:
        if isinstance(index, slice):
            return self.shuffle(range(self.lanes)[index])
        return Value(self.builder, self.builder.extract_element(self.ir, I32(index)))

    def select(self, if_true: Value, if_false: Operand) -> Value:
        """Return `if_true` in the lanes where this condition is true, else `if_false`."""
        if_true, if_false = if_true.broadcast(max(self.lanes, if_true.lanes)).broadcast_with(
            if_false
        )
        return Value(self.builder, self.builder.select(self.ir, if_true.ir, if_false.ir))

    def max(self, other: Operand) -> Value:
        """Return the elementwise maximum. A NaN in this value propagates."""
        a, b = self.broadcast_with(other)
        return (b > a).select(b, a)

    def min(self, other: Operand) -> Value:
        a, b = self.broadcast_with(other)
        return (b < a).select(b, a)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a power-of-two number of lanes to a scalar, pairwise."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else combine(self[0], self[1])
        return combine(self[: self.lanes // 2], self[self.lanes // 2 :]).reduce(combine)

    def sum(self) -> Value:
        return self.reduce(Value.__add__)

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert to the type `element`. Float-to-integer conversion truncates."""
        if element == self.element:
            return self
        if self.is_float:
            opcode = "fpext" if element == F32 else "fptrunc" if element == F16 else "fptosi"
        elif element == F32:
            opcode = "sitofp"
        else:
            opcode = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return Value(
            self.builder,
            getattr(self.builder, opcode)(self.ir, get_vector_type(element, self.lanes)),
        )

    def view(self, element: ir.Type) -> Value:
        """Reinterpret the bits as lanes of the type `element`."""
        lanes = self.lanes * _get_bit_width(self.element) // _get_bit_width(element)
        return Value(self.builder, self.builder.bitcast(self.ir, get_vector_type(element, lanes)))


Operand = Value | int | float


def concatenate(parts: Sequence[Value]) -> Value:
    """Concatenate a power-of-two number of vectors of equal length."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def _get_bit_width(element: ir.Type) -> int:
    return 32 if element == F32 else 16 if element == F16 else element.width


class Pointer:
    """An address with a dtype. Offsets count elements, and floats load as float32."""

    def __init__(self, builder: ir.IRBuilder, address: ir.Value, dtype: torch.dtype) -> None:
        self.builder, self.dtype = builder, dtype
        self.ir = builder.bitcast(address, STORAGE_TYPES[dtype].as_pointer())

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.builder, self.builder.gep(self.ir, [index]), self.dtype)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.builder, self.ir, dtype)

    def where(self, condition: Value, other: Pointer) -> Pointer:
        """Return this pointer if `condition` is true, else `other`."""
        return Pointer(
            self.builder, self.builder.select(condition.ir, self.ir, other.ir), self.dtype
        )

    def load(self, lanes: int = 1) -> Value:
        value_type = get_vector_type(STORAGE_TYPES[self.dtype], lanes)
        address = self.builder.bitcast(self.ir, value_type.as_pointer())
        value = Value(self.builder, self.builder.load(address, align=1))
        if self.dtype == torch.bfloat16:
            return (value.to(I32, signed=False) << 16).view(F32)
        return value.to(F32) if value.is_float else value

    def load_half(self, lanes: int, half: int) -> Value:
        """Load the first (`half=0`) or second (`half=1`) half of the next `2 * lanes` values.

        For bfloat16, load the even or the odd values instead, which widen in one instruction.
        """
        if self.dtype != torch.bfloat16:
            return (self + half * lanes).load(lanes)
        pairs = self.view(torch.int32).load(lanes)
        return (pairs & -0x10000 if half else pairs << 16).view(F32)

    def join_halves(self, first: Value, second: Value) -> Value:
        """Restore memory order to two vectors that have the lane order of `load_half`."""
        indices = range(2 * first.lanes)
        interleaved = [i // 2 + i % 2 * first.lanes for i in indices]
        return first.shuffle(interleaved if self.dtype == torch.bfloat16 else indices, second)

    def store(self, value: Value) -> None:
        if self.dtype == torch.bfloat16:  # round to nearest even, as torch does
            bits = value.view(I32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            value = value.equals(value).select(rounded, 0x7FC0)
        value = value.to(STORAGE_TYPES[self.dtype])
        address = self.builder.bitcast(self.ir, value.ir.type.as_pointer())
        self.builder.store(value.ir, address, align=1)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Value) -> None:
        (self + index).store(value)


class Variable:
    """A mutable value, for use across loop iterations. LLVM promotes it to registers."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)
