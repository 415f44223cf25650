"""Quantize activations by group, in the layout that the quantized GEMM reads.

Each span of a group has a power-of-two scale, so the GEMM never multiplies by it. The low mantissa
bits of the float `MAGIC_BIAS * scale`, and of any float near it, count units of `scale`. An integer
accumulator initialized with those bits therefore equals that float plus the scaled sum, and one
float addition removes the bias or switches to the next span's. This saves multiplies, which are the
GEMM's bottleneck.

A group is its quantized values followed by these floats: the initial accumulator, an addend for the
end of each span and, for weights with zero points, the sum of its values. int16 values would
overflow the biased accumulator, so they store their scale instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..jit.dot import PortableDot, select_dot_class
from ..jit.emitter import Emitter
from ..jit.values import F32, I8, I16, I32, Pointer, Value, concatenate
from .dense import iter_segments
from .weight_layout import WeightLayout

MAGIC_BIAS = 1.5 * 2**23  # sums of magnitude up to 2**22 do not change its exponent
# Largest ratio of a span's scale to the next span's, so that the earlier sum still fits beside
# MAGIC_BIAS.
MAX_SCALE_RATIO = 8
EXPONENT_MASK = 0x7F800000
# Values quantized together; rows are padded to this, the largest weight group size.
CHUNK_SIZE = 128


@dataclass(frozen=True)
class QuantizedActivations:
    bits: int  # of the weights that these activations are multiplied by
    group_size: int
    has_group_sum: bool
    is_int16: bool  # otherwise int8

    @staticmethod
    def from_layout(layout: WeightLayout, is_int16: bool) -> "QuantizedActivations":
        return QuantizedActivations(
            layout.bits, min(layout.group_size, 32), bool(layout.zero_dtype), is_int16
        )

    @property
    def span_size(self) -> int:
        """Values per scale. Power-of-two scales double the squared error; halving this nearly
        compensates.
        """
        return 16 if self.bits == 8 and not self.is_int16 else self.group_size

    @property
    def span_count(self) -> int:
        return self.group_size // self.span_size

    @property
    def value_bytes(self) -> int:
        return 1 + self.is_int16

    @property
    def group_bytes(self) -> int:
        floats = (1 if self.is_int16 else 1 + self.span_count) + self.has_group_sum
        return self.group_size * self.value_bytes + 4 * floats

    def get_row_bytes(self, in_features: Any) -> Any:
        """Return the size of a packed row. `in_features` may be an int or a kernel `Value`."""
        return (
            (in_features + CHUNK_SIZE - 1)
            // CHUNK_SIZE
            * (CHUNK_SIZE // self.group_size * self.group_bytes)
        )

    def get_dot_class(self, e: Emitter) -> type[PortableDot]:
        return select_dot_class(e, self.bits, self.is_int16)

    # In the methods below, `group` is the address of a packed group.

    def get_floats(self, group: Pointer) -> Pointer:
        return (group + self.group_size * self.value_bytes).view(torch.float32)

    def load_quad(self, e: Emitter, group: Pointer, index: int) -> Value:
        """Load four quantized values and broadcast them to every lane."""
        words = group.view(torch.int32) + index * self.value_bytes
        quad = concatenate([words[i].broadcast(e.lanes) for i in range(self.value_bytes)])
        return quad.view(I16 if self.is_int16 else I8)

    def load_initial_sum(self, e: Emitter, group: Pointer) -> Value:
        return e.constant(0.0 if self.is_int16 else self.get_floats(group)[0], e.lanes)

    def finish_span(self, group: Pointer, index: int, accumulator: Value) -> Value:
        """Return the next span's initial accumulator or, after the last span, the dot product."""
        floats = self.get_floats(group)
        return (
            accumulator.to(F32) * floats[0]
            if self.is_int16
            else accumulator.view(F32) + floats[1 + index]
        )

    def load_group_sum(self, group: Pointer) -> Value:
        return (group + self.group_bytes).view(torch.float32)[-1]


def quantize_activations_kernel(
    e: Emitter,
    x: Pointer,
    order: Pointer | None,
    packed: Pointer,
    row_count: Value,
    in_features: Value,
    segments: Pointer | None,
    *,
    activations: QuantizedActivations,
) -> None:
    chunks_per_row, gathered = in_features.ceil_div(CHUNK_SIZE), e.allocate_scratch(CHUNK_SIZE)
    for first_row, segment_rows in iter_segments(e, row_count, segments):
        start, stop = e.get_thread_range(segment_rows * chunks_per_row)  # a single row is split too
        for row in e.range(start // chunks_per_row, stop.ceil_div(chunks_per_row)):
            source = x + (first_row + row) * in_features
            for chunk in e.range(
                (start - row * chunks_per_row).max(0),
                (stop - row * chunks_per_row).min(chunks_per_row),
            ):
                first_column = chunk * CHUNK_SIZE
                in_place = (first_column + CHUNK_SIZE <= in_features) & (order is None)
                with e.if_then(in_place ^ True):
                    gathered.store(e.constant(0.0, CHUNK_SIZE))
                    for k in e.range(first_column, in_features.min(first_column + CHUNK_SIZE)):
                        gathered[k - first_column] = source[k if order is None else order[k]]
                group = ((first_row + row) * chunks_per_row + chunk) * (
                    CHUNK_SIZE // activations.group_size
                )
                values = (source + first_column).where(in_place, gathered).load(CHUNK_SIZE)
                _quantize_chunk(e, activations, values, packed + group * activations.group_bytes)


def _quantize_chunk(
    e: Emitter, activations: QuantizedActivations, values: Value, target: Pointer
) -> None:
    group_size, span_size, span_count = (
        activations.group_size,
        activations.span_size,
        activations.span_count,
    )
    max_value, dtype = (32767, torch.int16) if activations.is_int16 else (127, torch.int8)
    abs_max = _reduce_spans(values.view(I32) & 0x7FFFFFFF, span_size, Value.max).min(EXPONENT_MASK)
    min_scales = (abs_max.view(F32) * (1 / (max_value + 0.25))).max(torch.finfo(torch.float32).tiny)
    scales = (min_scales.view(I32) + 0x7FFFFF & EXPONENT_MASK).view(F32)
    if span_count > 1:
        scales = scales.max(scales.shuffle([i & -2 for i in range(scales.lanes)]) / MAX_SCALE_RATIO)
    inverse_scales = (
        (0x7F000000 - scales.view(I32))
        .view(F32)
        .shuffle([i // span_size for i in range(CHUNK_SIZE)])
    )
    quantized = e.fma(values, inverse_scales, MAGIC_BIAS).view(I32) - e.constant(MAGIC_BIAS).view(
        I32
    )
    sums = _reduce_spans(quantized, span_size, Value.__add__).to(F32) * scales
    scales = e.fma(scales, 0.0, scales)  # NaN, where a value was not finite
    # Order each quad (0, 2, 1, 3), for the even and odd bytes of the weights.
    if activations.is_int16:
        quantized = quantized.shuffle(
            [i + j for i in range(0, CHUNK_SIZE, 4) for j in (0, 2, 1, 3)]
        )
        floats = [scales]
    else:
        # The initial accumulator cancels the offset between stored and true weight values.
        excess = activations.get_dot_class(e).weight_offset + 8 * (
            activations.bits == 4 and not activations.has_group_sum
        )
        biases, span_slices = (
            scales * MAGIC_BIAS,
            [slice(i, None, span_count) for i in range(span_count)],
        )
        starts = biases - sums * float(excess)
        floats = [starts[span_slices[0]], -biases[span_slices[-1]]]
        if span_count > 1:
            floats.insert(1, starts[span_slices[1]] - biases[span_slices[0]])
    if activations.has_group_sum:
        floats.append(_reduce_spans(sums, span_count, Value.__add__))
    for group in range(CHUNK_SIZE // group_size):
        start = target + group * activations.group_bytes
        start.view(dtype).store(quantized[group * group_size : (group + 1) * group_size])
        for index, field in enumerate(floats):
            activations.get_floats(start)[index] = field[group]


def _reduce_spans(values: Value, span_size: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce each `span_size` consecutive lanes to one lane."""
    while span_size := span_size // 2:
        halves = (
            [i for i in range(values.lanes) if i & span_size == half] for half in (0, span_size)
        )
        values = combine(*map(values.shuffle, halves))
    return values
