import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import FLOAT_DTYPES, TARGETS, assert_close, build_plan, needs_kernels, run_plan
from torch.nn import functional

from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.hardware import host
from cpullm_ipex.ops.runtime.plan import RowCount


def build_random_layer(out_features, in_features, dtype):
    return DenseWeight(
        torch.randn(out_features, in_features).to(dtype), torch.randn(out_features).to(dtype)
    )


def linear_reference(x, layer):
    return x.double() @ layer.data.double().T + layer.bias.double()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@given(
    num_rows=st.integers(0, 70),
    out_features=st.integers(1, 200),
    in_features=st.integers(32, 300),
    threads=st.integers(1, 5),
)
@example(num_rows=1, out_features=49, in_features=33, threads=2)
@example(num_rows=1100, out_features=50, in_features=47, threads=3)
def test_linear_matches_float64_at_any_shape(
    target, dtype, num_rows, out_features, in_features, threads
):
    x, layer = (
        torch.randn(num_rows + 3, in_features),
        build_random_layer(out_features, in_features, dtype),
    )
    x[num_rows:] = torch.nan
    plan, actual, row_count = (
        build_plan(target),
        torch.zeros(num_rows + 3, out_features),
        RowCount(num_rows + 3),
    )
    linear(plan, x, row_count, [(layer, actual)])
    row_count.value = num_rows
    run_plan(plan, target, threads)
    assert_close(actual[:num_rows], linear_reference(x[:num_rows], layer))
    assert not actual[num_rows:].any()


@needs_kernels
@pytest.mark.parametrize("in_features", range(1, 34, 4))
def test_linear_supports_in_features_below_two_vectors(in_features):
    x, layer, actual = (
        torch.randn(5, in_features),
        build_random_layer(7, in_features, torch.bfloat16),
        torch.empty(5, 7),
    )
    linear(plan := build_plan(host.get_isa().name), x, RowCount(5), [(layer, actual)])
    plan.run()
    assert_close(actual, linear_reference(x, layer))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", functional.silu),
        ("relu", functional.relu),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    ],
)
def test_fused_gate_matches_float64(target, name, function):
    x = torch.randn(37, 70) * torch.logspace(-2, 2, 37)[:, None]
    gate, up = (build_random_layer(101, 70, torch.bfloat16) for _ in range(2))
    plan, actual = build_plan(target), torch.empty(37, 101)
    linear(plan, x, RowCount(37), [(gate, actual)], activation=name, up=up)
    run_plan(plan, target)
    expected = function(linear_reference(x, gate)) * linear_reference(x, up)
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert_close(actual_row, expected_row)


@pytest.mark.parametrize("target", TARGETS)
def test_nan_input_affects_only_its_row(target):
    x, layer, actual = (
        torch.randn(40, 64),
        build_random_layer(50, 64, torch.float32),
        torch.empty(40, 50),
    )
    x[3, 5] = x[39, 63] = torch.nan
    linear(plan := build_plan(target), x, RowCount(40), [(layer, actual)])
    run_plan(plan, target)
    assert actual.isnan().any(1).nonzero().flatten().tolist() == [3, 39]


@pytest.mark.parametrize(
    ("x", "actual", "message"),
    [
        (torch.zeros(4, 63), torch.zeros(4, 8), r"input .* shape \(4, 63\)"),
        (torch.zeros(3, 64), torch.zeros(4, 8), r"input .* shape \(3, 64\)"),
        (torch.zeros(4, 64), torch.zeros(4, 7), r"output .* shape \(4, 7\)"),
        (torch.zeros(4, 64).half(), torch.zeros(4, 8), "float16"),
        (torch.zeros(64, 4).T, torch.zeros(4, 8), "contiguous"),
        (torch.zeros(4, 64, device="meta"), torch.zeros(4, 8), "CPU"),
    ],
)
def test_linear_rejects_invalid_tensors(x, actual, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear(
            build_plan("torch"),
            x,
            RowCount(4),
            [(build_random_layer(8, 64, torch.float32), actual)],
        )


def test_row_count_rejects_value_above_capacity():
    with pytest.raises(ValueError, match="5 rows do not fit"):
        RowCount(4).value = 5
