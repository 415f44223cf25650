"""Linear layers, with the bias, an activation and a gate fused in."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from ..eager_registry import get_eager_backend
from ..jit.emitter import Emitter
from ..jit.values import Pointer, Value
from ..rowwise.activation import ACTIVATIONS, ClampedGate
from ..rowwise.elementwise import elementwise
from ..runtime.plan import Plan, RowCount, check_tensor
from . import bf16
from .dense import TILE_SIZE, DenseWeight, FloatFormat, WeightTile
from .quantized import IntegerFormat, QuantizedWeight
from .torch_int4 import TorchInt4Layout
from .weight_layout import CHUNK_WEIGHTS, PANEL_SIZE, iter_row_chunks

ROW_BLOCK = 512  # rows in a task; its sums stay in L2
MIN_ROW_BLOCK = 32  # a multiple of every format's panel of rows
TASKS_PER_THREAD = 3  # with fewer tasks, they are made smaller to balance the load

LinearWeight = DenseWeight | QuantizedWeight


def linear(
    plan: Plan,
    x: torch.Tensor,
    row_count: RowCount,
    projections: Sequence[tuple[LinearWeight, torch.Tensor]],
    *,
    activation: str | None = None,
    up: LinearWeight | None = None,
) -> None:
    """Add `out = activation(layer(x)) * up(x)` to `plan` for each (layer, out) in `projections`.

    `x` is `[capacity, in_features]` and each `out` is `[capacity, out_features]`, all float32. Only
    the first `row_count` rows are computed.
    """
    first_layer = projections[0][0]
    for layer, out in projections:
        check_tensor("the input of a linear layer", x, (row_count.capacity, layer.shape[1]))
        check_tensor("the output of a linear layer", out, (row_count.capacity, layer.shape[0]))
        if up and up.shape != layer.shape:
            raise ValueError(f"the up projection has shape {up.shape}, not {layer.shape}")

    if not all(first_layer.has_same_input_packing(layer) for layer, _ in projections) or (
        up and len(projections) > 1
    ):
        for projection in projections:
            linear(plan, x, row_count, [projection], activation=activation, up=up)
    # A checkpoint may mix formats.
    elif up and not (up.format == first_layer.format and up.has_same_input_packing(first_layer)):
        up_output = plan.get_workspace("up", out.numel()).view_as(out)
        linear(plan, x, row_count, projections, activation=activation)
        linear(plan, x, row_count, [(up, up_output)])
        elementwise(plan, out, row_count, out, multiplier=up_output)
    elif any(layer.get_backend(plan) != first_layer.get_backend(plan) for layer, _ in projections):
        for projection in projections:
            linear(plan, x, row_count, [projection], activation=activation)
    elif (backend := first_layer.get_backend(plan)) in ("jit", *bf16.FORMATS):
        vnni_format = bf16.FORMATS.get(backend)
        packed = (
            bf16.pack_activations(plan, x, row_count, backend)
            if vnni_format
            else first_layer.pack_activations(plan, x, row_count)
        )
        up_operands = (up.data, up.bias) if up else (None, None)
        for index, (layer, out) in enumerate(projections, 1):
            descriptor = layer.prefetch_descriptor
            descriptor.streams.extend(up.prefetch_descriptor.streams if up else ())
            plan.add_kernel(
                layer.op,
                gemm_kernel,
                packed,
                layer.data,
                layer.bias,
                *up_operands,
                out,
                row_count,
                *layer.shape,
                None,
                1,
                format=vnni_format or layer.format,
                activation=activation,
                barrier=index == len(projections),
                weights=descriptor,
            )
    else:
        eager = get_eager_backend(backend)

        def run_reference() -> None:
            inputs = x[: row_count.value]
            for layer, out in projections:
                fused = eager.fused_gated_gemm(inputs, layer, up, activation) if up else None
                if fused is not None:
                    out[: row_count.value] = fused
                    continue
                result = gemm_reference(plan, inputs, layer, backend)
                if activation:
                    result = ACTIVATIONS[activation].reference(result)
                if up:
                    result *= gemm_reference(plan, inputs, up, backend)
                out[: row_count.value] = result

        plan.add_torch_call(run_reference)


def gemm_reference(
    plan: Plan, x: torch.Tensor, layer: LinearWeight, backend: str, outputs: range | None = None
) -> torch.Tensor:
    """Return `layer(x)` from the eager `backend`, for the output features in `outputs`.

    Weights of a dtype that the backend does not take are converted to float32 in chunks.
    """
    outputs = range(layer.shape[0]) if outputs is None else outputs
    output_slice = slice(outputs.start, outputs.stop)
    eager = get_eager_backend(backend)
    if isinstance(layer, DenseWeight) and layer.dtype in eager.weight_dtypes:
        result = eager.gemm(x, layer.data[output_slice])
    elif isinstance(layer, QuantizedWeight) and isinstance(layer.layout, TorchInt4Layout):
        result = layer.torch_gemm(x if layer.order is None else x[:, layer.order], outputs)
    else:
        chunks = (outputs[rows] for rows in iter_row_chunks(len(outputs), layer.shape[1]))
        parts = [
            functional.linear(x, _convert_to_float32(plan, layer, slice(r.start, r.stop)))
            for r in chunks
        ]
        result = torch.cat(parts, dim=1)
    return result if layer.bias is None else result.add_(layer.bias[output_slice])


def _convert_to_float32(plan: Plan, layer: LinearWeight, rows: slice) -> torch.Tensor:
    if isinstance(layer, QuantizedWeight):
        return layer.dequantize_rows(rows)
    part = layer.data[rows]  # reuse one buffer: mapping new memory takes longer than filling it
    buffer = plan.get_workspace("float32_weights", max(CHUNK_WEIGHTS, TILE_SIZE * part.shape[1]))
    return buffer[: part.numel()].view_as(part).copy_(part)


def gemm_kernel(
    e: Emitter,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    up: Pointer | None,
    up_bias: Pointer | None,
    out: Pointer,
    row_count: Value,
    out_features: Value,
    in_features: Value,
    segments: Pointer | None,
    num_experts: Value,
    *,
    format: FloatFormat | IntegerFormat,
    activation: str | ClampedGate | None,
) -> None:
    """Emit the GEMM. A task computes TILE_SIZE outputs of ROW_BLOCK rows, and the epilogue.

    With MoE `segments`, each segment of rows has its own expert. `weight` then holds all
    `num_experts`, and `up` is the same matrix, in which each expert's up rows follow its gate rows.
    """
    matrix_count, sums_size = 1 if up is None else 2, ROW_BLOCK * TILE_SIZE
    sums, min_tasks = (
        e.allocate_scratch(matrix_count * sums_size),
        e.thread_count * TASKS_PER_THREAD,
    )
    task_outputs, task_rows = e.constant(TILE_SIZE), e.constant(ROW_BLOCK)
    if segments is None:  # with many threads, split a narrow matrix by rows, or else by panels
        row_partitions = min_tasks.ceil_div(out_features.ceil_div(TILE_SIZE))
        task_rows = (row_count.ceil_div(row_partitions * MIN_ROW_BLOCK).max(1) * MIN_ROW_BLOCK).min(
            ROW_BLOCK
        )
        task_outputs = ((row_partitions > 1) & (row_count <= e.lanes)).select(
            e.constant(PANEL_SIZE), TILE_SIZE
        )
    column_blocks = out_features.ceil_div(task_outputs)
    outputs_per_result = (
        2 if isinstance(activation, ClampedGate) else 1
    )  # outputs that make one result

    up_row_offset = 0 if segments is None else out_features
    expert_rows = out_features * (1 if segments is None else matrix_count)

    def get_weight_tile(index: Value) -> WeightTile:
        """Return tile `index`, counted from this task's first. Gate and up tiles alternate."""
        matrix, row = weight, expert_offset + first_output + index // matrix_count * task_outputs
        if up is not None:
            matrix, row = weight.where((index & 1).equals(0), up), row + (index & 1) * up_row_offset
        return WeightTile(matrix, row, num_experts * expert_rows, in_features)

    def emit_epilogue(row: Value, o: Value, lanes: int) -> Value:
        operands = [
            (sums + m * sums_size + row * TILE_SIZE + o).load(lanes) for m in range(matrix_count)
        ]
        for m, matrix_bias in enumerate((bias, up_bias)):
            if matrix_bias is not None:
                operands[m] += (
                    matrix_bias + expert_offset + m * up_row_offset + first_output + o
                ).load(lanes)
        if isinstance(activation, ClampedGate):
            return activation.emit(
                e, *(operands[0][i if lanes == 2 else slice(i, None, 2)] for i in (0, 1))
            )
        result = ACTIVATIONS[activation].emit(e, operands[0]) if activation else operands[0]
        return result if up is None else result * operands[1]

    for task in e.parallel_for_dynamic(
        column_blocks * (row_count.ceil_div(task_rows) if segments is None else segments[0])
    ):
        column_block, row_block = task % column_blocks, task // column_blocks
        if segments is None:
            expert, first_row = e.constant(0), row_block * task_rows
            block_rows = (row_count - first_row).min(task_rows)
        else:
            expert, first_row, block_rows = (segments[3 * row_block + field] for field in (1, 2, 3))
        first_output, expert_offset = column_block * task_outputs, expert * expert_rows
        inputs, output_count = (
            format.get_input_row(e, x, first_row, in_features),
            (out_features - first_output).min(task_outputs),
        )
        for matrix in e.range(0, matrix_count):
            tile, next_tile = get_weight_tile(matrix), get_weight_tile(matrix + 1)
            format.emit_tile_gemm(
                e, inputs, tile, next_tile, sums + matrix * sums_size, block_rows, output_count
            )
        for row in e.range(0, block_rows):
            target = out + ((first_row + row) * out_features + first_output) // outputs_per_result
            for o, lanes in e.vectorized_range(output_count // outputs_per_result):
                (target + o).store(
                    emit_epilogue(row, o * outputs_per_result, lanes * outputs_per_result)
                )
