"""Norms, rope, gather and adapters."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOAT_DTYPES, TARGETS, assert_close, build_plan, run_plan
from torch.nn import functional

from cpullm_ipex.ops.gather import Indices, gather
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.lora import LoRAMapping, LoRAWeights, add_lora
from cpullm_ipex.ops.rowwise.norm import Norm, norm
from cpullm_ipex.ops.rowwise.rope import rope
from cpullm_ipex.ops.runtime.plan import RowCount


@pytest.mark.parametrize("target", TARGETS)
@given(
    row_count=st.integers(1, 9),
    column_count=st.integers(3, 150),
    dtype=st.sampled_from(FLOAT_DTYPES),
    centered=st.booleans(),
    fused=st.booleans(),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_norm_matches_float64(target, row_count, column_count, dtype, centered, fused, offset):
    x, residual, actual = torch.randn(3, row_count, column_count) + 1
    weight, bias = torch.randn(2, column_count).to(dtype)
    norm_input, scale = (x + residual * fused).double(), weight.double() + offset
    if centered:
        expected = functional.layer_norm(norm_input, (column_count,), scale, bias.double(), 0.01)
    else:
        expected = functional.rms_norm(norm_input, (column_count,), scale, 0.01)
    layer = Norm(weight, 0.01, bias if centered else None, centered, offset)
    norm(
        plan := build_plan(target),
        x,
        RowCount(row_count),
        layer,
        actual,
        residual if fused else None,
    )
    run_plan(plan, target)
    assert_close(actual, expected)
    assert_close(residual if fused else x, norm_input)


@pytest.mark.parametrize("target", TARGETS)
@given(
    num_heads=st.integers(1, 5), pair_count=st.integers(1, 40), unrotated_count=st.integers(0, 9)
)
def test_rope_matches_complex_rotation(target, num_heads, pair_count, unrotated_count):
    x, angle = (
        torch.randn(3, num_heads, 2 * pair_count + unrotated_count),
        torch.randn(3, pair_count),
    )
    rotated = (
        torch.complex(x[..., :pair_count], x[..., pair_count : 2 * pair_count])
        * (1j * angle[:, None]).exp()
    )
    expected = torch.cat([rotated.real, rotated.imag, x[..., 2 * pair_count :]], -1)
    rope(plan := build_plan(target), [x], RowCount(3), torch.stack([angle.cos(), angle.sin()], 1))
    run_plan(plan, target)
    assert_close(x, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_gather_copies_indexed_rows(target, dtype):
    table, indices, actual = torch.randn(9, 37).to(dtype), Indices("row", 4, 9), torch.zeros(4, 37)
    gather(plan := build_plan(target), DenseWeight(table), indices, actual)
    indices.set_indices([8, 0, 8])
    run_plan(plan, target)
    assert actual.equal(torch.stack([table[8], table[0], table[8], 0 * table[0]]).float())


@pytest.mark.parametrize("target", TARGETS)
@given(
    adapter_ids=st.lists(st.sampled_from([None, 0, 1, 2]), min_size=1, max_size=7),
    in_features=st.integers(1, 70),
    output_sizes=st.lists(st.integers(1, 170), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_lora_applies_adapter_per_row(target, adapter_ids, in_features, output_sizes, dtype):
    adapters, x = (
        [range(1), range(1, 10), range(10, 14)],
        torch.randn(len(adapter_ids), in_features),
    )
    layers = [
        LoRAWeights(*(torch.randn(14, n).to(dtype) for n in (in_features, w))) for w in output_sizes
    ]
    outputs = [torch.randn(len(x), column_count) for column_count in output_sizes]
    expected = [actual.double() for actual in outputs]
    for (down, up), result in zip(layers, expected, strict=True):
        for row, adapter_id in enumerate(adapter_ids):
            ranks = [] if adapter_id is None else list(adapters[adapter_id])
            result[row] += down[ranks].double() @ x[row].double() @ up[ranks].double()
    (mapping := LoRAMapping(RowCount(len(x)), adapters)).set_adapters(adapter_ids)
    add_lora(plan := build_plan(target), x, mapping, list(zip(layers, outputs, strict=True)))
    run_plan(plan, target)
    assert_close(torch.cat(outputs, 1), torch.cat(expected, 1))


@pytest.mark.parametrize("index", [-1, 9, 2**70])
def test_indices_reject_out_of_range_value(index):
    with pytest.raises(IndexError, match=f"token id {index} is out of range"):
        Indices("token id", 4, 9).set_indices([1, index])
