"""Slice and concatenate quantized matrices without requantizing them."""

from collections.abc import Sequence

import torch

from ..gemm.quantized import QuantizedWeight
from ..gemm.weight_layout import (
    PANEL_SIZE,
    SUPERBLOCK_SIZE,
    QuantizedValues,
    WeightLayout,
    get_panel_index,
)


def concatenate_rows(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Concatenate `parts`, which have one shape and layout, by copying whole panels."""
    first, (out_features, in_features) = parts[0], parts[0].shape
    if any(part.order is not None for part in parts):
        raise ValueError("cannot concatenate quantized weights in act-order")
    if any(part.layout != first.layout for part in parts):
        raise ValueError("cannot concatenate quantized weights with different layouts")
    if out_features % PANEL_SIZE:
        raise ValueError(
            f"cannot concatenate quantized weights: out_features={out_features} is not a multiple "
            f"of the panel size {PANEL_SIZE}"
        )
    panel_ids = torch.arange(len(first.data))
    data = first.data.new_empty(first.layout.get_data_shape(len(parts) * out_features, in_features))
    for index, part in enumerate(parts):
        target = get_panel_index(panel_ids + index * len(panel_ids), len(data))
        data[target] = part.data[get_panel_index(panel_ids, len(panel_ids))]
    return QuantizedWeight(data, first.layout, (len(parts) * out_features, in_features))


def slice_rows(weights: QuantizedWeight, rows: torch.Tensor) -> QuantizedWeight:
    layout, in_features = weights.layout, weights.shape[1]
    data = layout.pack(
        len(rows), in_features, lambda chunk: layout.unpack(weights.data, rows[chunk], in_features)
    )
    return QuantizedWeight(data, layout, (len(rows), in_features), weights.order)


def slice_columns(weights: QuantizedWeight, columns: range) -> QuantizedWeight:
    """Return `columns` of `weights`. A group that is split becomes smaller groups of its scale."""
    old_layout, (out_features, in_features) = weights.layout, weights.shape
    start, stop = columns.start, columns.stop
    if weights.order is not None:
        raise ValueError("act-order weights cannot be split by columns; use pipeline parallelism")
    group_size = next(
        (g for g in (128, 64, 32, 16) if g <= old_layout.group_size and start % g == 0), 1
    )
    keeps_superblocks = (
        old_layout.has_superblock_scales
        and not start % SUPERBLOCK_SIZE
        and not stop % SUPERBLOCK_SIZE
    )
    new_layout = WeightLayout(
        old_layout.bits, group_size, old_layout.scale_dtype, old_layout.zero_dtype
    )
    if old_layout.has_superblock_scales and not keeps_superblocks:
        new_layout = WeightLayout(
            old_layout.bits, group_size, torch.float32, old_layout.zero_dtype and torch.float32
        )
    group_indices = torch.arange(start, stop, group_size) // old_layout.group_size

    def read_rows(rows: slice) -> QuantizedValues:
        quantized, scales, zeros, factors = old_layout.unpack(
            weights.data, range(rows.start, rows.stop), in_features
        )
        scales, zeros = scales[:, group_indices], None if zeros is None else zeros[:, group_indices]
        if factors is not None and keeps_superblocks:
            factors = factors[:, start // SUPERBLOCK_SIZE : stop // SUPERBLOCK_SIZE]
        elif factors is not None:
            group_factors, factors = (
                factors[:, group_indices * old_layout.group_size // SUPERBLOCK_SIZE],
                None,
            )
            scales, zeros = (
                scales * group_factors[..., 0],
                None if zeros is None else zeros * group_factors[..., 1],
            )
        return QuantizedValues(quantized[:, start:stop], scales, zeros, factors)

    return QuantizedWeight(
        new_layout.pack(out_features, len(columns), read_rows),
        new_layout,
        (out_features, len(columns)),
    )
