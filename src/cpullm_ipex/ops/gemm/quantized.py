"""GEMM of quantized weights with integer activations, and row lookup in those weights.

The summation order is the same for every row count, so results are bitwise batch-invariant.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, ClassVar

import torch

from ..jit.emitter import CACHE_LINE, Emitter
from ..jit.values import F32, I8, I16, I32, Pointer, Value
from ..runtime.command_buffer import PrefetchDescriptor
from ..runtime.plan import FLOAT_DTYPES, Plan, RowCount, check_tensor
from .activation_quantization import QuantizedActivations, quantize_activations_kernel
from .dense import AVX512_PREFETCH_BYTES, TILE_SIZE, WeightTile
from .torch_int4 import TorchInt4Gemm, TorchInt4Layout
from .weight_layout import NUM_STREAMS, PANEL_SIZE, SUPERBLOCK_SIZE, WeightLayout, get_panel_index

PREFETCH_BYTES = 1024
TILE_ROWS = 4  # when several passes are needed; with more rows the float accumulators spill
# From this many passes on, a full tile issues only a fraction of the prefetches.
MIN_SHARED_PREFETCH_PASSES = 3


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A linear layer in one of the integer layouts."""

    op: ClassVar = "quantized"  # in the backend table
    data: torch.Tensor
    layout: WeightLayout
    shape: tuple[int, int]  # out_features, in_features
    order: torch.Tensor | None = None  # stored column k is the layer's input `order[k]`
    bias: torch.Tensor | None = None
    dtype: torch.dtype = torch.float32  # gathered rows are rounded to this
    uses_int16_activations: bool = False  # for layers whose error goes directly into the logits

    def __post_init__(self) -> None:
        out_features, in_features = self.shape
        check_tensor(
            "quantized data",
            self.data,
            self.layout.get_data_shape(out_features, in_features),
            (torch.uint8,),
        )
        if self.uses_int16_activations and self.layout.bits != 8:
            raise ValueError(
                f"uses_int16_activations requires 8-bit weights, not bits={self.layout.bits}"
            )
        check_tensor("bias", self.bias, (out_features,), FLOAT_DTYPES)
        check_tensor("order", self.order, (in_features,), (torch.int64,))
        if self.order is not None and not 0 <= self.order.min() <= self.order.max() < in_features:
            raise IndexError(f"order must hold column indices from 0 to {in_features - 1}")

    @property
    def format(self) -> "IntegerFormat":
        return IntegerFormat(self.layout, self.uses_int16_activations)

    def dequantize_rows(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return `rows` of the weight in float32."""
        row_indices = range(self.shape[0])[rows] if isinstance(rows, slice) else rows
        stored = self.layout.dequantize(self.layout.unpack(self.data, row_indices, self.shape[1]))
        return stored if self.order is None else stored[:, self.order.argsort()]

    def repack_for_backend(self, for_torch: bool) -> "QuantizedWeight":
        """Return the same values in torch's int4 layout if `for_torch`, else in panel layout."""
        old_layout, in_features, layout_class = (
            self.layout,
            self.shape[1],
            TorchInt4Layout if for_torch else WeightLayout,
        )
        if type(old_layout) is layout_class:
            return self
        new_layout = layout_class(*astuple(old_layout))
        data = new_layout.pack(
            *self.shape, lambda r: old_layout.unpack(self.data, range(r.start, r.stop), in_features)
        )
        return replace(self, data=data, layout=new_layout)

    @functools.cached_property
    def torch_gemm(self) -> TorchInt4Gemm:
        assert isinstance(self.layout, TorchInt4Layout)
        return self.layout.build_gemm(self.data, self.shape[1])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle in panel layout, since torch's layout depends on the CPU."""
        portable = self.repack_for_backend(for_torch=False)
        return QuantizedWeight, tuple(getattr(portable, field.name) for field in fields(self))

    def __deepcopy__(self, memo: object) -> "QuantizedWeight":
        return self  # immutable

    def get_backend(self, plan: Plan) -> str:
        return (
            "torch-int4" if isinstance(self.layout, TorchInt4Layout) else plan.backends["quantized"]
        )

    def pack_activations(self, plan: Plan, x: torch.Tensor, row_count: RowCount) -> torch.Tensor:
        activations, in_features = self.format.activations, x.shape[1]
        packed = plan.get_workspace(
            "packed", len(x) * activations.get_row_bytes(in_features) // 4
        ).view(torch.int8)
        plan.add_kernel(
            "quantized",
            quantize_activations_kernel,
            x,
            self.order,
            packed,
            row_count,
            in_features,
            None,
            serial_row_count=row_count,
            activations=activations,
        )
        return packed

    @property
    def prefetch_descriptor(self) -> PrefetchDescriptor:
        panel_count, stride = self.data.shape
        starts = [
            self.data.data_ptr() + get_panel_index(i, panel_count) * stride
            for i in range(NUM_STREAMS)
        ]
        return PrefetchDescriptor(-(-panel_count // NUM_STREAMS), stride, starts)

    def has_same_input_packing(self, other: object) -> bool:
        if (
            not isinstance(other, QuantizedWeight)
            or other.format.activations != self.format.activations
        ):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return self.order.equal(other.order)


def _load_scale_and_offset(
    layout: WeightLayout,
    panel: Pointer,
    record: Pointer,
    group: Value,
    lane: Value | int,
    lanes: int,
) -> tuple[Value, Value | None]:
    """Return the scale and offset of `group`. The offset is None without zero points."""

    def load_field(address: Pointer, dtype: torch.dtype, index: Value | int) -> Value:
        return (address.view(dtype) + index + lane).load(lanes).to(F32)

    scale = zero_unit = load_field(record, layout.scale_dtype, 0)
    if layout.has_superblock_scales:
        superblock_offset = group // (SUPERBLOCK_SIZE // layout.group_size) * 2 * PANEL_SIZE
        scale, zero_unit = (
            scale * load_field(panel, torch.float32, superblock_offset),
            load_field(panel, torch.float32, superblock_offset + PANEL_SIZE),
        )
    if layout.zero_dtype is None:
        return scale, None
    zero = load_field(record + layout.zeros_offset, layout.zero_dtype, 0)
    return scale, zero if layout.zero_dtype.is_floating_point else zero * zero_unit


def _load_quad(layout: WeightLayout, quantized: Pointer, quad: int, lanes: int) -> Value:
    """Load four quantized values for each of `lanes` outputs."""
    packed = (quantized + quad * layout.bits // 8 * 4 * PANEL_SIZE).load(4 * lanes)
    return packed if layout.bits == 8 else (packed.view(I16) >> 4 * (quad % 2)).view(I8) & 15


def _iter_tile_cases(
    e: Emitter,
    row_count: Value,
    max_tile_rows: int,
    tile_panels: Value,
    max_tile_panels: int,
    pass_count: Value,
) -> Iterator[tuple[int, int, int]]:
    """Emit a branch per tile shape. Yield its rows, panels, and passes that share prefetches."""
    for tile_rows in e.switch(row_count, range(1, max_tile_rows + 1)):
        for panel_span in e.switch(tile_panels, sorted({1, max_tile_panels})):
            is_full_tile = (tile_rows, panel_span) == (TILE_ROWS, NUM_STREAMS)
            for shares_prefetch in (
                e.switch(pass_count >= MIN_SHARED_PREFETCH_PASSES, (False, True))
                if is_full_tile
                else [False]
            ):
                yield tile_rows, panel_span, MIN_SHARED_PREFETCH_PASSES if shares_prefetch else 1


@dataclass(frozen=True)
class IntegerFormat:
    layout: WeightLayout
    is_int16: bool = False

    @property
    def activations(self) -> QuantizedActivations:
        return QuantizedActivations.from_layout(self.layout, self.is_int16)

    def _compute_panel_offsets(self, e: Emitter, weight_tile: WeightTile) -> Pointer:
        """Return the byte offset of each panel of `weight_tile` in its matrix."""
        offsets, panel_count = (
            e.allocate_scratch(NUM_STREAMS, torch.int64),
            weight_tile.matrix_rows.ceil_div(PANEL_SIZE),
        )
        for index in range(NUM_STREAMS):
            panel_index = get_panel_index(weight_tile.first_row // PANEL_SIZE + index, panel_count)
            offsets[index] = panel_index * self.layout.get_panel_bytes(weight_tile.in_features)
        return offsets

    def get_input_row(self, e: Emitter, x: Pointer, index: Value, in_features: Value) -> Pointer:
        return x + index * self.activations.get_row_bytes(in_features)

    def emit_tile_gemm(
        self,
        e: Emitter,
        x: Pointer,
        weight_tile: WeightTile,
        next_tile: WeightTile,
        sums: Pointer,
        row_count: Value,
        output_count: Value,
    ) -> None:
        """Compute `sums[row_count, TILE_SIZE]` from quantized `x` and `weight_tile`."""
        layout, in_features = self.layout, weight_tile.in_features
        panel_offsets, next_panel_offsets = (
            self._compute_panel_offsets(e, weight_tile),
            self._compute_panel_offsets(e, next_tile),
        )
        # A register tile is `max_tile_rows` by `max_tile_panels`. If a panel is one register, each
        # input must be reused across several panels, or the loop is bound by loads.
        max_tile_panels = NUM_STREAMS if e.lanes == PANEL_SIZE else 1
        max_tile_rows = min(
            6 if self.is_int16 else 8, e.isa.registers * e.lanes // (2 * PANEL_SIZE)
        )
        pass_count = (row_count > max_tile_rows).select(
            row_count.ceil_div(min(max_tile_rows, TILE_ROWS)), 1
        )
        rows_per_pass, panel_count = (
            row_count.ceil_div(pass_count),
            output_count.ceil_div(PANEL_SIZE),
        )
        tile_panels = panel_count.equals(NUM_STREAMS).select(e.constant(max_tile_panels), 1)
        distance = AVX512_PREFETCH_BYTES if e.lanes == 16 else PREFETCH_BYTES
        prefetch_stride = e.constant(layout.record_bytes) // pass_count

        def add_group(
            group: Value, first_panel: Value | int, panel_span: int, prefetch_passes: int
        ) -> None:
            record = (
                prefetch_base + layout.get_records_offset(in_features) + group * prefetch_stride
            )
            prefetch_addresses = [
                record + prefetch_offsets[first_panel + i] for i in range(panel_span)
            ]
            starts = [
                weight_tile.matrix + panel_offsets[first_panel + i] for i in range(panel_span)
            ]
            target = tile + first_panel * PANEL_SIZE
            self._add_records(
                e, inputs, starts, prefetch_addresses, prefetch_passes, group, in_features, target
            )

        for row in e.range(0, row_count, rows_per_pass):
            # A single pass prefetches its own tile. Several passes each prefetch part of the next.
            next_tile_slice = (
                next_tile.matrix + layout.get_panel_bytes(in_features) * row // row_count
            )
            prefetch_base = next_tile_slice.where(pass_count > 1, weight_tile.matrix + distance)
            prefetch_offsets = next_panel_offsets.where(pass_count > 1, panel_offsets)
            pass_rows = (row_count - row).min(rows_per_pass)
            for tile_rows, panel_span, prefetch_passes in _iter_tile_cases(
                e, pass_rows, max_tile_rows, tile_panels, max_tile_panels, pass_count
            ):
                inputs = [self.get_input_row(e, x, row + r, in_features) for r in range(tile_rows)]
                tile = e.allocate_scratch(
                    tile_rows * TILE_SIZE
                )  # LLVM keeps it in registers where it can
                registers = range(0, tile_rows * TILE_SIZE, e.lanes)
                for offset in registers:
                    (tile + offset).store(e.constant(0.0, e.lanes))
                for group in e.range(0, layout.count_groups(in_features)):
                    for first_panel in (
                        [0] if panel_span == NUM_STREAMS else e.range(0, panel_count)
                    ):
                        add_group(group, first_panel, panel_span, prefetch_passes)
                for offset in registers:
                    (sums + row * TILE_SIZE + offset).store((tile + offset).load(e.lanes))

    def _add_records(
        self,
        e: Emitter,
        inputs: list[Pointer],
        panels: list[Pointer],
        prefetch_addresses: list[Pointer],
        prefetch_passes: int,
        group: Value,
        in_features: Value,
        sums: Pointer,
    ) -> None:
        layout, activations = self.layout, self.activations
        part_count, quad_count = (
            layout.group_size // activations.group_size,
            activations.group_size // 4,
        )
        dot_class = activations.get_dot_class(e)
        record_offset = layout.get_records_offset(in_features) + group * layout.record_bytes
        columns = list(itertools.product(panels, range(0, PANEL_SIZE, e.lanes)))  # a register each
        # Bytes prefetched per part.
        stride = -(-layout.record_bytes // (part_count * prefetch_passes))
        lines = [
            start + line for line in range(0, stride, CACHE_LINE) for start in prefetch_addresses
        ]

        def add_quad(quad: int) -> None:
            # Interleave prefetches with the multiplies: in one burst they are slower.
            for line in lines[
                quad * len(lines) // quad_count : (quad + 1) * len(lines) // quad_count
            ]:
                e.prefetch(line + part * stride)
            weights = [_load_quad(layout, p + quantized + 4 * i, quad, e.lanes) for p, i in columns]
            for start, row_dots in zip(starts, dots, strict=True):
                input_quad = activations.load_quad(e, start, quad)
                for dot, values in zip(row_dots, weights, strict=True):
                    dot.accumulate(values, input_quad)
            for dot in itertools.chain(*dots):
                dot.pin_accumulator()

        for part in e.range(0, part_count):
            starts = [row + (group * part_count + part) * activations.group_bytes for row in inputs]
            quantized = (
                record_offset
                + layout.values_offset
                + part * (activations.group_size * PANEL_SIZE * layout.bits // 8)
            )
            accumulators = [
                [activations.load_initial_sum(e, start)] * len(columns) for start in starts
            ]
            for span in range(activations.span_count):
                dots = [[dot_class(e, total.view(I32)) for total in row] for row in accumulators]
                for quad in range(
                    span * activations.span_size // 4, (span + 1) * activations.span_size // 4
                ):
                    add_quad(quad)
                accumulators = [
                    [activations.finish_span(start, span, dot.get_sum()) for dot in row]
                    for start, row in zip(starts, dots, strict=True)
                ]
            scales = [
                _load_scale_and_offset(layout, p, p + record_offset, group, i, e.lanes)
                for p, i in columns
            ]
            for r, start in enumerate(starts):
                for index, (scale, offset) in enumerate(scales):
                    target = sums + r * TILE_SIZE + index * e.lanes
                    total = e.fma(accumulators[r][index], scale, target.load(e.lanes))
                    if offset is not None:
                        total = e.fma(-offset, activations.load_group_sum(start), total)
                    target.store(total)


def gather_quantized_kernel(
    e: Emitter,
    table: Pointer,
    indices: Pointer,
    out: Pointer,
    row_count: Value,
    out_features: Value,
    in_features: Value,
    *,
    layout: WeightLayout,
    dtype: torch.dtype,
) -> None:
    values = e.allocate_scratch(layout.group_size, dtype)
    for row in e.parallel_for_static(row_count):
        index, lane = indices[row], indices[row] % PANEL_SIZE
        panel = table + get_panel_index(
            index // PANEL_SIZE, out_features.ceil_div(PANEL_SIZE)
        ) * layout.get_panel_bytes(in_features)
        for group in e.range(0, layout.count_groups(in_features)):
            record = panel + layout.get_records_offset(in_features) + group * layout.record_bytes
            scale, offset = _load_scale_and_offset(layout, panel, record, group, lane, 1)
            if offset is None:
                offset = scale * (8.0 if layout.bits == 4 else 0.0)
            for quad in range(layout.group_size // 4):
                quantized = _load_quad(layout, record + layout.values_offset + lane * 4, quad, 1)
                (values + 4 * quad).store(quantized.to(F32) * scale - offset)
            first_column = group * layout.group_size
            for i, lanes in e.vectorized_range((in_features - first_column).min(layout.group_size)):
                (out + row * in_features + first_column + i).store((values + i).load(lanes))
