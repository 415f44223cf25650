"""The memory layout of quantized weights, to which every checkpoint format is converted.

A matrix is split into panels of PANEL_SIZE outputs, so that each vector lane is one output and no
horizontal sum is needed. A panel is a sequence of records, one per quantization group:

    scales[PANEL_SIZE], zeros[PANEL_SIZE] if any, then for each 4 inputs: values[PANEL_SIZE][4]

With 4 bits, two consecutive quads of inputs share their bytes, the first in the low nibbles. Panels
are assigned round-robin to NUM_STREAMS consecutive regions, so that a thread reads that many long
sequential streams.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ..hardware import host
from .dense import TILE_SIZE

PANEL_SIZE = 16
NUM_STREAMS = TILE_SIZE // PANEL_SIZE
SUPERBLOCK_SIZE = 256
CHUNK_WEIGHTS = 1 << 20  # converted at a time, which bounds the temporaries


class QuantizedValues(NamedTuple):
    """Rows of a quantized matrix, one byte per weight, as `WeightLayout` defines them."""

    values: torch.Tensor  # [rows, in_features], int8
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor | None = None  # [rows, groups]
    factors: torch.Tensor | None = None  # [rows, superblocks, 2], float32


@dataclass(frozen=True)
class WeightLayout:
    """A weight is `scale * value - offset`, with values from 0 to 15 or from -128 to 127.

    Without zeros, the offset is `8 * scale` for 4 bits and 0 for 8 bits. An int8 zero is in units
    of the scale, and a float zero is the offset itself. int8 scales come from GGUF's K-quants,
    where each scale and zero is multiplied by a float factor that SUPERBLOCK_SIZE weights share.
    """

    bits: int
    group_size: int = 32
    scale_dtype: torch.dtype = torch.bfloat16
    zero_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        is_symmetric_int8 = self.bits == 8 and self.zero_dtype is None
        group_sizes = (16, 32, 64, 128) if is_symmetric_int8 else (32, 64, 128)
        if self.bits not in (4, 8) or self.group_size not in group_sizes:
            raise ValueError(
                f"no kernel supports bits={self.bits} with group_size={self.group_size}"
            )

    @property
    def has_superblock_scales(self) -> bool:
        return self.scale_dtype == torch.int8

    @property
    def zeros_offset(self) -> int:
        return PANEL_SIZE * self.scale_dtype.itemsize

    @property
    def values_offset(self) -> int:
        return self.zeros_offset + (PANEL_SIZE * self.zero_dtype.itemsize if self.zero_dtype else 0)

    @property
    def record_bytes(self) -> int:
        return self.values_offset + PANEL_SIZE * self.group_size * self.bits // 8

    # In the next three methods, `in_features` may be an int or a kernel `Value`.

    def count_groups(self, in_features: Any) -> Any:
        return (in_features + self.group_size - 1) // self.group_size

    def get_records_offset(self, in_features: Any) -> Any:
        """Return the size of a panel's leading factors, `[superblocks][2][PANEL_SIZE]`."""
        return (
            (in_features + SUPERBLOCK_SIZE - 1)
            // SUPERBLOCK_SIZE
            * (8 * PANEL_SIZE * self.has_superblock_scales)
        )

    def get_panel_bytes(self, in_features: Any) -> Any:
        return (
            self.get_records_offset(in_features)
            + self.count_groups(in_features) * self.record_bytes
        )

    def get_data_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        return -(-out_features // PANEL_SIZE), self.get_panel_bytes(in_features)

    def pack(
        self, out_features: int, in_features: int, read_rows: Callable[[slice], QuantizedValues]
    ) -> torch.Tensor:
        """Return a matrix in this layout, calling `read_rows` for one chunk of rows at a time."""
        data = torch.empty(
            self.get_data_shape(out_features, in_features), dtype=torch.uint8, device="cpu"
        )
        for rows in iter_row_chunks(out_features, in_features):
            panels = self._pack_panels(read_rows(rows), in_features)
            panel_ids = torch.arange(len(panels)) + rows.start // PANEL_SIZE
            data[get_panel_index(panel_ids, len(data))] = panels
        host.trim_heap()
        return data

    def _pack_panels(self, part: QuantizedValues, in_features: int) -> torch.Tensor:
        group_count = self.count_groups(in_features)

        def interleave_rows(x: torch.Tensor) -> torch.Tensor:
            """Convert `[rows, n, ...]` to the bytes of `[panels, n, ..., PANEL_SIZE]`."""
            x = torch.cat([x, x.new_zeros(-len(x) % PANEL_SIZE, *x.shape[1:])])
            return (
                x.unflatten(0, (-1, PANEL_SIZE))
                .movedim(1, -1)
                .contiguous()
                .view(torch.uint8)
                .flatten(2)
            )

        quantized = functional.pad(part.values, (0, group_count * self.group_size - in_features))
        quads = quantized.contiguous().view(torch.int32).unflatten(1, (group_count, -1))
        if self.bits == 4:
            quads = quads[..., ::2] | quads[..., 1::2] << 4
        fields = [interleave_rows(part.scales.to(self.scale_dtype))]
        if self.zero_dtype:
            assert part.zeros is not None
            fields.append(interleave_rows(part.zeros.to(self.zero_dtype)))
        panels = torch.cat([*fields, interleave_rows(quads)], dim=2).flatten(1)
        if part.factors is not None:
            panels = torch.cat([interleave_rows(part.factors).flatten(1), panels], dim=1)
        return panels

    def unpack(
        self, data: torch.Tensor, rows: torch.Tensor | range, in_features: int
    ) -> QuantizedValues:
        """Invert `pack` for `rows`. A range of rows is read in whole panels."""
        if isinstance(rows, range):
            panels = torch.arange(rows.start // PANEL_SIZE, -(-rows.stop // PANEL_SIZE))
            data = data.index_select(0, get_panel_index(panels, len(data)))

        def select_rows(field: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            lanes = field.view(dtype).unflatten(-1, (-1, PANEL_SIZE))
            if isinstance(rows, range):
                return lanes.movedim(-1, 1).flatten(0, 1)[rows.start % PANEL_SIZE :][: len(rows)]
            return lanes[get_panel_index(rows // PANEL_SIZE, len(data)), ..., rows % PANEL_SIZE]

        records = data[..., self.get_records_offset(in_features) :].unflatten(
            -1, (-1, self.record_bytes)
        )
        quads = select_rows(records[..., self.values_offset :], torch.int32)
        if self.bits == 4:
            quads = torch.stack([quads, quads >> 4], dim=-1) & 0x0F0F0F0F
        zeros = records[..., self.zeros_offset : self.values_offset]
        factors = data[..., : self.get_records_offset(in_features)]
        return QuantizedValues(
            quads.flatten(1).contiguous().view(torch.int8)[:, :in_features],
            select_rows(records[..., : self.zeros_offset], self.scale_dtype).flatten(1),
            select_rows(zeros, self.zero_dtype).flatten(1) if self.zero_dtype else None,
            select_rows(factors, torch.float32).unflatten(1, (-1, 2))
            if self.has_superblock_scales
            else None,
        )

    def compute_scales_and_offsets(
        self, part: QuantizedValues
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return float32 scales and offsets, each `[rows, groups]`."""
        scales = zero_unit = part.scales.float()
        if part.factors is not None:
            factors = part.factors.repeat_interleave(SUPERBLOCK_SIZE // self.group_size, dim=1)
            scales, zero_unit = scales * factors[..., 0], factors[..., 1]
        if part.zeros is None:
            return scales, scales * (8 if self.bits == 4 else 0)
        is_offset = part.zeros.is_floating_point()
        return scales, part.zeros.float() if is_offset else part.zeros * zero_unit

    def dequantize(self, part: QuantizedValues) -> torch.Tensor:
        in_features, (scales, offsets) = part.values.shape[1], self.compute_scales_and_offsets(part)
        quantized = functional.pad(part.values, (0, -in_features % self.group_size)).unflatten(
            1, (-1, self.group_size)
        )
        return (
            quantized.float()
            .mul_(scales[..., None])
            .sub_(offsets[..., None])
            .flatten(1)[:, :in_features]
        )


def get_panel_index(panel: Any, panel_count: Any) -> Any:
    """Return the storage index of `panel`. Arguments may be tensors, ints or kernel `Value`s."""
    stream = panel % NUM_STREAMS
    # Preceding streams that hold one extra panel.
    longer_stream_count = (stream * (panel_count % NUM_STREAMS) + NUM_STREAMS - 1) // NUM_STREAMS
    return stream * (panel_count // NUM_STREAMS) + longer_stream_count + panel // NUM_STREAMS


def iter_row_chunks(
    out_features: int, in_features: int, row_multiple: int = TILE_SIZE
) -> list[slice]:
    """Return row slices aligned to `row_multiple`, each with about CHUNK_WEIGHTS weights."""
    chunk_rows = max(1, CHUNK_WEIGHTS // (row_multiple * max(1, in_features))) * row_multiple
    return [
        slice(start, min(start + chunk_rows, out_features))
        for start in range(0, out_features, chunk_rows)
    ]
