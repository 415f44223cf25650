"""Control flow and intrinsics for kernels.

A kernel is a Python function that runs once, at compile time. A `for` over a Python range unrolls;
a `for` over `Emitter.range` has its body traced once and stays a loop in the machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from llvmlite import ir

from ..hardware.host import Isa
from .values import (
    F32,
    I8,
    I32,
    I64,
    STORAGE_TYPES,
    Operand,
    Pointer,
    Value,
    Variable,
    get_vector_type,
)

CACHE_LINE = 64


class Emitter:
    """Build one function, `void name(arguments, thread_index, thread_count, claims, claim_stride)`.

    Every thread of the team calls it. `arguments` points to one 64-bit word per argument, and
    `claims[t * claim_stride]` counts the tasks claimed so far from thread t's range.
    """

    def __init__(self, name: str, isa: Isa) -> None:
        self.isa, self.lanes = isa, isa.lanes
        # False when another target's tile shapes are compiled for this host, as tests do.
        self.is_x86 = {8: "avx2", 16: "avx512bw"}.get(isa.lanes) in isa.features
        self.module = ir.Module(name)
        signature = ir.FunctionType(ir.VoidType(), [I64] * 5)
        function = ir.Function(self.module, signature, name)
        function.attributes.add("nounwind")
        entry, body = function.append_basic_block(), function.append_basic_block()
        self.builder = ir.IRBuilder(entry)  # the entry block holds only allocas
        self.builder.branch(body)
        self.builder.position_at_end(body)
        arguments, self.thread_index, self.thread_count, claims, self._claim_stride = map(
            self._wrap_value, function.args
        )
        self.argument_words = self.pointer(arguments, torch.int64)
        self._claims = self.pointer(claims, torch.int64)

    def _wrap_value(self, value: ir.Value) -> Value:
        return Value(self.builder, value)

    def constant(self, number: Operand, lanes: int = 1, element: ir.Type | None = None) -> Value:
        """Return `number` as a `Value`. `element` defaults to float32 or int64, by its type."""
        if not isinstance(number, Value):
            number = self._wrap_value(
                (element or (F32 if isinstance(number, float) else I64))(number)
            )
        return number.broadcast(lanes)

    def iota(self, lanes: int) -> Value:
        return self._wrap_value(get_vector_type(I32, lanes)(list(range(lanes))))

    def variable(self, initial: Operand, lanes: int = 1) -> Variable:
        return Variable(self.constant(initial, lanes))

    def pointer(self, address: Value, dtype: torch.dtype) -> Pointer:
        return Pointer(self.builder, self.builder.inttoptr(address.ir, I8.as_pointer()), dtype)

    def get_address(self, pointer: Pointer) -> Value:
        return self._wrap_value(self.builder.ptrtoint(pointer.ir, I64))

    def allocate_scratch(self, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """Allocate `count` uninitialized elements on this thread's stack."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(STORAGE_TYPES[dtype], count)
            memory.align = CACHE_LINE
        return Pointer(self.builder, memory, dtype)

    def if_then(self, condition: Value) -> AbstractContextManager[object]:
        return self.builder.if_then(condition.ir)

    def switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """Trace the body once per case, as a Python int; run the one that equals `value`."""
        for case in cases:
            with self.if_then(value.equals(case)):
                yield case

    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a loop that runs the body while `condition()` is true."""
        head, body, exit_block = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, exit_block)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(exit_block)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        for _ in self.while_loop(lambda: index.value < stop):
            yield index.value
            index.value += step

    def vectorized_range(self, count: Operand) -> Iterator[tuple[Value, int]]:
        """Yield (index, lanes) over `count` elements: full vectors, then the scalar remainder."""
        vector_stop = self.constant(count) // self.lanes * self.lanes
        for start, stop, lanes in (
            (self.constant(0), vector_stop, self.lanes),
            (vector_stop, count, 1),
        ):
            for index in self.range(start, stop, lanes):
                yield index, lanes

    def reduce_sum(self, count: Operand, term: Callable[[Value, int], Value]) -> Value:
        """Return the sum of `term(index, lanes)` over `count` elements."""
        sums = {lanes: self.variable(0.0, lanes) for lanes in (self.lanes, 1)}
        for index, lanes in self.vectorized_range(count):
            sums[lanes].value += term(index, lanes)
        return sums[self.lanes].value.sum() + sums[1].value

    def get_thread_range(self, count: Value) -> tuple[Value, Value]:
        """Return the start and stop of this thread's equal partition of `range(count)`."""
        return count * self.thread_index // self.thread_count, count * (
            self.thread_index + 1
        ) // self.thread_count

    def parallel_for_static(self, count: Value) -> Iterator[Value]:
        """Loop over this thread's partition of `count` small tasks, without work stealing."""
        return self.range(*self.get_thread_range(count))

    def parallel_for_dynamic(self, count: Value) -> Iterator[Value]:
        """Run each of `count` tasks on exactly one thread. A kernel has at most one such loop.

        A thread runs its own partition in order, which keeps its memory accesses sequential. It
        then steals from the threads at distances 1, 2, 4 and so on. That reaches across a
        contiguous group of slow cores, at a cost that is logarithmic in the thread count.
        """
        distance, stop = self.variable(0), (count > 0).select(self.thread_count, 0)
        for _ in self.while_loop(lambda: distance.value < stop):
            yield from self._claim_tasks(
                (self.thread_index + distance.value) % self.thread_count, count
            )
            distance.value = (distance.value * 2).max(1)

    def _claim_tasks(self, owner: Value, count: Value) -> Iterator[Value]:
        first, last = (count * thread // self.thread_count for thread in (owner, owner + 1))
        claim_counter = self._claims + owner * self._claim_stride
        task = self.variable(first + self.atomic_increment(claim_counter))
        for _ in self.while_loop(lambda: task.value < last):
            yield task.value
            task.value = first + self.atomic_increment(claim_counter)

    def atomic_increment(self, counter: Pointer) -> Value:
        """Add one to `counter` atomically, and return its previous value."""
        return self._wrap_value(self.builder.atomic_rmw("add", counter.ir, I64(1), "acq_rel"))

    def atomic_load(self, counter: Pointer) -> Value:
        return self._wrap_value(self.builder.load_atomic(counter.ir, "acquire", 8))

    def call(self, address: Value, *arguments: Operand | Pointer) -> Value:
        """Call a C function whose arguments are all passed in integer registers."""
        words = [
            self.get_address(a) if isinstance(a, Pointer) else self.constant(a) for a in arguments
        ]
        function_type = ir.FunctionType(I32, [I64] * len(words)).as_pointer()
        result = self.builder.call(
            self.builder.inttoptr(address.ir, function_type), [w.ir for w in words]
        )
        return self._wrap_value(result).to(I64)

    def call_intrinsic(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> Value:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self._wrap_value(self.builder.call(function, arguments))

    def call_math(self, name: str, first: Value, *others: Operand) -> Value:
        """Call one of LLVM's float32 intrinsics, such as sqrt, fabs or rint."""
        values = [value.ir for value in first.broadcast_with(*others)]
        suffix = f"v{values[0].type.count}f32" if hasattr(values[0].type, "count") else "f32"
        return self.call_intrinsic(f"llvm.{name}.{suffix}", values[0].type, *values)

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        return self.call_math("fma", a, b, c)

    def compiler_fence(self) -> None:
        """Stop the compiler from moving or merging loads and stores across this point."""
        self.builder.fence("seq_cst", "singlethread")

    def pin_register(self, value: Value) -> Value:
        """Return `value`, and force the compiler to have computed it by this point.

        Otherwise LLVM defers additions, keeps their operands live, and spills x86's registers.
        """
        if not self.is_x86 or value.view(I32).lanes != self.lanes:
            return value
        signature = ir.FunctionType(value.ir.type, [value.ir.type])
        return self._wrap_value(
            self.builder.asm(signature, "", "=v,0,~{memory}", [value.ir], side_effect=True)
        )

    def prefetch(self, pointer: Pointer) -> None:
        """Prefetch the cache line at `pointer`. An invalid address does not fault."""
        address = pointer.view(torch.int8).ir
        self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def transpose(
        self, source: Pointer, shape: tuple[int, int], target: Pointer, stride: Value | int
    ) -> None:
        """Transpose a contiguous matrix into rows of `target` that are `stride` elements apart.

        Both dimensions of `shape` must be multiples of `lanes`.
        """
        for row in self.range(0, shape[0], self.lanes):
            for column in self.range(0, shape[1], self.lanes):
                starts = (source + (row + i) * shape[1] + column for i in range(self.lanes))
                for i, values in enumerate(
                    _transpose_registers([start.load(self.lanes) for start in starts])
                ):
                    (target + (column + i) * stride + row).store(values)


def _transpose_registers(rows: list[Value]) -> list[Value]:
    """Transpose a square of registers, by swapping ever larger blocks across the diagonal."""
    size, rows = len(rows), list(rows)
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        low = [i - bit + size if i & bit else i for i in range(size)]
        high = [i + size if i & bit else i + bit for i in range(size)]
        for i in (i for i in range(size) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = a.shuffle(low, b), a.shuffle(high, b)
    return rows
