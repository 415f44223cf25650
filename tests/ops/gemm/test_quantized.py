import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import LAYOUTS, TARGETS, assert_close, build_plan, build_random_weights, run_plan
from torch.nn import functional

from cpullm_ipex.ops.gather import Indices, gather
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.gemm.quantized import QuantizedWeight
from cpullm_ipex.ops.gemm.weight_layout import QuantizedValues, WeightLayout
from cpullm_ipex.ops.quantization.quantize import quantize
from cpullm_ipex.ops.runtime.plan import Plan, RowCount

F16, I8 = torch.float16, torch.int8
KERNEL_TARGETS = TARGETS[:-1]


def build_exact_activations(row_count, in_features, max_value=127):
    """Return activations that int8 represents exactly: each group of 32 contains `max_value`."""
    quantized = torch.randint(-max_value, max_value + 1, (row_count, -(-in_features // 32), 32))
    quantized[..., 0] = max_value
    return (
        (quantized * 2.0 ** torch.randint(-9, 0, (*quantized.shape[:2], 1)))
        .flatten(1)[:, :in_features]
        .clone()
    )


def run_linear(target, x, layer, threads=None, **options):
    plan, actual = build_plan(target), torch.empty(len(x), layer.shape[0])
    linear(plan, x.contiguous(), RowCount(len(x)), [(layer, actual)], **options)
    run_plan(plan, target, threads)
    return actual


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=12)
@given(
    row_count=st.integers(1, 20), out_features=st.integers(1, 150), in_features=st.integers(1, 600)
)
@example(row_count=600, out_features=49, in_features=33)
def test_quantized_linear_and_gather_match_float64(
    target, layout, row_count, out_features, in_features
):
    in_features += -in_features % 256 if layout.has_superblock_scales else 0
    (layer, dense), x = (
        build_random_weights(layout, out_features, in_features),
        build_exact_activations(row_count, in_features),
    )
    assert_close(run_linear(target, x, layer, threads=3), x.double() @ dense.T)

    plan, indices, actual = (
        build_plan(target),
        Indices("row", 3, out_features),
        torch.empty(3, in_features),
    )
    indices.set_indices(row_indices := [out_features - 1, 0, out_features // 2])
    gather(plan, layer, indices, actual)
    run_plan(plan, target)
    assert_close(actual, dense[row_indices])


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize(
    ("bits", "value", "is_int16"),
    [
        (4, 15, False),
        (4, 0, False),
        *((8, value, flag) for value in (-128, 127) for flag in (False, True)),
    ],
)
def test_extreme_operands_do_not_saturate(target, is_int16, bits, value):
    parts = QuantizedValues(torch.full((16, 64), value, dtype=I8), torch.ones(16, 2))
    data = WeightLayout(bits).pack(16, 64, lambda row_count: parts)
    # A span of zeros has the smallest scale.
    halves = torch.tensor([[127.0, 127], [127, 0], [0, 127]])
    x = torch.cat([halves, -halves]).repeat_interleave(16, 1).repeat(1, 2)
    actual = run_linear(
        target,
        x,
        QuantizedWeight(data, WeightLayout(bits), (16, 64), uses_int16_activations=is_int16),
    )
    assert actual.equal(x.sum(1, keepdim=True).expand(-1, 16) * (value - 8 * (bits == 4)))


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=10)
@given(min_exponent=st.integers(-100, 60), exponent_range=st.integers(1, 30))
def test_activation_error_is_at_most_half_scale(target, layout, min_exponent, exponent_range):
    magnitudes = 2.0 ** torch.randint(min_exponent, min_exponent + exponent_range, (5, 16, 1))
    x, (layer, dense) = (
        (torch.randn(5, 16, 16) * magnitudes).flatten(1),
        build_random_weights(layout, 20, 256),
    )
    # A scale is less than twice the smallest one that covers its group.
    half_scales = x.double().view(5, 8, 32).abs().amax(2).repeat_interleave(32, 1) / 127
    assert (
        (run_linear(target, x, layer) - x.double() @ dense.T).abs() <= half_scales @ dense.abs().T
    ).all()


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_int8_outlier_keeps_finer_scale_in_other_span(target):
    layer, dense = build_random_weights(WeightLayout(8), 16, 64)
    x = torch.randint(-127, 128, (1, 64)).float()
    x[0, :16], x[0, 48:] = 0, 0
    x[0, 0], x[0, 63] = 127 * 8, 127 * 8
    # With one scale per group, the small inputs would be rounded to multiples of 8.
    scale = layer.layout.unpack(layer.data, range(16), 64).scales.abs().max()
    assert (run_linear(target, x, layer) - x.double() @ dense.T).abs().max() < 5 * scale


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_int16_activations_reduce_error(target):
    x = torch.randn(5, 100)
    for is_int16, low, high in ((False, 1e-3, 1e-2), (True, 0, 1e-4)):
        layer, dense = build_random_weights(
            WeightLayout(8), 70, 100, uses_int16_activations=is_int16
        )
        expected = x.double() @ dense.T
        assert low < (run_linear(target, x, layer) - expected).norm() / expected.norm() < high


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize(("bits", "is_int16"), [(4, False), (8, False), (8, True)])
def test_rows_are_batch_invariant_and_isolate_nan(target, bits, is_int16):
    (layer, _), x = (
        build_random_weights(WeightLayout(bits), 70, 100, uses_int16_activations=is_int16),
        torch.randn(11, 100),
    )
    x[1, 20], x[2, 0], x[3, 31], x[4, 99], x[5] = -torch.nan, torch.inf, -torch.inf, torch.nan, 0
    batched = run_linear(target, x, layer)
    unbatched = torch.cat([run_linear(target, row[None], layer) for row in x])
    torch.testing.assert_close(batched, unbatched, rtol=0, atol=0, equal_nan=True)
    assert batched.isnan().all(1).tolist() == [1 <= row <= 4 for row in range(11)]
    assert not batched[5].any()


@pytest.mark.parametrize("target", TARGETS)
def test_permuted_columns_match_float64(target):
    order, stored = torch.randperm(70), build_exact_activations(3, 70)
    layer, dense = build_random_weights(WeightLayout(4), 20, 70, order=order)
    assert_close(run_linear(target, stored[:, order.argsort()], layer), stored.double() @ dense.T)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("up_layout", [WeightLayout(4), WeightLayout(8), None], ids=str)
def test_gate_and_up_may_differ_in_format(target, up_layout):
    x, bias = build_exact_activations(6, 64), torch.randn(50)
    gate, gate_dense = build_random_weights(WeightLayout(4), 50, 64, bias=bias)
    up, up_dense = build_random_weights(up_layout or WeightLayout(8), 50, 64)
    plan, actual = build_plan(target), torch.empty(6, 50)
    up = up if up_layout else DenseWeight(up_dense.float())
    linear(plan, x, RowCount(6), [(gate, actual)], activation="relu", up=up)
    plan.run()
    assert_close(
        actual, functional.relu(x.double() @ gate_dense.T + bias) * (x.double() @ up_dense.T)
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [4, 8])
def test_searched_scales_beat_plain_rounding(target, bits, monkeypatch):
    monkeypatch.setattr(
        "cpullm_ipex.ops.quantization.quantize.Plan", lambda table: build_plan(target)
    )
    weight = torch.randn(100, 250).bfloat16()
    weight[3] = 0
    actual = quantize({}, weight.__getitem__, (100, 250), bits, torch.bfloat16).dequantize_rows(
        slice(None)
    )
    groups, half_range = functional.pad(weight.float(), (0, 6)).view(100, 8, 32), 2 ** (bits - 1)
    scale = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -half_range
    round_to_nearest = (
        (groups / scale).nan_to_num().round().clamp(-half_range, half_range - 1) * scale
    ).flatten(1)[:, :250]
    assert (actual - weight).square().sum() < 0.95 * (round_to_nearest - weight).square().sum()
    assert not actual[3].any()

    weight[7, 7] = torch.nan
    with pytest.raises(ValueError, match="infinite or NaN"):
        quantize({}, weight.__getitem__, (100, 250), bits, torch.bfloat16)


def test_quantized_weight_rejects_invalid_arguments():
    layer, _ = build_random_weights(WeightLayout(4), 48, 64)
    with pytest.raises(ValueError, match="quantized data has shape"):
        QuantizedWeight(layer.data, layer.layout, (49, 64))
    with pytest.raises(ValueError, match="uses_int16_activations requires 8-bit"):
        QuantizedWeight(layer.data, layer.layout, (48, 64), uses_int16_activations=True)
    with pytest.raises(IndexError, match="order must hold column indices"):
        QuantizedWeight(layer.data, layer.layout, (48, 64), order=torch.arange(64) + 1)
    with pytest.raises(ValueError, match="the table has 48 rows"):
        gather(Plan({}), layer, Indices("row", 1, 49), torch.empty(1, 64))
