"""Gather rows of a table: token embeddings, or the hidden states at `logits_indices`."""

from collections.abc import Sequence

import torch

from .gemm.dense import DenseWeight
from .gemm.linear import LinearWeight
from .gemm.quantized import QuantizedWeight, gather_quantized_kernel
from .jit.emitter import Emitter
from .jit.values import Pointer, Value
from .runtime.bounds import check_indices
from .runtime.plan import Plan, RowCount, check_tensor


class Indices:
    """Row indices that may change between runs of a plan, and are always below `limit`."""

    def __init__(self, name: str, capacity: int, limit: int) -> None:
        self.name, self.limit = name, limit
        self.row_count = RowCount(capacity)
        self.row_count.value = 0
        self.tensor = torch.zeros(capacity, dtype=torch.int64, device="cpu")
        self._array = self.tensor.numpy()

    def set_indices(self, values: Sequence[int]) -> None:
        check_indices(self.name, values, self.limit)
        self.row_count.value = len(values)
        self._array[: len(values)] = values


def gather(plan: Plan, table: LinearWeight, indices: Indices, out: torch.Tensor) -> None:
    """Add `out[i] = table[indices[i]]` to `plan`, with `out` in float32."""
    row_count, (table_rows, column_count) = indices.row_count, table.shape
    if indices.limit > table_rows:
        raise ValueError(f"indices.limit={indices.limit}, but the table has {table_rows} rows")
    check_tensor("the gathered rows", out, (row_count.capacity, column_count))
    arguments = (table.data, indices.tensor, out, row_count)
    if isinstance(table, DenseWeight) and plan.backends["gather"] == "jit":
        plan.add_kernel(
            "gather", gather_kernel, *arguments, column_count, serial_row_count=row_count
        )
    elif (
        isinstance(table, QuantizedWeight)
        and table.get_backend(plan) == "jit"
        and table.order is None
    ):
        plan.add_kernel(
            "quantized",
            gather_quantized_kernel,
            *arguments,
            table_rows,
            column_count,
            serial_row_count=row_count,
            layout=table.layout,
            dtype=table.dtype,
        )
    else:
        plan.add_torch_call(
            lambda: out[: row_count.value].copy_(
                table.dequantize_rows(indices.tensor[: row_count.value]).to(table.dtype)
            )
        )


def gather_kernel(
    e: Emitter,
    table: Pointer,
    indices: Pointer,
    out: Pointer,
    row_count: Value,
    column_count: Value,
) -> None:
    for row in e.parallel_for_static(row_count):
        for i, lanes in e.vectorized_range(column_count):
            (out + row * column_count + i).store(
                (table + indices[row] * column_count + i).load(lanes)
            )
