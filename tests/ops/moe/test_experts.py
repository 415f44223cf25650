import dataclasses

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import TARGETS, assert_close, build_plan, needs_kernels, run_plan
from torch.nn import functional

from cpullm_ipex.ops.gemm.torch_int4 import TorchInt4Layout
from cpullm_ipex.ops.moe.experts import ExpertWeights, experts, stack_expert_weights
from cpullm_ipex.ops.moe.routing import ExpertRouting, route_tokens
from cpullm_ipex.ops.quantization.quantize import quantize
from cpullm_ipex.ops.rowwise.activation import ClampedGate
from cpullm_ipex.ops.rowwise.elementwise import elementwise
from cpullm_ipex.ops.runtime.plan import RowCount


def quantize_activations(x, bits):
    """Round `x` to int8 with a power-of-two scale per span, as the quantized GEMM does."""
    span_size = 16 if bits == 8 else 32
    spans = functional.pad(x, (0, -len(x) % 32)).view(-1, 32 // span_size, span_size)
    scales = (spans.abs().amax(-1, keepdim=True) / 127.25).clamp(min=2**-126).log2().ceil().exp2()
    scales = scales.maximum(scales[:, :1] / 8)
    return ((spans / scales).round() * scales).flatten()[: len(x)]


def get_expert_parameters(weights, expert, num_experts):
    out_features = weights.shape[0] // num_experts
    outputs = slice(expert * out_features, (expert + 1) * out_features)
    return weights.dequantize_rows(outputs).double(), weights.bias[outputs].double()


def project_float64(weights, expert, num_experts, x):
    matrix, bias = get_expert_parameters(weights, expert, num_experts)
    return matrix @ x + bias


def project_int8(weights, expert, num_experts, x):
    return project_float64(
        weights, expert, num_experts, quantize_activations(x, weights.layout.bits)
    )


def project_bfloat16(weights, expert, num_experts, x):
    """Round the input, and the output of each plane of nibbles, as torch's int4 GEMM does."""
    matrix, bias = get_expert_parameters(weights, expert, num_experts)
    planes = [matrix]
    if weights.layout.bits == 8:
        outputs = range(expert * len(matrix), (expert + 1) * len(matrix))
        stored = weights.layout.unpack(weights.data, outputs, len(x))
        scales = stored.scales.double().repeat_interleave(32, 1)[:, : len(x)]
        low_plane = ((stored.values & 15) - 8) * scales
        planes = [matrix - low_plane, low_plane]
    return sum((plane @ x.bfloat16().double()).bfloat16().double() for plane in planes) + bias


def iter_expert_activations(x, logits, layer, top_k, normalize, project):
    """Yield (expert, routing weight, input of the down projection) for the row `x`."""
    topk_weights, topk_ids = logits.double().softmax(0).topk(top_k)
    topk_weights = topk_weights / topk_weights.sum() if normalize else topk_weights
    for expert, topk_weight in zip(topk_ids.tolist(), topk_weights, strict=True):
        gate_up = project(layer.gate_up, expert, len(logits), x.double())
        if layer.activation == "silu":
            gated = functional.silu(gate_up[: len(gate_up) // 2]) * gate_up[len(gate_up) // 2 :]
        else:
            gate = gate_up[::2].clamp(max=(limit := layer.activation.limit))
            gated = gate * (1.7 * gate).sigmoid() * (gate_up[1::2].clamp(-limit, limit) + 1)
        yield expert, topk_weight, gated


def compute_expected_row(x, logits, layer, top_k, normalize, project=project_float64):
    activations = iter_expert_activations(x, logits, layer, top_k, normalize, project)
    return sum(
        topk_weight * project(layer.down, expert, len(logits), gated)
        for expert, topk_weight, gated in activations
    )


def compute_tie_error(x, logits, layer):
    """Bound the output error from activations that float32 may round to the other side of a tie.

    It is zero for a row without such an activation.
    """
    error, bits = 0, layer.down.layout.bits
    for expert, topk_weight, gated in iter_expert_activations(
        x, logits, layer, 2, True, project_int8
    ):
        margin = 2e-6 * gated.abs().max() * gated.sign()
        gap = quantize_activations(gated + margin, bits) - quantize_activations(
            gated - margin, bits
        )
        matrix, _ = get_expert_parameters(layer.down, expert, len(logits))
        error += topk_weight * matrix.abs() @ gap.abs()
    return error


def build_experts(num_experts, hidden_size, intermediate_size, activation, bits=None):
    def build_weight(*shape):
        dense = stack_expert_weights(
            torch.randn(num_experts, *shape).bfloat16(), torch.randn(num_experts, shape[0])
        )
        if not bits:
            return dense
        weights = quantize(
            {"quantized": "torch"}, dense.dequantize_rows, dense.shape, bits, torch.bfloat16
        )
        return dataclasses.replace(weights, bias=dense.bias)

    return ExpertWeights(
        build_weight(2 * intermediate_size, hidden_size),
        build_weight(hidden_size, intermediate_size),
        activation,
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ["silu", ClampedGate(7.0, 1.7)], ids=["silu", "clamped"])
@settings(max_examples=15)
@given(
    row_count=st.integers(1, 60),
    num_experts=st.integers(2, 19),
    sizes=st.tuples(st.integers(32, 100), st.integers(32, 100)),
    normalize=st.booleans(),
)
@example(row_count=600, num_experts=2, sizes=(33, 47), normalize=True)
def test_experts_match_row_by_row_reference(
    target, activation, row_count, num_experts, sizes, normalize
):
    hidden_size, top_k = sizes[0], min(num_experts, 3)
    layer, routing = (
        build_experts(num_experts, *sizes, activation),
        ExpertRouting(RowCount(row_count + 2), num_experts, top_k),
    )
    (x, actual), logits = (
        torch.randn(2, row_count + 2, hidden_size),
        torch.randn(row_count + 2, num_experts),
    )
    expected = [
        compute_expected_row(x[i], logits[i], layer, top_k, normalize) for i in range(row_count)
    ]
    route_tokens(plan := build_plan(target), logits, routing, normalize)
    experts(plan, x, layer, routing, actual)
    routing.row_count.value = row_count
    run_plan(plan, target, thread_count=3)
    assert_close(actual[:row_count], torch.stack(expected))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("activation", "bits"), [("silu", 4), (ClampedGate(70.0, 1.7), 8)], ids=str
)
@settings(max_examples=10)
@given(
    row_count=st.integers(1, 40),
    num_experts=st.integers(2, 7),
    panel_counts=st.tuples(*[st.integers(2, 9)] * 2),
)
@example(row_count=600, num_experts=2, panel_counts=(4, 5))
def test_quantized_experts_may_start_on_any_panel(
    target, activation, bits, row_count, num_experts, panel_counts
):
    layer = build_experts(
        num_experts, hidden_size := 16 * panel_counts[0], 16 * panel_counts[1], activation, bits
    )
    (x, actual), logits = (
        torch.randn(2, row_count, hidden_size),
        torch.randn(row_count, num_experts),
    )
    # Equal maxima give both spans of a group one scale, so the first GEMM's integer sum is exact.
    x.clamp_(-3.9, 3.9)[:, ::16] = 3.9
    project, tie_error = project_float64, 0  # torch does not quantize activations
    if target != "torch":
        project = project_int8
        tie_error = torch.stack(
            [compute_tie_error(x[i], logits[i], layer) for i in range(row_count)]
        )
    expected = torch.stack(
        [compute_expected_row(x[i], logits[i], layer, 2, True, project) for i in range(row_count)]
    )
    route_tokens(
        plan := build_plan(target),
        logits,
        routing := ExpertRouting(RowCount(row_count), num_experts, 2),
        True,
    )
    experts(plan, x, layer, routing, actual)
    run_plan(plan, target, thread_count=3)
    assert ((actual - expected).abs() - tie_error).max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("bits", [4, 8])
def test_torch_layout_experts_may_start_within_tile(bits, monkeypatch):
    original, routing = build_experts(5, 80, 48, "silu", bits), ExpertRouting(RowCount(9), 5, 2)
    layer = ExpertWeights(
        *(w.repack_for_backend(for_torch=True) for w in (original.gate_up, original.down)), "silu"
    )
    (x, actual), logits = torch.randn(2, 9, 80), torch.randn(9, 5)
    expected = torch.stack(
        [
            compute_expected_row(x[i], logits[i], original, 2, True, project_bfloat16)
            for i in range(9)
        ]
    )
    monkeypatch.setattr(TorchInt4Layout, "unpack", None)  # the weights must not be dequantized
    route_tokens(plan := build_plan("torch"), logits, routing, True)
    experts(plan, x, layer, routing, actual)
    plan.run()
    assert_close(actual, expected, 2**-8)  # a bfloat16 tie may round either way
    assert torch.dist(actual, expected) <= 5e-4 * expected.norm()


@needs_kernels
@pytest.mark.parametrize("activation", ["silu", ClampedGate(7.0, 1.7)], ids=["silu", "clamped"])
@pytest.mark.parametrize(("row_count", "num_experts"), [(37, 5), (600, 2)])
def test_experts_use_bfloat16_gemm_for_many_rows(activation, row_count, num_experts):
    layer, routing = (
        build_experts(num_experts, 96, 64, activation),
        ExpertRouting(RowCount(row_count), num_experts, 2),
    )
    (x, actual), logits = (
        torch.randn(2, row_count, 96).bfloat16().float(),
        torch.randn(row_count, num_experts),
    )
    expected = torch.stack(
        [compute_expected_row(x[i], logits[i], layer, 2, True) for i in range(row_count)]
    )
    plan = build_plan("avx512")
    plan.backends["linear"] = "jit-bfloat16"
    route_tokens(plan, logits, routing, True)
    experts(plan, x, layer, routing, actual)
    run_plan(plan, "avx512", thread_count=3)
    assert 1e-4 < (actual - expected).abs().max() / expected.abs().max() < 2**-7


@pytest.mark.parametrize("target", TARGETS)
def test_nan_router_logits_yield_valid_expert_ids(target):
    routing = ExpertRouting(RowCount(1), 5, 3)
    route_tokens(plan := build_plan(target), torch.full((1, 5), torch.nan), routing, normalize=True)
    run_plan(plan, target)
    assert set(routing.topk_ids.flatten().tolist()) <= set(range(5))
    assert routing.topk_weights.isnan().all()


def test_routing_rejects_out_of_range_expert():
    with pytest.raises(IndexError, match="from 0 to 4"):
        ExpertRouting(RowCount(1), 5, 1).set_routing(torch.tensor([[5]]), torch.ones(1, 1))


@pytest.mark.parametrize("target", TARGETS)
@given(part_count=st.integers(1, 4), column_count=st.integers(1, 40))
def test_elementwise_accepts_strided_views(target, part_count, column_count):
    x, multiplier, _ = torch.randn(5, part_count, 3, column_count).unbind(2)
    actual, options = (
        torch.randn(5, part_count, column_count),
        {"scale": 3.0, "softcap": 2.0, "activation": "silu"},
    )
    expected = actual + functional.silu(2 * (x.double() * 1.5).tanh()) * multiplier
    elementwise(
        plan := build_plan(target),
        x,
        RowCount(5),
        actual,
        multiplier=multiplier,
        accumulate=True,
        **options,
    )
    run_plan(plan, target)
    assert_close(actual, expected)
