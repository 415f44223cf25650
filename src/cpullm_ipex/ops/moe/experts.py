"""The MoE op over gated MLPs. Rows are grouped by expert, so that each expert is read once."""

from dataclasses import dataclass

import torch

from ..gemm import bf16
from ..gemm.activation_quantization import CHUNK_SIZE, quantize_activations_kernel
from ..gemm.dense import DenseWeight, pack_activations_kernel
from ..gemm.linear import ROW_BLOCK, LinearWeight, gemm_kernel, gemm_reference
from ..gemm.quantized import QuantizedWeight
from ..gemm.weight_layout import PANEL_SIZE
from ..rowwise.activation import ACTIVATIONS, ClampedGate
from ..runtime.plan import FLOAT_DTYPES, Plan, check_tensor
from .routing import (
    ExpertRouting,
    permute_tokens_kernel,
    sort_by_expert_kernel,
    unpermute_tokens_kernel,
)


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The weights of all experts, with each projection concatenated along `out_features`.

    With a named activation, an expert's gate rows precede its up rows. With a `ClampedGate` they
    alternate.
    """

    gate_up: LinearWeight  # [num_experts * 2 * intermediate_size, hidden_size]
    down: LinearWeight  # [num_experts * hidden_size, intermediate_size]
    activation: str | ClampedGate

    def __post_init__(self) -> None:
        num_experts, hidden_size, intermediate_size = self.dimensions
        shapes = (
            (num_experts * 2 * intermediate_size, hidden_size),
            (num_experts * hidden_size, intermediate_size),
        )
        if (self.gate_up.shape, self.down.shape) != shapes:
            raise ValueError(
                f"expert shapes disagree: gate_up={self.gate_up.shape}, down={self.down.shape}"
            )

    @property
    def dimensions(self) -> tuple[int, int, int]:
        """(num_experts, hidden_size, intermediate_size)"""
        (down_rows, intermediate_size), hidden_size = self.down.shape, self.gate_up.shape[1]
        return down_rows // hidden_size, hidden_size, intermediate_size


def stack_expert_weights(weight: torch.Tensor, bias: torch.Tensor | None) -> DenseWeight:
    """View `[num_experts, out_features, in_features]` as one matrix, without a copy."""
    check_tensor("the experts' weight", weight, (len(weight), *weight.shape[-2:]), FLOAT_DTYPES)
    check_tensor("the experts' bias", bias, weight.shape[:2], FLOAT_DTYPES)
    return DenseWeight(weight.flatten(0, 1), None if bias is None else bias.flatten())


def _select_backend(plan: Plan, layer: ExpertWeights) -> str:
    """Return the backend of the expert GEMMs: "jit", a key of `bf16.FORMATS`, or a torch one."""
    (_, hidden_size, intermediate_size), requested_backend = (
        layer.dimensions,
        layer.down.get_backend(plan),
    )
    if isinstance(layer.gate_up, QuantizedWeight) and isinstance(layer.down, QuantizedWeight):
        # Each expert must start on a panel boundary.
        is_supported = (
            requested_backend == plan.backends["experts"] == "jit"
            and not (hidden_size | intermediate_size) % PANEL_SIZE
        )
        return "jit" if is_supported else "torch-float32"
    if layer.gate_up.format != layer.down.format:
        return "torch-float32"
    if requested_backend.startswith("torch"):
        return requested_backend
    if (
        plan.backends["experts"] != "jit"
        or min(hidden_size, intermediate_size) < 2 * plan.isa.lanes
    ):
        return "torch-float32"
    is_aligned = (
        2 * plan.isa.lanes == bf16.PANEL_ROWS
        and not (hidden_size | intermediate_size) % bf16.K_MULTIPLE
    )
    return requested_backend if is_aligned and requested_backend in bf16.FORMATS else "jit"


def experts(
    plan: Plan, x: torch.Tensor, layer: ExpertWeights, routing: ExpertRouting, out: torch.Tensor
) -> None:
    """Add the MoE op to `plan`: `out[row]` sums its experts' outputs times `topk_weights`."""
    (num_experts, hidden_size, intermediate_size), row_count, top_k = (
        layer.dimensions,
        routing.row_count,
        routing.top_k,
    )
    for name, tensor in (("input", x), ("output", out)):
        check_tensor(f"the {name} of the experts", tensor, (row_count.capacity, hidden_size))
    if routing.num_experts != num_experts:
        raise ValueError(
            f"routing.num_experts={routing.num_experts}, but the layer has {num_experts} experts"
        )
    if (backend := _select_backend(plan, layer)).startswith("torch"):
        plan.add_torch_call(
            lambda: experts_reference(
                plan, x[: row_count.value], layer, routing, out[: row_count.value], backend
            )
        )
        return

    panel_rows, assignment_count = 2 * plan.isa.lanes, row_count.capacity * top_k
    capacity = assignment_count + min(num_experts, assignment_count) * panel_rows

    def get_int64_workspace(name: str, size: int) -> torch.Tensor:
        return plan.get_workspace(name, 2 * size).view(torch.int64)

    slots, segments = (
        get_int64_workspace("slots", assignment_count),
        get_int64_workspace("segments", 1 + 3 * assignment_count),
    )
    # Holds the permuted inputs, and later the results of the down projection.
    permuted = plan.get_workspace("permuted", capacity * hidden_size)
    gated = plan.get_workspace("gated", capacity * intermediate_size)
    packed_workspace = plan.get_workspace(
        "packed", capacity * (max(hidden_size, intermediate_size, CHUNK_SIZE) + panel_rows)
    )
    sort_arguments = (
        routing.topk_ids,
        slots,
        segments,
        get_int64_workspace("cursors", num_experts),
        row_count,
        num_experts,
        top_k,
    )
    plan.add_kernel(
        "experts",
        sort_by_expert_kernel,
        *sort_arguments,
        serial_row_count=row_count,
        max_segment_rows=ROW_BLOCK,
    )
    plan.add_kernel(
        "experts",
        permute_tokens_kernel,
        x,
        slots,
        permuted,
        row_count,
        top_k,
        hidden_size,
        serial_row_count=row_count,
    )

    def pack_activations(source: torch.Tensor, weights: LinearWeight) -> torch.Tensor:
        segment_arguments = (0, weights.shape[1], segments)
        if isinstance(weights, QuantizedWeight):
            packed = packed_workspace.view(torch.int8)
            arguments = (source, weights.order, packed, *segment_arguments)
            plan.add_kernel(
                weights.op,
                quantize_activations_kernel,
                *arguments,
                serial_row_count=row_count,
                activations=weights.format.activations,
            )
        elif backend in bf16.FORMATS:
            packed = packed_workspace.view(torch.bfloat16)
            plan.add_kernel(
                weights.op,
                bf16.pack_vnni_kernel,
                source,
                packed,
                *segment_arguments,
                *bf16.get_brgemm_addresses(backend),
            )
        else:
            packed, deinterleave = packed_workspace, weights.dtype == torch.bfloat16
            plan.add_kernel(
                weights.op,
                pack_activations_kernel,
                source,
                packed,
                *segment_arguments,
                serial_row_count=row_count,
                deinterleave=deinterleave,
            )
        return packed

    for source, weights, activation, target in (
        (permuted, layer.gate_up, layer.activation, gated),
        (gated, layer.down, None, permuted),
    ):
        matrix, has_up_rows = (weights.data, weights.bias), isinstance(activation, str)
        out_features, in_features = (
            weights.shape[0] // num_experts // (1 + has_up_rows),
            weights.shape[1],
        )
        plan.add_kernel(
            weights.op,
            gemm_kernel,
            pack_activations(source, weights),
            *matrix,
            *(matrix if has_up_rows else (None, None)),
            target,
            0,
            out_features,
            in_features,
            segments,
            num_experts,
            format=bf16.FORMATS.get(backend, weights.format),
            activation=activation,
        )
    plan.add_kernel(
        "experts",
        unpermute_tokens_kernel,
        permuted,
        slots,
        routing.topk_weights,
        out,
        row_count,
        top_k,
        hidden_size,
        serial_row_count=row_count,
    )


def experts_reference(
    plan: Plan,
    x: torch.Tensor,
    layer: ExpertWeights,
    routing: ExpertRouting,
    out: torch.Tensor,
    backend: str,
) -> None:
    def run_projection(source: torch.Tensor, weights: LinearWeight) -> torch.Tensor:
        out_features = weights.shape[0] // routing.num_experts
        expert_outputs = range(expert * out_features, (expert + 1) * out_features)
        return gemm_reference(plan, source, weights, backend, expert_outputs)

    out.zero_()
    topk_ids = routing.topk_ids[: len(x)]
    for expert in topk_ids.unique().tolist():
        rows, topk_indices = (topk_ids == expert).nonzero(as_tuple=True)
        gate_up = run_projection(x[rows], layer.gate_up)
        if isinstance(layer.activation, str):
            gate, up = gate_up.chunk(2, dim=1)
            gated = ACTIVATIONS[layer.activation].reference(gate) * up
        else:
            gated = layer.activation.reference(gate_up[:, ::2], gate_up[:, 1::2])
        out.index_add_(
            0,
            rows,
            run_projection(gated, layer.down) * routing.topk_weights[rows, topk_indices, None],
        )
