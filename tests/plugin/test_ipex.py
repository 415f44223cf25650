"""Parity on the real IPEX. `make test-ipex` builds its environment; elsewhere these are skipped."""

import collections
import copy

import pytest
import torch
from support import FLOAT_DTYPES, assert_close, build_prompts, build_tiny_model

import cpullm_ipex
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.ops import ipex
from cpullm_ipex.package_conflicts import get_ipex_unavailable_reason

SKIP_REASON = get_ipex_unavailable_reason() or ""
pytestmark = pytest.mark.skipif(bool(SKIP_REASON), reason=SKIP_REASON)
FUSED_OPS = {"rmsnorm", "tpp_linear", "tpp_fused_gate_up_proj", "flash_attn_varlen_func"}


@pytest.fixture
def op_counts(monkeypatch):
    counts, ipex_ops = collections.Counter(), ipex.get_ipex_ops()

    class CountingOps:
        def __getattr__(self, name):
            counts[name] += 1
            return getattr(ipex_ops, name)

    monkeypatch.setattr(ipex, "get_ipex_ops", CountingOps)
    return counts


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}),
        ("gpt_neox", {}),
        ("gpt2", {}),
        ("gpt_oss", {"sliding_window": 8}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ipex_greedy_tokens_match_unpatched_model(model_type, config, op_counts):
    reference_model = build_tiny_model(
        model_type, attention="eager", intermediate_size=96, **config
    )
    model = cpullm_ipex.patch(copy.deepcopy(reference_model), backend="ipex")
    inputs = build_prompts(70, 7, 9, 33, 70) | {"max_new_tokens": 12}
    assert model.generate(**inputs).equal(reference_model.generate(**inputs))
    description = cpullm_ipex.describe(model)
    assert (description.depth, description.attention) == ("program", "ipex")
    assert op_counts.keys() >= (
        {*FUSED_OPS, "rotary_position_embedding"} if model_type == "llama" else {"rmsnorm"}
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@torch.no_grad()
def test_layer_error_is_at_most_unpatched_error(dtype, op_counts):
    reference_model, input_ids = (
        build_tiny_model(dtype=dtype, intermediate_size=96),
        build_prompts(50)["input_ids"],
    )
    expected = copy.deepcopy(reference_model).float()(input_ids).logits
    actual = cpullm_ipex.patch(copy.deepcopy(reference_model), backend="ipex")(input_ids).logits
    assert op_counts.keys() >= FUSED_OPS
    assert (
        torch.dist(actual, expected)
        <= torch.dist(reference_model(input_ids).logits, expected) + 2e-4 * expected.norm()
    )


@torch.no_grad()
def test_weight_edit_takes_effect():
    reference_model, input_ids = (
        build_tiny_model(intermediate_size=96),
        build_prompts(50)["input_ids"],
    )
    model = cpullm_ipex.patch(copy.deepcopy(reference_model), backend="ipex")
    model(input_ids)
    for candidate in (reference_model, model):
        candidate.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    # IPEX's exp is approximate.
    assert_close(model(input_ids).logits, reference_model(input_ids).logits, 2e-4)


def test_auto_backend_times_every_ipex_op():
    probe_results = get_backends(torch.float32, "auto").probe_results
    timed_ops = {
        op for (op, name), result in probe_results.items() if name == "ipex" and result.seconds > 0
    }
    assert timed_ops == {"linear_many_rows", "norm", "rope", "attention"}
