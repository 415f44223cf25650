"""Quantized weights in the layout of torch's int4 GEMM, for hosts without generated kernels.

8-bit weights are two planes of nibbles, whose results are added. torch has no group size of 16, so
each half of a group of 32 gets a separate GEMM, with the other half's inputs set to zero.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from .weight_layout import SUPERBLOCK_SIZE, QuantizedValues, WeightLayout, iter_row_chunks

TILE_ROWS = 64  # torch permutes values within this many rows, depending on the CPU
MIN_GROUP_SIZE = 32


def _convert_to_int4pack(nibbles: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles.int().contiguous(), 1)


@functools.lru_cache(maxsize=8)
def _compute_nibble_indices(in_features: int) -> torch.Tensor:
    """Return each weight's nibble index in its tile, as `[TILE_ROWS, in_features]`.

    The permutation is recovered by packing the indices themselves, 4 bits at a time.
    """
    indices = torch.arange(TILE_ROWS * in_features, device="cpu").view(TILE_ROWS, in_features)
    origins = torch.zeros_like(indices).view(-1, 2)
    for shift in range(0, indices.numel().bit_length(), 4):
        packed = _convert_to_int4pack(indices >> shift & 15).flatten().long()
        origins |= torch.stack([packed & 15, packed >> 4], dim=1) << shift
    return origins.flatten().argsort().view(TILE_ROWS, in_features)


@dataclass(frozen=True)
class TorchInt4Layout(WeightLayout):
    """Nibbles with bfloat16 scales and offsets, followed by the exact scales and zero points."""

    @property
    def _torch_group_size(self) -> int:
        """The group size that is passed to torch."""
        return max(self.group_size, MIN_GROUP_SIZE)

    def _get_field_shapes(
        self, row_count: int, in_features: int
    ) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        plane_count, torch_group_count, group_count = (
            self.bits // 4,
            -(-in_features // self._torch_group_size),
            self.count_groups(in_features),
        )
        return [
            (
                torch.uint8,
                (plane_count, row_count, torch_group_count * self._torch_group_size // 2),
            ),
            (
                torch.bfloat16,
                (
                    plane_count,
                    self._torch_group_size // self.group_size,
                    torch_group_count,
                    row_count,
                    2,
                ),
            ),
            (self.scale_dtype, (row_count, group_count)),
            (self.zero_dtype or torch.int8, (row_count, group_count * bool(self.zero_dtype))),
            (
                torch.float32,
                (row_count, -(-in_features // SUPERBLOCK_SIZE) * self.has_superblock_scales, 2),
            ),
        ]

    def get_data_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        size = sum(
            dtype.itemsize * math.prod(shape)
            for dtype, shape in self._get_field_shapes(1, in_features)
        )
        return out_features + -out_features % TILE_ROWS, size

    def _iter_fields(self, data: torch.Tensor, in_features: int) -> Iterator[torch.Tensor]:
        """Yield the nibbles, torch's scales and zeros, then the exact scales, zeros and factors."""
        flat, start = data.flatten(), 0
        for dtype, shape in self._get_field_shapes(len(data), in_features):
            stop = start + dtype.itemsize * math.prod(shape)
            yield flat[start:stop].view(dtype).view(shape)
            start = stop

    def pack(
        self, out_features: int, in_features: int, read_rows: Callable[[slice], QuantizedValues]
    ) -> torch.Tensor:
        data = torch.zeros(
            self.get_data_shape(out_features, in_features), dtype=torch.uint8, device="cpu"
        )
        stored, scales_and_zeros, *exact_fields = self._iter_fields(data, in_features)
        for rows in iter_row_chunks(out_features, in_features, TILE_ROWS):
            part = read_rows(rows)
            for field, values in zip(exact_fields, part[1:], strict=True):
                field[rows] = 0 if values is None else values
            quantized = functional.pad(
                part.values,
                (0, -in_features % self._torch_group_size, 0, -len(part.values) % TILE_ROWS),
            )
            # torch dequantizes a weight as `(nibble - 8) * scale + offset`.
            scales, offsets = self.compute_scales_and_offsets(part)
            planes = [(quantized, scales, 8 * scales - offsets)]
            if self.bits == 8:
                high = (quantized >> 4) + 8, 16 * scales, 8 * scales - offsets
                planes = [high, (quantized & 15, scales, torch.zeros_like(scales))]
            for plane, (nibbles, *factors) in enumerate(planes):
                stored[plane, rows.start : rows.start + len(quantized)] = _convert_to_int4pack(
                    nibbles
                )
                pairs = torch.stack(factors, dim=-1).transpose(0, 1)
                for half, target in enumerate(scales_and_zeros[plane]):
                    half_pairs = pairs[half :: scales_and_zeros.shape[1]]
                    target[: len(half_pairs), rows] = half_pairs
        return data

    def unpack(
        self, data: torch.Tensor, rows: torch.Tensor | range, in_features: int
    ) -> QuantizedValues:
        stored, _, *exact_fields = self._iter_fields(data, in_features)
        indices = torch.as_tensor(rows, dtype=torch.int64, device="cpu")
        nibble_indices = _compute_nibble_indices(2 * stored.shape[2])[
            indices % TILE_ROWS, :in_features
        ]
        byte_indices = (indices - indices % TILE_ROWS)[:, None] * stored.shape[2] + (
            nibble_indices >> 1
        )
        quantized, *low = (
            (plane.take(byte_indices) >> 4 * (nibble_indices & 1) & 15).to(torch.int8)
            for plane in stored
        )
        scales, zeros, factors = (field[indices] for field in exact_fields)
        return QuantizedValues(
            (quantized - 8) * 16 + low[0] if low else quantized,
            scales,
            zeros if self.zero_dtype else None,
            factors if self.has_superblock_scales else None,
        )

    def build_gemm(self, data: torch.Tensor, in_features: int) -> "TorchInt4Gemm":
        stored, scales_and_zeros, *_ = self._iter_fields(data, in_features)
        return TorchInt4Gemm(stored, scales_and_zeros, self._torch_group_size)


class TorchInt4Gemm(NamedTuple):
    nibbles: torch.Tensor  # [planes, rows, in_features / 2]
    scales_and_zeros: torch.Tensor  # [planes, halves, groups, rows, (scale, offset)]
    group_size: int

    def __call__(self, x: torch.Tensor, rows: range) -> torch.Tensor:
        """Return `x @ weight[rows].T`, computed in bfloat16: torch vectorizes no other dtype."""
        if padding := 2 * self.nibbles.shape[2] - x.shape[1]:
            x = functional.pad(x, (0, padding))
        inputs = [x.bfloat16()]
        if self.scales_and_zeros.shape[1] == 2:
            is_first_half = (
                torch.arange(x.shape[1], device="cpu") % MIN_GROUP_SIZE < MIN_GROUP_SIZE // 2
            )
            inputs = [inputs[0] * is_first_half, inputs[0] * ~is_first_half]
        tiles = slice(rows.start - rows.start % TILE_ROWS, rows.stop + -rows.stop % TILE_ROWS)
        total, *partial_sums = (
            torch._weight_int4pack_mm_for_cpu(
                part,
                self.nibbles[plane, tiles],
                self.group_size,
                self.scales_and_zeros[plane, half, :, tiles].contiguous(),
            )
            for plane in range(len(self.nibbles))
            for half, part in enumerate(inputs)
        )
        return sum(partial_sums, total.float()).narrow(1, rows.start % TILE_ROWS, len(rows))
