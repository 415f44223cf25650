"""bfloat16 GEMM for many rows, on CPUs with AVX512-BF16 or AMX.

Weights are read in place. Activations are rounded to bfloat16, as in the unpatched model, and
packed into panels in VNNI layout. The generated tile reads a panel as two halves of `[in_features /
2][HALF_PANEL_ROWS][2]`, so that 16 rows are contiguous. oneDNN's brgemm, which is the only path to
AMX but does not prefetch weights, reads it as `[in_features / 2][PANEL_ROWS][2]`.
"""

from dataclasses import dataclass

import torch

from ..jit.dot import dot_bf16_pairs, store_rounded
from ..jit.emitter import Emitter
from ..jit.values import Pointer, Value, concatenate
from ..runtime.plan import Plan, RowCount
from . import brgemm
from .dense import TILE_SIZE, FloatFormat, WeightTile, iter_segments

PANEL_ROWS = 32
HALF_PANEL_ROWS = PANEL_ROWS // 2
K_MULTIPLE = 32  # one row of an AMX tile; oneDNN throws on some remainders
HEADER_SIZE = 32  # bfloat16 slots before each panel, which hold the addresses of brgemm's functions
TILE_OUTPUTS = 8  # outputs per register tile; with more, their addresses spill


def pack_activations(
    plan: Plan, x: torch.Tensor, row_count: RowCount, backend: str
) -> torch.Tensor:
    in_features, panel_count = x.shape[1], -(-len(x) // PANEL_ROWS)
    size = panel_count * (HEADER_SIZE + PANEL_ROWS * in_features)
    packed = plan.get_workspace("packed", size // 2).view(torch.bfloat16)
    plan.add_kernel(
        "linear",
        pack_vnni_kernel,
        x,
        packed,
        row_count,
        in_features,
        None,
        *get_brgemm_addresses(backend),
    )
    return packed


def get_brgemm_addresses(backend: str) -> tuple[int, int]:
    return brgemm.get_bfloat16_addresses() if backend == "brgemm" else (0, 0)


def pack_vnni_kernel(
    e: Emitter,
    x: Pointer,
    packed: Pointer,
    row_count: Value,
    in_features: Value,
    segments: Pointer | None,
    brgemm_address: Value,
    release_address: Value,
) -> None:
    for first_row, segment_rows in iter_segments(e, row_count, segments):
        target = Bf16VnniFormat(torch.bfloat16).get_input_row(e, packed, first_row, in_features)
        _pack_segment(
            e,
            x + first_row * in_features,
            target,
            segment_rows,
            in_features,
            brgemm_address,
            release_address,
        )


def _pack_segment(
    e: Emitter,
    x: Pointer,
    packed: Pointer,
    row_count: Value,
    in_features: Value,
    brgemm_address: Value,
    release_address: Value,
) -> None:
    transpose_buffer = e.allocate_scratch(HALF_PANEL_ROWS * K_MULTIPLE // 2, torch.int32)
    k_steps, stride = (
        in_features // K_MULTIPLE,
        brgemm_address.equals(0).select(e.constant(HALF_PANEL_ROWS), PANEL_ROWS),
    )
    for index in e.parallel_for_static(
        row_count.ceil_div(stride) * stride // HALF_PANEL_ROWS * k_steps
    ):
        first_row, k = index // k_steps * HALF_PANEL_ROWS, index % k_steps * K_MULTIPLE
        panel = Bf16VnniFormat(torch.bfloat16).get_input_row(e, packed, first_row, in_features)
        with e.if_then((k | first_row % PANEL_ROWS).equals(0)):
            panel.view(torch.int64)[0], panel.view(torch.int64)[1] = brgemm_address, release_address
        for r in e.range(0, HALF_PANEL_ROWS):
            values = (x + (first_row + r).min(row_count - 1) * in_features + k).load(K_MULTIPLE)
            store_rounded(e, transpose_buffer.view(torch.bfloat16) + r * K_MULTIPLE, values)
        half = (
            panel
            + HEADER_SIZE
            + first_row % PANEL_ROWS * brgemm_address.equals(0).select(in_features, 2)
        )
        e.transpose(
            transpose_buffer,
            (HALF_PANEL_ROWS, K_MULTIPLE // 2),
            (half + k * stride).view(torch.int32),
            stride,
        )


@dataclass(frozen=True)
class Bf16VnniFormat(FloatFormat):
    uses_brgemm: bool = False

    def get_input_row(self, e: Emitter, x: Pointer, index: Value, in_features: Value) -> Pointer:
        return x + index // PANEL_ROWS * (in_features * PANEL_ROWS + HEADER_SIZE)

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
        in_features, transposed = tile.in_features, e.allocate_scratch(TILE_SIZE * PANEL_ROWS)
        weight, next_weight = self.get_tile_address(tile), self.get_tile_address(next_tile)
        brgemm_address, release_address = x.view(torch.int64)[0], x.view(torch.int64)[1]

        def emit_outputs(
            panel: Pointer, first_output: Value, half_count: int, is_last: Value
        ) -> None:
            weights = [
                weight + (first_output + o).min(output_count - 1) * in_features
                for o in range(TILE_OUTPUTS)
            ]
            next_rows = weight + (first_output + TILE_OUTPUTS) * in_features
            prefetch_address = next_weight.where(
                is_last & (first_output + TILE_OUTPUTS >= output_count), next_rows
            )
            _emit_register_tile(
                e,
                panel,
                weights,
                prefetch_address,
                in_features,
                half_count,
                transposed + first_output * HALF_PANEL_ROWS * half_count,
            )

        for row in e.range(0, row_count, PANEL_ROWS):
            panel = self.get_input_row(e, x, row, in_features) + HEADER_SIZE
            if self.uses_brgemm:
                matrices = (weight, in_features), (panel, PANEL_ROWS), (transposed, PANEL_ROWS)
                brgemm.emit_call(
                    e,
                    brgemm_address,
                    (output_count, PANEL_ROWS, in_features),
                    *matrices,
                    accumulate=False,
                )
                e.transpose(transposed, (TILE_SIZE, PANEL_ROWS), sums + row * TILE_SIZE, TILE_SIZE)
            else:
                for half_count in e.switch(
                    (row_count - row).ceil_div(HALF_PANEL_ROWS).min(2), (1, 2)
                ):
                    for first_output in e.range(0, output_count, TILE_OUTPUTS):
                        emit_outputs(panel, first_output, half_count, row + PANEL_ROWS >= row_count)
                    e.transpose(
                        transposed,
                        (TILE_SIZE, HALF_PANEL_ROWS * half_count),
                        sums + row * TILE_SIZE,
                        TILE_SIZE,
                    )
        if self.uses_brgemm:
            # Otherwise torch assumes a tile configuration that its other ops may change.
            e.call(release_address, 1)


def _emit_register_tile(
    e: Emitter,
    panel: Pointer,
    weights: list[Pointer],
    prefetch_address: Pointer,
    in_features: Value,
    half_count: int,
    results: Pointer,
) -> None:
    """Compute `results[output][row]`, evenly prefetching the next tile's contiguous weights."""
    # Two accumulators per output hide the latency: one per half, or per alternate step.
    accumulators = [[e.variable(0.0, HALF_PANEL_ROWS) for _ in range(2)] for _ in weights]
    for k in e.range(0, in_features, K_MULTIPLE):
        inputs = [
            (panel + (h * in_features + k) * HALF_PANEL_ROWS).view(torch.int32)
            for h in range(half_count)
        ]
        for i in range(K_MULTIPLE // 2):
            if i % 2:
                e.prefetch(prefetch_address + k * TILE_OUTPUTS + i // 2 * K_MULTIPLE)
            values = [(half + i * HALF_PANEL_ROWS).load(HALF_PANEL_ROWS) for half in inputs]
            for weight, output_accumulators in zip(weights, accumulators, strict=True):
                pair = (weight + k).view(torch.int32)[i].broadcast(HALF_PANEL_ROWS)
                for accumulator, value in zip(
                    output_accumulators[i % 2 * (2 - half_count) :], values, strict=False
                ):
                    accumulator.value = dot_bf16_pairs(e, accumulator.value, value, pair)
            e.compiler_fence()
    for output, (first, second) in enumerate(accumulators):
        parts = [first.value, second.value] if half_count == 2 else [first.value + second.value]
        (results + output * HALF_PANEL_ROWS * half_count).store(concatenate(parts))


FORMATS = {  # by backend
    "jit-bfloat16": Bf16VnniFormat(torch.bfloat16),
    "brgemm": Bf16VnniFormat(torch.bfloat16, uses_brgemm=True),
}
