"""LoRA for a batch whose rows use different adapters. A row reads only its adapter's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .jit.emitter import CACHE_LINE, Emitter
from .jit.values import Pointer, Value
from .runtime.bounds import check_indices
from .runtime.plan import FLOAT_DTYPES, Plan, RowCount, check_tensor

NUM_ACCUMULATORS = 4  # independent accumulators in a task


class LoRAWeights(NamedTuple):
    """All adapters of one layer, concatenated along the rank. `up` includes each one's scale."""

    down: torch.Tensor  # [total_rank, in_features]
    up: torch.Tensor  # [total_rank, out_features]


class LoRAMapping:
    """For each row, the start and the stop of its adapter's ranks."""

    def __init__(self, row_count: RowCount, adapters: Sequence[range]) -> None:
        self.row_count, self._adapters = row_count, adapters
        self.total_rank = max((adapter.stop for adapter in adapters), default=0)
        self.max_rank = max(map(len, adapters), default=0)
        self.tensor = torch.zeros(row_count.capacity, 2, dtype=torch.int64, device="cpu")

    def set_adapters(self, adapter_ids: Sequence[int | None]) -> None:
        check_indices("adapter", [n for n in adapter_ids if n is not None], len(self._adapters))
        for row, adapter_id in zip(self.tensor.numpy(), adapter_ids, strict=False):
            rank_range = range(0) if adapter_id is None else self._adapters[adapter_id]
            row[:] = rank_range.start, rank_range.stop


def add_lora(
    plan: Plan,
    x: torch.Tensor,
    mapping: LoRAMapping,
    lora_weights: Sequence[tuple[LoRAWeights, torch.Tensor]],
) -> None:
    """Add `out += x @ down.T @ up` for each (layer, out), over the ranks of each row's adapter."""
    row_count, in_features = mapping.row_count, x.shape[1]
    check_tensor("the input of an adapter", x, (row_count.capacity, in_features))
    for layer, out in lora_weights:
        check_tensor("the output of an adapter", out, (row_count.capacity, out.shape[1]))
        for matrix, size in zip(layer, (in_features, out.shape[1]), strict=True):
            check_tensor("a LoRA matrix", matrix, (mapping.total_rank, size), FLOAT_DTYPES)
    if plan.backends["elementwise"] == "jit":
        size = row_count.capacity * mapping.max_rank
        for kernel in (lora_shrink_kernel, lora_expand_kernel):
            for index, (layer, out) in enumerate(lora_weights):
                matrix, activations = (
                    (layer.down, x) if kernel is lora_shrink_kernel else (layer.up, out)
                )
                plan.add_kernel(
                    "elementwise",
                    kernel,
                    activations,
                    matrix,
                    plan.get_workspace(f"lora_hidden_{index}", size),
                    mapping.tensor,
                    row_count,
                    activations.shape[1],
                    mapping.max_rank,
                    barrier=index + 1 == len(lora_weights),
                )
        return

    def run_reference() -> None:
        start, stop = mapping.tensor[: row_count.value, :, None].unbind(1)
        inactive_ranks = (torch.arange(mapping.total_rank) < start) | (
            torch.arange(mapping.total_rank) >= stop
        )
        for layer, out in lora_weights:
            hidden = (x[: row_count.value] @ layer.down.float().T).masked_fill_(inactive_ranks, 0)
            out[: row_count.value].addmm_(hidden, layer.up.float())

    plan.add_torch_call(run_reference)


def lora_shrink_kernel(
    e: Emitter,
    x: Pointer,
    down: Pointer,
    hidden: Pointer,
    mapping: Pointer,
    row_count: Value,
    in_features: Value,
    max_rank: Value,
) -> None:
    """Compute `hidden[row_count, max_rank]`. A task is NUM_ACCUMULATORS ranks of one row."""
    tasks_per_row = max_rank.ceil_div(NUM_ACCUMULATORS)
    for index in e.parallel_for_static(row_count * tasks_per_row):
        row, task_start = index // tasks_per_row, index % tasks_per_row * NUM_ACCUMULATORS
        start, rank_count = mapping[2 * row], mapping[2 * row + 1] - mapping[2 * row]
        with e.if_then(task_start < rank_count):
            ranks = [(task_start + chain).min(rank_count - 1) for chain in range(NUM_ACCUMULATORS)]
            accumulators = {
                lanes: [e.variable(0.0, lanes) for _ in ranks] for lanes in (e.lanes, 1)
            }
            for k, lanes in e.vectorized_range(in_features):
                values = (x + row * in_features + k).load(lanes)
                for rank, accumulator in zip(ranks, accumulators[lanes], strict=True):
                    matrix_row = down + (start + rank) * in_features + k
                    e.prefetch(matrix_row + NUM_ACCUMULATORS * in_features)  # for the next task
                    accumulator.value = e.fma(values, matrix_row.load(lanes), accumulator.value)
            for rank, vector_sum, scalar_sum in zip(ranks, *accumulators.values(), strict=True):
                hidden[row * max_rank + rank] = vector_sum.value.sum() + scalar_sum.value


def lora_expand_kernel(
    e: Emitter,
    out: Pointer,
    up: Pointer,
    hidden: Pointer,
    mapping: Pointer,
    row_count: Value,
    out_features: Value,
    max_rank: Value,
) -> None:
    """Add `hidden @ up` to `out`. A task is NUM_ACCUMULATORS registers of one output row."""

    def emit_columns(row: Value, column: Value, lanes: int) -> None:
        target, start = out + row * out_features + column, mapping[2 * row]
        accumulator = e.variable(target.load(lanes))
        for rank in e.range(start, mapping[2 * row + 1]):
            matrix_row, weight = (
                up + rank * out_features + column,
                hidden[row * max_rank + rank - start],
            )
            for line in range(0, lanes, CACHE_LINE // up.dtype.itemsize):
                e.prefetch(matrix_row + 2 * lanes + line)  # two tasks ahead
            accumulator.value = e.fma(matrix_row.load(lanes), weight, accumulator.value)
        target.store(accumulator.value)

    step = NUM_ACCUMULATORS * e.lanes
    tasks_per_row = out_features.ceil_div(step)
    for index in e.parallel_for_static(row_count * tasks_per_row):
        row, task_start = index // tasks_per_row, index % tasks_per_row * step
        with e.if_then(task_start + step <= out_features):
            emit_columns(row, task_start, step)
        with e.if_then(task_start + step > out_features):
            for column, lanes in e.vectorized_range(out_features - task_start):
                emit_columns(row, task_start + column, lanes)
