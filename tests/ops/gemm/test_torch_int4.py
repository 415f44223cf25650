import pickle
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import LAYOUTS, build_random_weights, run_python

from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.gemm.torch_int4 import TorchInt4Layout
from cpullm_ipex.ops.gemm.weight_layout import WeightLayout
from cpullm_ipex.ops.runtime.plan import Plan, RowCount


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=12)
@given(
    row_count=st.integers(1, 9),
    out_features=st.integers(1, 200),
    in_features=st.integers(1, 300),
    is_permuted=st.booleans(),
)
@example(row_count=2, out_features=1100, in_features=1000, is_permuted=False)  # more than one chunk
def test_torch_layout_preserves_values_and_matches_float64(
    layout, row_count, out_features, in_features, is_permuted
):
    in_features += -in_features % 256 if layout.has_superblock_scales else 0
    order = torch.randperm(in_features) if is_permuted else None
    original, dense = build_random_weights(layout, out_features, in_features, order=order)
    dense = dense[:, order.argsort()] if is_permuted else dense
    layer, row_indices = (
        original.repack_for_backend(for_torch=True),
        torch.randint(out_features, (5,)),
    )
    assert type(layer.layout) is TorchInt4Layout
    assert layer.dequantize_rows(row_indices).equal(original.dequantize_rows(row_indices))
    assert layer.repack_for_backend(for_torch=False).data.equal(original.data)

    x, actual = torch.randn(row_count, in_features).bfloat16(), torch.empty(row_count, out_features)
    linear(plan := Plan({"quantized": "jit"}), x.float(), RowCount(row_count), [(layer, actual)])
    with mock.patch.object(TorchInt4Layout, "unpack", None):  # the weights must not be dequantized
        plan.run()
    assert plan.num_torch_calls == 1
    # Each plane is rounded separately.
    magnitudes = x.double().abs() @ (dense.abs() + dense.abs().mean()).T
    assert ((actual - x.double() @ dense.T).abs() <= 0.01 * magnitudes).all()


def test_pickle_is_portable_across_cpu_capabilities(tmp_path):
    original, dense = build_random_weights(WeightLayout(4), 130, 64)
    (path := tmp_path / "weights").write_bytes(
        pickle.dumps((original.repack_for_backend(for_torch=True), dense))
    )
    code = f"""
import pickle, pathlib
layer, dense = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
print(layer.repack_for_backend(for_torch=True).dequantize_rows(slice(None)).equal(dense.float()))
"""
    assert run_python(code, ATEN_CPU_CAPABILITY="default").stdout.split() == ["True"]
