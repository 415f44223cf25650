"""The bfloat16 GEMM. A NumPy fake replaces oneDNN's brgemm, which not every CPU supports."""

import copy
import ctypes
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    build_isa_with_target_shape,
    build_prompts,
    build_tiny_model,
    has_brgemm,
    needs_kernels,
)

import cpullm_ipex
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.ops.dispatch.probe import ProbeResult
from cpullm_ipex.ops.gemm import brgemm
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.runtime.plan import Plan, RowCount
from cpullm_ipex.plugin import description, state
from cpullm_ipex.plugin.modules import attention, replacements

pytestmark = needs_kernels


def view_matrix(address, element_type, shape, stride):
    element_count = (shape[0] - 1) * stride + shape[1]
    flat = np.ctypeslib.as_array((element_type * element_count).from_address(address))
    return np.lib.stride_tricks.as_strided(flat, shape, (stride * flat.itemsize, flat.itemsize))


@pytest.fixture
def brgemm_calls(monkeypatch):
    calls = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 11)
    def gemm(m, n, k, lda, ldb, ldc, accumulate, a, b, c, vnni):
        left = view_matrix(a, ctypes.c_uint16, (m, k), lda)
        pairs = view_matrix(b, ctypes.c_uint16, (k // 2, 2 * n), 2 * ldb).reshape(k // 2, n, 2)
        left, right = ((x.astype(np.uint32) << 16).view(np.float32) for x in (left, pairs))
        view_matrix(c, ctypes.c_float, (m, n), ldc)[:] = (
            view_matrix(c, ctypes.c_float, (m, n), ldc) if accumulate else 0
        ) + left @ right.transpose(0, 2, 1).reshape(k, n)
        calls.append(("gemm", accumulate, vnni, k % 32))

    release = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda vnni: calls.append(("release", vnni)))
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in (gemm, release)]
    monkeypatch.setattr(brgemm, "get_bfloat16_addresses", lambda: addresses)
    yield calls
    del gemm, release  # keeps the callbacks alive during the test


def assert_linear_matches_float64(backend, row_count, out_features, in_features, isa=None):
    x, actual = torch.randn(row_count, in_features), torch.empty(row_count, out_features)
    gate, up = (
        DenseWeight(torch.randn(out_features, in_features).bfloat16(), torch.randn(out_features))
        for _ in range(2)
    )
    plan = Plan({"linear": backend}, isa)
    linear(plan, x, RowCount(row_count), [(gate, actual)], activation="relu", up=up)
    plan.run()
    gate_output, up_output = (
        x.bfloat16().double() @ w.data.double().T + w.bias for w in (gate, up)
    )
    assert_close(actual, gate_output.relu() * up_output)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("shape", [(1, 5, 32), (33, 49, 96), (530, 100, 64)], ids=str)
def test_brgemm_calls_follow_onednn_conventions(brgemm_calls, target, shape):
    assert_linear_matches_float64("brgemm", *shape, build_isa_with_target_shape(target))
    assert set(brgemm_calls) == {("gemm", 0, 1, 0), ("release", 1)}
    assert brgemm_calls[-1][0] == "release"


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@settings(max_examples=25)
@given(row_count=st.integers(1, 100), out_features=st.integers(1, 150), k_steps=st.integers(2, 9))
@example(row_count=530, out_features=49, k_steps=3)
def test_jit_tile_matches_float64_at_any_shape(target, row_count, out_features, k_steps):
    assert_linear_matches_float64(
        "jit-bfloat16", row_count, out_features, 32 * k_steps, build_isa_with_target_shape(target)
    )


def test_libtorch_exports_bfloat16_brgemm():
    assert all(brgemm.get_bfloat16_addresses())


def test_onednn_brgemm_matches_float64():
    probe_result = get_backends(torch.bfloat16, "auto").probe_results.get(
        ("linear_many_rows", "brgemm")
    )
    if probe_result is None or probe_result.failure:
        pytest.skip("this CPU has no bfloat16 GEMM")
    assert_linear_matches_float64("brgemm", 70, 100, 96)


def test_bfloat16_brgemm_is_not_called_while_mkldnn_is_disabled(brgemm_calls, monkeypatch):
    if not has_brgemm():
        pytest.skip("this host has no brgemm")
    probed = get_backends(torch.bfloat16, "jit")
    amx_table = dataclasses.replace(
        probed,
        selected=probed.selected | {"linear_many_rows": "brgemm", "attention": "brgemm-bfloat16"},
        probe_results={("linear_many_rows", "jit-bfloat16"): ProbeResult()},
    )
    for module in (attention, description, replacements, state):
        monkeypatch.setattr(module, "get_backends", lambda dtype, backend: amx_table)
    reference_model = build_tiny_model(dtype=torch.bfloat16, head_dim=32, num_hidden_layers=1)
    model, ids = cpullm_ipex.patch(copy.deepcopy(reference_model)), build_prompts(20)["input_ids"]
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    with torch.no_grad():
        expected = reference_model.float()(ids).logits[:, -1]
        for enabled in (True, False, True):  # the first pass builds and keeps brgemm plans
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
            for compute_logits in (
                lambda: model.generate(ids, **options).logits[0],
                lambda: model(ids).logits[:, -1],
            ):
                brgemm_calls.clear()
                assert_close(compute_logits(), expected, 2**-5)
                assert any(call[0] == "gemm" for call in brgemm_calls) == enabled
            actual = cpullm_ipex.describe(model).backends["linear_many_rows"]
            assert actual == ("brgemm" if enabled else "jit-bfloat16")
