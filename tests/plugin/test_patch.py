import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import assert_close, build_prompts, build_tiny_model, needs_kernels, run_python

import cpullm_ipex
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.ops.runtime.plan import Plan
from cpullm_ipex.plugin.lowering import architectures
from cpullm_ipex.plugin.modules import attention, matchers, replacements

GREEDY_INPUTS = build_prompts(40, 33) | {"max_new_tokens": 8}
# Calls per forward pass of replaced (linears and fused MLPs, norms, attention, experts).
# Attention with a softcap or sinks always runs the original function.
MODULE_CALL_COUNTS = {
    "llama": (11, 5, 2, 0),
    "qwen3": (11, 9, 2, 0),
    "gemma2": (11, 9, 0, 0),
    "phi3": (9, 5, 2, 0),
    "gpt_neox": (9, 5, 2, 0),
    "gpt2": (9, 5, 2, 0),
    "opt": (13, 5, 2, 0),
    "qwen3_moe": (9, 9, 2, 2),
    "gpt_oss": (9, 5, 0, 2),
}


@pytest.fixture
def plans(monkeypatch):
    executed_plans, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda self: executed_plans.append(self) or run(self))
    return executed_plans


def list_module_attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model_type", MODULE_CALL_COUNTS)
@pytest.mark.parametrize("lengths", [(40, 40), (40, 3)], ids=["unpadded", "padded"])
def test_forward_matches_unpatched_model(model_type, backend, lengths, plans):
    model, inputs = build_tiny_model(model_type), build_prompts(*lengths)
    is_unpadded = inputs["attention_mask"].bool()
    with torch.no_grad():
        expected = model(**inputs).logits
        cpullm_ipex.patch(model, backend=backend)
        plans.clear()
        assert_close(model(**inputs).logits[is_unpadded], expected[is_unpadded], 1e-4)
    # A module whose op is on torch runs no plan, except for experts. Neither does padded attention.
    linear_count, norm_count, attention_count, experts_count = MODULE_CALL_COUNTS[model_type]
    counts = {"linear": linear_count, "norm": norm_count}
    if is_unpadded.all():
        counts["attention"] = attention_count
    backends = get_backends(torch.float32, backend).select_for_rows(is_unpadded.numel())
    kernel_plan_count = sum(count for op, count in counts.items() if backends[op] != "torch")
    assert len(plans) == kernel_plan_count + experts_count


@needs_kernels
def test_forward_prefill_uses_paged_attention_and_returns_usable_cache(monkeypatch):
    reference_model, input_ids, calls = build_tiny_model(), build_prompts(27)["input_ids"], []
    model, paged_attention = (
        cpullm_ipex.patch(copy.deepcopy(reference_model)),
        attention.paged_attention,
    )
    monkeypatch.setattr(
        attention, "paged_attention", lambda *args: calls.append(args) or paged_attention(*args)
    )
    with torch.inference_mode():
        cache = model(input_ids[:, :20], use_cache=True).cache
        assert_close(
            model(input_ids[:, 20:], cache=cache).logits, reference_model(input_ids).logits[:, 20:]
        )
    assert len(calls) == 2


@needs_kernels
@pytest.mark.parametrize(("row_count", "expected_plan_count"), [(65, 0), (2, 1)])
def test_small_float32_layers_stay_on_torch_for_many_rows(
    row_count, expected_plan_count, plans, monkeypatch
):
    head = cpullm_ipex.patch(build_tiny_model(), backend="jit").lm_head
    monkeypatch.setattr(replacements, "MIN_FLOAT32_WEIGHT_NUMEL", head.weight.numel() + 1)
    plans.clear()
    with torch.no_grad():
        assert_close(head(x := torch.randn(row_count, 64)), x @ head.weight.T)
    assert len(plans) == expected_plan_count


def test_reused_plans_share_nothing_between_calls_or_threads():
    reference_model = build_tiny_model()
    model, inputs = cpullm_ipex.patch(copy.deepcopy(reference_model)), torch.randn(40, 1, 70, 64)

    def run_forward(candidate, index):
        with torch.inference_mode() if index % 2 == 0 else torch.no_grad():
            return candidate(inputs_embeds=inputs[index, :, : (3, 3, 5, 20, 70)[index % 5]]).logits[
                0
            ]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda index: run_forward(model, index), range(40)))
    assert_close(
        torch.cat(results), torch.cat([run_forward(reference_model, index) for index in range(40)])
    )
    for candidate in (reference_model, model):
        candidate.lm_head.weight.data = -candidate.lm_head.weight.data
        candidate.model.norm.variance_epsilon = 5.0
    assert_close(run_forward(model, 1), run_forward(reference_model, 1))


def test_gradients_fall_back_to_unpatched_layers_and_warn_once(plans, caplog):
    reference_model, input_ids = build_tiny_model(), build_prompts(20)["input_ids"]
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    plans.clear()
    for candidate in (reference_model, model, reference_model, model):
        candidate(input_ids, labels=input_ids).loss.backward()
    assert not plans
    assert all(
        actual.grad.equal(expected.grad)
        for actual, expected in zip(model.parameters(), reference_model.parameters(), strict=True)
    )
    assert sum("no_grad" in message for message in caplog.messages) == 1


def test_patch_copies_no_weights_and_unpatch_restores_attributes():
    model = build_tiny_model()
    before = (
        list_module_attributes(model),
        {name: tensor.data_ptr() for name, tensor in model.state_dict().items()},
    )
    assert cpullm_ipex.patch(cpullm_ipex.patch(model), backend="torch") is model
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before[1]
    assert cpullm_ipex.unpatch(model) is model
    assert list_module_attributes(model) == before[0]
    assert model.model.layers[0].self_attn.config is model.config
    assert cpullm_ipex.describe(model).depth is None


def test_patch_modifies_only_target(plans):
    model = build_tiny_model()
    sibling, config = type(model)(model.config).eval(), model.config.to_dict()
    random_state = torch.get_rng_state()
    cpullm_ipex.patch(model)
    assert torch.get_rng_state().equal(random_state)
    plans.clear()
    sibling.generate(**GREEDY_INPUTS)
    assert not plans
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "sdpa")


@pytest.mark.parametrize("patched_before", [False, True])
def test_patch_is_atomic(patched_before, monkeypatch):
    model = cpullm_ipex.patch(build_tiny_model()) if patched_before else build_tiny_model()
    before, expected, match_norm = (
        list_module_attributes(model),
        model.generate(**GREEDY_INPUTS),
        matchers.match_norm,
    )

    def raise_at_second_layer(module):
        if module is model.model.layers[1].input_layernorm:
            raise MemoryError("at the second layer")
        return match_norm(module)

    monkeypatch.setattr(matchers, "match_norm", raise_at_second_layer)
    with pytest.raises(MemoryError, match="second layer"):
        cpullm_ipex.patch(model)
    assert list_module_attributes(model) == before
    assert model.generate(**GREEDY_INPUTS).equal(expected)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def get_first_layer(model):
    return model.model.layers[0]


CHANGES = {
    "edit": ("program", lambda model: get_first_layer(model).self_attn.v_proj.weight.data.mul_(-1)),
    "assign": (
        "program",
        lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    ),
    "eps": (
        "program",
        lambda model: setattr(get_first_layer(model).input_layernorm, "variance_epsilon", 1.0),
    ),
    "rope": ("program", lambda model: model.model.rotary_emb.inv_freq.mul_(0.5)),
    "hook": (
        "layers",
        lambda model: get_first_layer(model).mlp.up_proj.register_forward_hook(
            lambda *actual: -actual[2]
        ),
    ),
    "wrap": (
        "layers",
        lambda model: setattr(
            get_first_layer(model).mlp, "up_proj", Doubled(get_first_layer(model).mlp.up_proj)
        ),
    ),
    "activation": (
        "layers",
        lambda model: setattr(get_first_layer(model).mlp, "act_fn", torch.nn.Tanh()),
    ),
    "prune": ("layers", lambda model: model.model.layers.pop(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_patching_take_effect(change):
    (depth, apply_change), reference_model = CHANGES[change], build_tiny_model()
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    before = model.generate(**GREEDY_INPUTS)
    apply_change(reference_model)
    apply_change(model)
    assert model.generate(**GREEDY_INPUTS).equal(
        expected := reference_model.generate(**GREEDY_INPUTS)
    )
    assert not before.equal(expected)
    assert cpullm_ipex.describe(model).depth == depth


def test_copies_and_saved_models_are_independent(tmp_path):
    model = cpullm_ipex.patch(build_tiny_model())
    expected, stream = model.generate(**GREEDY_INPUTS), io.BytesIO()
    torch.save(model, stream)
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    copies.append(cpullm_ipex.load(tmp_path))
    model.lm_head.weight.data.zero_()
    for candidate in copies:
        assert candidate.generate(**GREEDY_INPUTS).equal(expected)
        assert cpullm_ipex.describe(candidate).depth == "program"


def test_capturing_hidden_states_keeps_step_program():
    reference_model, inputs = build_tiny_model(), build_prompts(20) | {"output_hidden_states": True}
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    with torch.no_grad():
        assert_close(
            *(
                torch.stack(candidate(**inputs).hidden_states)
                for candidate in (model, reference_model)
            )
        )
    assert cpullm_ipex.describe(model).depth == "program"


def test_verification_rejects_wrong_architecture_spec(monkeypatch):
    monkeypatch.setitem(
        architectures.ARCHITECTURES,
        "MistralForCausalLM",
        architectures.ArchitectureSpec(uses_sliding_window=False),
    )
    description = cpullm_ipex.describe(cpullm_ipex.patch(build_tiny_model("mistral")))
    assert description.depth == "layers"
    assert "logits" in str(description)


def test_modules_are_matched_by_output():
    mlp = get_first_layer(build_tiny_model()).mlp

    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=7))

    assert replacements.build_replacement(mlp, "auto").activation == "silu"
    assert replacements.build_replacement(Clamped(mlp.config), "auto") is None
    assert (
        replacements.build_replacement(
            get_first_layer(build_tiny_model("gemma2")).input_layernorm, "auto"
        ).spec.offset
        == 1
    )
    assert replacements.build_replacement(torch.nn.LayerNorm(9), "auto").spec.centered
    assert replacements.build_replacement(torch.nn.LayerNorm((9, 9)), "auto") is None


def test_describe_reports_unpatched_modules_and_reason():
    description = cpullm_ipex.describe(cpullm_ipex.patch(build_tiny_model("cohere")))
    assert (description.depth, description.left_alone["Embedding"]) == ("layers", 1)
    assert "CohereForCausalLM has no step program" in str(description)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss"])
def test_transposed_weights_keep_shapes_and_values(model_type, tmp_path):
    model = build_tiny_model(model_type)
    before = copy.deepcopy(model.state_dict())
    cpullm_ipex.patch(model).save_pretrained(tmp_path)
    for candidate in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(candidate.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.is_contiguous() for parameter in cpullm_ipex.unpatch(model).parameters())


def test_patch_replaces_encoder_layers():
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=70)
    model, inputs = transformers.BertModel(config).eval(), build_prompts(20, 20)
    with torch.no_grad():
        expected = model(**inputs).last_hidden_state
        assert_close(cpullm_ipex.patch(model)(**inputs).last_hidden_state, expected)
    assert cpullm_ipex.describe(model).replaced["Linear"] == 7


@pytest.mark.parametrize("option", ["quantization", "backend", "kv_cache_dtype", "speculation"])
def test_invalid_option_error_names_option(option):
    with pytest.raises((ValueError, TypeError), match=option):
        cpullm_ipex.patch(build_tiny_model(), **{option: 7})


def test_patch_rejects_non_transformers_module():
    with pytest.raises(TypeError, match="not Linear"):
        cpullm_ipex.patch(torch.nn.Linear(2, 2))


def test_host_without_kernels_runs_step_program_on_torch():
    code = """
import pytest, cpullm_ipex
from support import *
model, options = build_tiny_model(), build_prompts(40, 3) | {"max_new_tokens": 8}
assert model.generate(**options).equal(cpullm_ipex.patch(model).generate(**options))
description = cpullm_ipex.describe(model)
assert (description.depth, description.attention) == ("program", "torch")
with pytest.raises(RuntimeError, match="'jit' cannot run"):
    cpullm_ipex.patch(model, backend="jit")
"""
    assert run_python(code, CPULLM_MAX_ISA="none").stderr.count("Using plain torch") == 1
