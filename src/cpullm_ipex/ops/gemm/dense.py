"""GEMM with float32, bfloat16 or float16 weights, read in place as `[out_features, in_features]`.

With few rows the GEMM is memory-bound: the dot tile streams each weight once, vectorized along
`in_features`. With many rows it is compute-bound: rows are packed into panels, one row per lane,
and the panel tile broadcasts the weights, which therefore need no transposition.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ..eager_registry import get_eager_backend
from ..jit.emitter import CACHE_LINE, Emitter
from ..jit.values import I32, Pointer, Value, Variable
from ..runtime.command_buffer import PrefetchDescriptor
from ..runtime.plan import FLOAT_DTYPES, Plan, RowCount, check_tensor

TILE_SIZE = 48  # outputs in a task; a multiple of every tile's outputs and of every vector width
PREFETCH_BYTES = 512  # only from L2 to L1; with AVX2, a longer distance is slower
AVX512_PREFETCH_BYTES = 2048  # for few rows with 16 lanes, which consume weights faster
SINGLE_ROW_PREFETCH_BYTES = 7168  # for one row, where one stream at this distance is faster still


@dataclass(frozen=True, eq=False)
class DenseWeight:
    """The float parameters of a linear layer, without a copy."""

    op: ClassVar = "linear"  # in the backend table
    data: torch.Tensor  # [out_features, in_features]
    bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_tensor("weight", self.data, (len(self.data), self.data.shape[-1]), FLOAT_DTYPES)
        check_tensor("bias", self.bias, (len(self.data),), FLOAT_DTYPES)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def format(self) -> "FloatFormat":
        return FloatFormat(self.data.dtype)

    def dequantize_rows(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return `rows` of the weight in float32."""
        return self.data[rows].float()

    def get_backend(self, plan: Plan) -> str:
        """Return the plan's linear backend, or a fallback if it does not support this weight."""
        name, (out_features, in_features) = plan.backends["linear"], self.shape
        if name in ("jit-bfloat16", "brgemm") and (
            in_features % 32 or self.dtype != torch.bfloat16
        ):
            name = "jit"
        # The kernel loads two full vectors at a time.
        is_too_short = name == "jit" and in_features < 2 * plan.isa.lanes
        multiple = get_eager_backend(name).weight_multiple
        is_unaligned = out_features % multiple or in_features % multiple
        return "torch-float32" if is_too_short or is_unaligned else name

    def pack_activations(self, plan: Plan, x: torch.Tensor, row_count: RowCount) -> torch.Tensor:
        """Add a kernel that packs `x` for this layer's GEMM, and return the packed buffer."""
        step, in_features = 2 * plan.isa.lanes, x.shape[1]
        packed = plan.get_workspace("packed", (len(x) + step) * (in_features + -in_features % step))
        plan.add_kernel(
            "linear",
            pack_activations_kernel,
            x,
            packed,
            row_count,
            in_features,
            None,
            serial_row_count=row_count,
            deinterleave=self.data.dtype == torch.bfloat16,
        )
        return packed

    @property
    def prefetch_descriptor(self) -> PrefetchDescriptor:
        stride = TILE_SIZE * self.shape[1] * self.dtype.itemsize
        return PrefetchDescriptor(-(-self.shape[0] // TILE_SIZE), stride, [self.data.data_ptr()])

    def has_same_input_packing(self, other: object) -> bool:
        return isinstance(other, DenseWeight) and other.format == self.format


def _count_panel_rows(e: Emitter, row_count: Value) -> Value:
    """Return the rows to pack in panels. A mostly full last panel is cheaper than dot tiles."""
    panel = 2 * e.lanes
    min_rows = 3 * _get_half_counts(e)[0] * e.lanes // 4
    return (row_count + panel - min_rows) // panel * panel


def _get_half_counts(e: Emitter) -> tuple[int, ...]:
    """Return the counts of half panels that a tile supports. With 16 lanes, 1 is a common batch."""
    return (1, 2) if e.lanes == 16 else (2,)


def pack_activations_kernel(
    e: Emitter,
    x: Pointer,
    packed: Pointer,
    row_count: Value,
    in_features: Value,
    segments: Pointer | None,
    *,
    deinterleave: bool,
) -> None:
    padded_features = in_features.ceil_div(2 * e.lanes) * 2 * e.lanes
    for first_row, segment_rows in iter_segments(e, row_count, segments):
        _pack_segment(
            e,
            x + first_row * in_features,
            packed + first_row * padded_features,
            segment_rows,
            in_features,
            deinterleave,
        )


def iter_segments(
    e: Emitter, row_count: Value, segments: Pointer | None
) -> Iterator[tuple[Value, Value]]:
    """Yield (first row, row count) for each MoE segment, or once if `segments` is None."""
    if segments is None:
        yield e.constant(0), row_count
    else:
        for index in e.range(0, segments[0]):
            yield segments[3 * index + 2], segments[3 * index + 3]


def _pack_segment(
    e: Emitter,
    x: Pointer,
    packed: Pointer,
    row_count: Value,
    in_features: Value,
    deinterleave: bool,
) -> None:
    """Pack panels as `[in_features, 2 * lanes]`, and the remaining rows in row-major order.

    `in_features` is padded to a multiple of `2 * lanes`.
    """
    step = 2 * e.lanes
    padded_features, panel_rows = in_features.ceil_div(step) * step, _count_panel_rows(e, row_count)

    def load_step(row: Value, k: Value) -> list[Value]:
        # The last load is shifted back to stay inside the row; repeated elements are zeroed.
        start = k.min(in_features - step)
        values = (x + row * in_features + start).load(step)
        values = (e.iota(step) >= (k - start).to(I32)).select(values, 0.0)
        return (
            [values[::2], values[1::2]] if deinterleave else [values[: e.lanes], values[e.lanes :]]
        )

    transpose_buffer = e.allocate_scratch(step * step)
    for index in e.parallel_for_static(panel_rows // step * (padded_features // step)):
        row, k = index // (padded_features // step) * step, index % (padded_features // step) * step
        for r in e.range(0, step):
            for half, values in enumerate(load_step((row + r).min(row_count - 1), k)):
                (transpose_buffer + r * step + half * e.lanes).store(values)
        e.transpose(transpose_buffer, (step, step), packed + row * padded_features + k * step, step)
    for remainder_row in e.parallel_for_static((row_count - panel_rows).max(0)):
        for k in e.range(0, padded_features, step):
            for half, values in enumerate(load_step(panel_rows + remainder_row, k)):
                (
                    packed + (panel_rows + remainder_row) * padded_features + k + half * e.lanes
                ).store(values)


class WeightTile(NamedTuple):
    """Up to TILE_SIZE rows of a weight matrix, starting at `first_row`."""

    matrix: Pointer
    first_row: Value
    matrix_rows: Value
    in_features: Value


@dataclass(frozen=True)
class FloatFormat:
    dtype: torch.dtype

    def get_tile_address(self, tile: WeightTile) -> Pointer:
        return tile.matrix + tile.first_row * tile.in_features

    def get_input_row(self, e: Emitter, x: Pointer, index: Value, in_features: Value) -> Pointer:
        return x + index * in_features.ceil_div(2 * e.lanes) * 2 * e.lanes

    def emit_tile_gemm(
        self,
        e: Emitter,
        x: Pointer,
        tile: WeightTile,
        next_tile: WeightTile,
        sums: Pointer,
        row_count: Value,
        output_count: Value,
    ) -> None:
        """Compute `sums[row_count, TILE_SIZE]` from packed `x` and `output_count` rows of `tile`.

        `next_tile` is what the next call will probably read, and is prefetched.
        """
        step, in_features = 2 * e.lanes, tile.in_features
        weight, next_weight = self.get_tile_address(tile), self.get_tile_address(next_tile)
        padded_features, panel_rows = (
            in_features.ceil_div(step) * step,
            _count_panel_rows(e, row_count),
        )

        def iter_register_tiles(
            tile_outputs: int, output_stride: Value | int
        ) -> Iterator[tuple[list[Value], list[Pointer]]]:
            # A tile's outputs are `output_stride` rows apart, so that each continues a stream from
            # the previous tile. The hardware prefetcher is fastest on a few such streams.
            for first_output in e.range(0, output_count.min(output_stride)):
                columns = [first_output + output_stride * index for index in range(tile_outputs)]
                for index in range(tile_outputs):  # start the next task's streams
                    next_stream = next_weight + in_features * output_stride * index
                    e.prefetch(next_stream.view(torch.int8) + first_output * CACHE_LINE)
                yield (
                    columns,
                    [weight + column.min(output_count - 1) * in_features for column in columns],
                )

        panel_tile_outputs = 6 * e.isa.registers // 16  # outputs of a panel tile
        transposed = e.allocate_scratch(TILE_SIZE * step)
        for row in e.range(0, panel_rows, step):
            required_halves = (row_count - row).ceil_div(e.lanes).max(_get_half_counts(e)[0]).min(2)
            for half_count in e.switch(required_halves, _get_half_counts(e)):
                for columns, weights in iter_register_tiles(
                    panel_tile_outputs, TILE_SIZE // panel_tile_outputs
                ):
                    accumulators = _emit_panel_tile(
                        e, x + row * padded_features, weights, in_features, half_count
                    )
                    for column, parts in zip(columns, accumulators, strict=True):
                        for half, accumulator in enumerate(parts):
                            (transposed + column * step + half * e.lanes).store(accumulator.value)
            e.transpose(transposed, (TILE_SIZE, step), sums + row * TILE_SIZE, TILE_SIZE)

        max_tile_rows, tile_outputs = (
            4,
            3 if e.isa.registers == 16 else 4,
        )  # rows and outputs of a dot tile

        def build_prefetch_offset(
            first_output: Value, output_stride: Value, distance: int
        ) -> Callable[[Value], Value | int]:
            """Return a function from `k` to the prefetch offset. It runs into `next_tile`."""
            if e.lanes < 16:
                return lambda k: PREFETCH_BYTES
            itemsize = self.dtype.itemsize
            next_tile_offset = (
                e.get_address(next_weight)
                - e.get_address(weight)
                - output_stride * in_features * itemsize
            )
            last_k = (output_stride - first_output) * in_features - distance // itemsize
            return lambda k: (k >= last_k).select(next_tile_offset, 0) + distance

        with e.if_then(row_count.equals(1)):
            output_stride = output_count.ceil_div(stream_count := 1 if e.lanes == 16 else 4)
            for columns, weights in iter_register_tiles(stream_count, output_stride):
                get_prefetch_offset = build_prefetch_offset(
                    columns[0], output_stride, SINGLE_ROW_PREFETCH_BYTES
                )
                [dots] = _emit_dot_tile(e, [x], weights, in_features, get_prefetch_offset)
                for column, accumulator in zip(columns, dots, strict=True):
                    sums[column] = accumulator.value.sum()
        with e.if_then((panel_rows < row_count) & (row_count > 1)):
            # Balance the tiles: 5 rows are 3 + 2, since a 1-row tile is latency-bound.
            rows_per_tile = (row_count - panel_rows).ceil_div(
                (row_count - panel_rows).ceil_div(max_tile_rows)
            )
            output_stride = output_count.ceil_div(tile_outputs)
            for columns, weights in iter_register_tiles(tile_outputs, output_stride):
                get_prefetch_offset = build_prefetch_offset(
                    columns[0], output_stride, AVX512_PREFETCH_BYTES
                )
                for row in e.range(panel_rows, row_count, rows_per_tile):
                    for tile_rows in e.switch(
                        (row_count - row).min(rows_per_tile), range(1, max_tile_rows + 1)
                    ):
                        inputs = [x + (row + r) * padded_features for r in range(tile_rows)]
                        for r, dots in enumerate(
                            _emit_dot_tile(e, inputs, weights, in_features, get_prefetch_offset)
                        ):
                            for column, accumulator in zip(columns, dots, strict=True):
                                sums[(row + r) * TILE_SIZE + column] = accumulator.value.sum()


def _emit_dot_tile(
    e: Emitter,
    inputs: list[Pointer],
    weights: list[Pointer],
    in_features: Value,
    get_prefetch_offset: Callable[[Value], Value | int],
) -> list[list[Variable]]:
    """Return `[row][output]` accumulators, whose lanes sum to the dot products."""
    step = 2 * e.lanes
    accumulators = [[e.variable(0.0, e.lanes) for _ in weights] for _ in inputs]
    for k in e.range(0, in_features, step):
        for weight in weights:
            e.prefetch((weight + k).view(torch.int8) + get_prefetch_offset(k))
        for half in range(2):
            widened = [
                (weight + k.min(in_features - step)).load_half(e.lanes, half) for weight in weights
            ]
            for row, row_accumulators in zip(inputs, accumulators, strict=True):
                values = (row + k + half * e.lanes).load(e.lanes)
                for weight_vector, accumulator in zip(widened, row_accumulators, strict=True):
                    accumulator.value = e.fma(weight_vector, values, accumulator.value)
            e.compiler_fence()  # or both halves are live and the accumulators spill
    return accumulators


def _emit_panel_tile(
    e: Emitter, panel: Pointer, weights: list[Pointer], in_features: Value, half_count: int
) -> list[list[Variable]]:
    """Return `[output][half of the panel]` accumulators, with one row per lane."""
    step = 2 * e.lanes
    accumulators = [[e.variable(0.0, e.lanes) for _ in range(half_count)] for _ in weights]
    weight_halves = [(o, half) for o in range(len(weights)) for half in range(2)]
    active_halves = [(o, half) for o, half in weight_halves if half < half_count]
    widened = e.allocate_scratch(
        2 * len(weights) * step
    )  # float32 weights of this step and the next

    def get_slot(k: Value, o: int) -> Pointer:
        return widened + (k & step) * len(weights) + o * step

    def widen_weights(k: Value, o: int, half: int) -> None:
        (get_slot(k, o) + half * e.lanes).store(
            (weights[o] + k.min(in_features - step)).load_half(e.lanes, half)
        )

    for weight_half in weight_halves:
        widen_weights(e.constant(0), *weight_half)
    for k in e.range(0, in_features, step):
        for i in range(step):
            # Keep this order: with the prefetch after the widening, LLVM spills the accumulators.
            for weight in weights[i // 2 :: step // 2] if i % 2 else ():
                next_step = (weight + (k + step).min(in_features - step)).view(torch.int8)
                e.prefetch(next_step + PREFETCH_BYTES // 2)
            for o, half in active_halves:
                accumulators[o][half].value = e.pin_register(accumulators[o][half].value)
            # Interleaved with the FMAs, widening is free; in a burst it costs 10%.
            for weight_half in weight_halves[i::step]:
                widen_weights(k + step, *weight_half)
            e.compiler_fence()
            values = [(panel + (k + i) * step + half * e.lanes).load(e.lanes) for half in range(2)]
            for o, half in active_halves:
                accumulators[o][half].value = e.fma(
                    values[half], get_slot(k, o)[i], accumulators[o][half].value
                )
    return accumulators
