"""Measure the host's memory bandwidth and peak arithmetic rate, for benchmarks."""

import time

import torch

from .jit.dot import dot_bf16_pairs, select_dot_class
from .jit.emitter import CACHE_LINE, Emitter
from .jit.values import F32, I32, Pointer, Value
from .runtime.plan import Plan, allocate_float32
from .runtime.thread_pool import get_thread_count

READ_STREAM_COUNT = 4
FLOAT_ACCUMULATOR_COUNT = (
    12  # independent accumulators, enough to hide the latency of two FMA units
)
INT_ACCUMULATOR_COUNT = 4


def read_memory_kernel(e: Emitter, memory: Pointer, size: Value, sink: Pointer) -> None:
    line_floats = CACHE_LINE // 4
    length = size // (e.thread_count * READ_STREAM_COUNT * line_floats) * line_floats
    accumulators = [e.variable(0.0, line_floats) for _ in range(READ_STREAM_COUNT)]
    for index in e.range(0, length, line_floats):
        for stream, accumulator in enumerate(accumulators):
            source = memory + (e.thread_index * READ_STREAM_COUNT + stream) * length + index
            accumulator.value += source.load(line_floats)
    sink[e.thread_index] = sum(
        (accumulator.value.sum() for accumulator in accumulators), e.constant(0.0)
    )


def multiply_add_kernel(
    e: Emitter, iteration_count: Value, multiplier: Value, sink: Pointer, *, uses_bf16: bool
) -> None:
    accumulators = [
        e.variable(float(accumulator_index), e.lanes)
        for accumulator_index in range(FLOAT_ACCUMULATOR_COUNT)
    ]
    pair = multiplier.view(I32).broadcast(e.lanes)
    for _ in e.range(0, iteration_count):
        for accumulator in accumulators:
            if uses_bf16:
                accumulator.value = dot_bf16_pairs(e, accumulator.value, pair, pair)
            else:
                accumulator.value = e.fma(accumulator.value, multiplier, multiplier)
    sink[e.thread_index] = sum(
        (accumulator.value.sum() for accumulator in accumulators), e.constant(0.0)
    )


def integer_dot_kernel(
    e: Emitter, iteration_count: Value, memory: Pointer, sink: Pointer, *, bits: int
) -> None:
    """Sum groups of 32 products from L1 and scale each once: a quantized GEMM's minimum work."""
    accumulators, size = (
        [e.variable(0.0, e.lanes) for _ in range(INT_ACCUMULATOR_COUNT)],
        4 * e.lanes,
    )
    for _ in e.range(0, iteration_count):
        dots = [select_dot_class(e, bits)(e, e.constant(0, e.lanes, I32)) for _ in accumulators]
        for quad in range(8):
            weights = (memory + quad * size).load(size)
            for accumulator_index, dot in enumerate(dots, 1):
                dot.accumulate(weights, (memory + (8 * accumulator_index + quad) * size).load(size))
                dot.pin_accumulator()
            e.compiler_fence()
        for accumulator, dot in zip(accumulators, dots, strict=True):
            accumulator.value = e.fma(dot.get_sum().to(F32), 0.5, accumulator.value)
    sink[e.thread_index] = sum(
        (accumulator.value.sum() for accumulator in accumulators), e.constant(0.0)
    )


def _measure_min_seconds(plan: Plan) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        plan.run()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_memory_bandwidth(size: int = 1 << 30) -> float:
    """Return the bytes per second that all threads read from an ordinary buffer of `size` bytes."""
    plan, memory = Plan({}), torch.ones(size // 4, dtype=torch.float32)
    plan.add_kernel(
        "other", read_memory_kernel, memory, len(memory), allocate_float32(get_thread_count())
    )
    return size / _measure_min_seconds(plan)


def measure_peak_operations(bits: int | None) -> float:
    """Return operations per second on all threads.

    `bits` is None for float32, 16 for bfloat16, and 8 or 4 for integer weights.
    """
    plan, iteration_count, sink = Plan({}), 2_000_000, allocate_float32(get_thread_count())
    if bits in (None, 16):
        plan.add_kernel(
            "other", multiply_add_kernel, 8 * iteration_count, 0.5, sink, uses_bf16=bool(bits)
        )
        product_count = 8 * FLOAT_ACCUMULATOR_COUNT * (2 if bits else 1)
    else:
        plan.add_kernel(
            "other",
            integer_dot_kernel,
            iteration_count,
            torch.ones(4096, dtype=torch.int8),
            sink,
            bits=bits,
        )
        product_count = 32 * INT_ACCUMULATOR_COUNT
    return (
        2
        * iteration_count
        * product_count
        * plan.isa.lanes
        * get_thread_count()
        / _measure_min_seconds(plan)
    )
