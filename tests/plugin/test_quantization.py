import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from quantized_reference import assert_logits_match_reference
from support import (
    SMALL_MODEL_NAME,
    assert_close,
    build_prompts,
    build_tiny_model,
    compute_kl_divergence,
    needs_kernels,
)

import cpullm_ipex
from cpullm_ipex.bench.quality import measure_quality, read_windows
from cpullm_ipex.ops.dispatch.backends import TORCH_BACKENDS, BackendTable
from cpullm_ipex.ops.gemm.torch_int4 import TorchInt4Layout
from cpullm_ipex.ops.gemm.weight_layout import WeightLayout
from cpullm_ipex.plugin import quantization
from cpullm_ipex.plugin.modules.quantized_tensor import QuantizedTensor

GREEDY_INPUTS = build_prompts(40, 33) | {"max_new_tokens": 8}
MOE_MODEL_TYPES = ("mixtral", "qwen3_moe", "granitemoe", "gpt_oss")
PANEL_ALIGNED_SIZES = {"intermediate_size": 80, "moe_intermediate_size": 80}


def build_reference_model(model, model_type="llama", **config):
    reference_model = build_tiny_model(model_type, **config)
    reference_model.load_state_dict(model.state_dict())
    return reference_model


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "opt", "phi3", "starcoder2"])
def test_logits_match_reference_at_both_depths(model_type, mode, backend):
    model = cpullm_ipex.patch(build_tiny_model(model_type), quantization=mode, backend=backend)
    reference_model, token_ids = (
        build_reference_model(model, model_type),
        build_prompts(40)["input_ids"],
    )
    assert compute_kl_divergence(model, reference_model, token_ids) < 2e-3
    assert_logits_match_reference(model, reference_model, token_ids, backend)
    description = cpullm_ipex.describe(model)
    assert description.depth == ("layers" if model_type == "starcoder2" else "program")
    assert mode in description.settings["weights"]


def test_backend_change_repacks_weights_losslessly(monkeypatch):
    def get_fake_backends(dtype, backend):
        name = "torch-int4" if backend == "torch" else "torch"
        return BackendTable(TORCH_BACKENDS.selected | {"quantized": name}, {})

    model = cpullm_ipex.patch(build_tiny_model(tie_word_embeddings=True), quantization="int4")
    expected_weights, token_ids = model.state_dict(), build_prompts(40)["input_ids"]
    monkeypatch.setattr(quantization, "get_backends", get_fake_backends)
    for backend, layout_type in (("torch", TorchInt4Layout), ("auto", WeightLayout)):
        cpullm_ipex.patch(model, backend=backend)
        assert {type(p.weights.layout) for p in model.parameters() if p.ndim == 2} == {layout_type}
        assert all(
            value.equal(expected_weights[name]) for name, value in model.state_dict().items()
        )
        assert compute_kl_divergence(model, build_reference_model(model), token_ids) < 2e-3


@pytest.mark.parametrize("mode", ["int8", "int4"])
@torch.no_grad()
def test_torch_int4_linears_match_reference_on_recorded_inputs(mode, monkeypatch):
    backends = BackendTable(TORCH_BACKENDS.selected | {"quantized": "torch-int4"}, {})
    monkeypatch.setattr(quantization, "get_backends", lambda dtype, backend: backends)
    model, calls = cpullm_ipex.patch(build_tiny_model(), mode, "torch"), []
    linears = [module for module in model.modules() if type(module) is torch.nn.Linear]
    for module in linears:
        module.register_forward_hook(lambda *call: calls.append(call))
    model(build_prompts(40)["input_ids"])
    assert len(calls) == len(linears)
    for module, (x,), actual in calls:
        assert type(module.weight.weights.layout) is TorchInt4Layout
        expected = x.bfloat16().float() @ module.weight.to_float().T
        # torch rounds the inputs, and the result of each 4-bit plane, to bfloat16.
        assert_close(actual, expected, module.weight.weights.layout.bits // 4 * 2**-8)


def test_quantization_frees_floats_and_keeps_tied_int8_head():
    model = build_tiny_model(tie_word_embeddings=True)
    cpullm_ipex.patch(model).generate(**GREEDY_INPUTS)
    storage_references = [
        weakref.ref(p.untyped_storage()) for p in model.parameters() if p.ndim == 2
    ]
    cpullm_ipex.patch(model, quantization="int4")
    gc.collect()
    assert not any(reference() is not None for reference in storage_references)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    bits_by_name = {
        name: p.weights.layout.bits for name, p in model.named_parameters() if p.ndim == 2
    }
    assert bits_by_name.pop("model.embed_tokens.weight") == 8
    assert set(bits_by_name.values()) == {4}


@pytest.mark.parametrize(("mode", "expected"), [("int8", True), ("int4", False)])
def test_head_uses_int16_activations_only_in_int8_model(mode, expected):
    model = cpullm_ipex.patch(build_tiny_model(), quantization=mode)
    assert model.lm_head.weight.weights.uses_int16_activations == expected


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])  # gpt_neox renames on loading
def test_load_equals_patch(model_type, tmp_path):
    (model := build_tiny_model(model_type, torch.bfloat16)).save_pretrained(
        tmp_path, max_shard_size="50KB"
    )
    loaded_model = cpullm_ipex.load(tmp_path, quantization="int4")
    cpullm_ipex.patch(model, quantization="int4")
    assert loaded_model.generate(**GREEDY_INPUTS).equal(model.generate(**GREEDY_INPUTS))
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_never_builds_float_model(tmp_path, monkeypatch):
    build_tiny_model().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    assert isinstance(cpullm_ipex.load(tmp_path, "int8").lm_head.weight, QuantizedTensor)


def test_save_copy_and_unpatch_preserve_values(tmp_path):
    model = cpullm_ipex.patch(build_tiny_model(tie_word_embeddings=True), quantization="int4")
    expected_weights, expected_tokens, buffer = (
        model.state_dict(),
        model.generate(**GREEDY_INPUTS),
        io.BytesIO(),
    )
    torch.save(model, buffer)
    for model_copy in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ):
        assert model_copy.generate(**GREEDY_INPUTS).equal(expected_tokens)
    model.save_pretrained(tmp_path)
    for float_model in (type(model).from_pretrained(tmp_path), cpullm_ipex.unpatch(model)):
        assert all(type(p) is torch.nn.Parameter for p in float_model.parameters())
        assert float_model.lm_head.weight is float_model.model.embed_tokens.weight
        torch.testing.assert_close(float_model.state_dict(), expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.lm_head.weight.data.mul_(2),
        lambda model: model.lm_head.weight.__setitem__(0, 1.0),
        lambda model: model.load_state_dict(model.state_dict()),
    ],
)
def test_in_place_edit_is_rejected(edit):
    with pytest.raises(RuntimeError, match="quantized weight cannot be changed"):
        edit(cpullm_ipex.patch(build_tiny_model(), quantization="int8"))


def test_quantized_model_supports_input_gradients_and_dtype_change():
    model = cpullm_ipex.patch(build_tiny_model(), quantization="int8")
    embeds = [torch.ones(1, 3, 64).requires_grad_() for _ in range(2)]
    for current_model, x in zip((model, build_reference_model(model)), embeds, strict=True):
        current_model(inputs_embeds=x).logits.sum().backward()
    assert_close(embeds[0].grad, embeds[1].grad)
    assert isinstance(model.bfloat16().lm_head.weight, QuantizedTensor)
    assert cpullm_ipex.describe(model).depth == "program"


def test_failed_patch_restores_float_weights(monkeypatch):
    model = build_tiny_model()
    expected = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(quantization, "warn_if_mostly_float", None)  # the last step of quantization
    with pytest.raises(TypeError):
        cpullm_ipex.patch(model, quantization="int4")
    assert not quantization.count_weights_by_bits(model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_weights_are_never_requantized():
    model = cpullm_ipex.patch(build_tiny_model(), quantization="int8")
    with pytest.raises(ValueError, match="already quantized"):
        cpullm_ipex.patch(model, quantization="int4")
    data = model.lm_head.weight.weights.data
    assert cpullm_ipex.patch(model, quantization="int8").lm_head.weight.weights.data is data


@pytest.mark.parametrize("model_type", ["gpt2", *MOE_MODEL_TYPES])
def test_experts_and_transposed_weights_are_quantized(model_type, tmp_path, monkeypatch):
    build_tiny_model(model_type, **PANEL_ALIGNED_SIZES).save_pretrained(tmp_path)
    model = cpullm_ipex.patch(
        build_tiny_model(model_type, **PANEL_ALIGNED_SIZES), quantization="int8"
    )
    large_parameters = [
        p for name, p in model.named_parameters() if p.numel() > 4000 and "wpe" not in name
    ]
    assert all(isinstance(parameter, QuantizedTensor) for parameter in large_parameters)
    original, expected_weights = (
        build_tiny_model(model_type, **PANEL_ALIGNED_SIZES).state_dict(),
        model.state_dict(),
    )
    torch.testing.assert_close(expected_weights, original, rtol=0, atol=0.01)
    reference_model = build_reference_model(model, model_type, **PANEL_ALIGNED_SIZES)
    token_ids = build_prompts(40)["input_ids"]
    expected_tokens = model.generate(**GREEDY_INPUTS)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    with monkeypatch.context() as patcher, torch.no_grad():
        patcher.setattr(QuantizedTensor, "to_float", None)
        assert_logits_match_reference(model, reference_model, token_ids)
        for model_copy in (copy.deepcopy(model), cpullm_ipex.load(tmp_path, "int8")):
            assert model_copy.generate(**GREEDY_INPUTS).equal(expected_tokens)
            assert cpullm_ipex.describe(model_copy).depth == "program"
    assert compute_kl_divergence(model, reference_model, token_ids) < 0.02
    torch.testing.assert_close(
        cpullm_ipex.unpatch(model).state_dict(), expected_weights, rtol=0, atol=0
    )


def test_mostly_float_model_logs_warning(caplog):
    cpullm_ipex.patch(build_tiny_model("mixtral", intermediate_size=100), quantization="int4")
    assert "% of the weights are quantized" in caplog.text


@needs_kernels
@pytest.mark.parametrize(
    ("options", "min_divergence", "max_divergence"),
    [
        ({"kv_cache_dtype": "int8"}, 2e-4, 2e-3),
        ({"quantization": "int8"}, 1e-3, 6e-3),
        ({"quantization": "int4"}, 0.05, 0.3),
    ],
    ids=str,
)
def test_real_model_kl_divergence_is_in_range(options, min_divergence, max_divergence, tmp_path):
    from pydoc_data.topics import topics

    (text := tmp_path / "text").write_text(topics["execmodel"], encoding="utf-8")
    windows = read_windows(text, transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME), 1)
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(
        SMALL_MODEL_NAME, dtype=torch.float32
    )
    quality = measure_quality(
        cpullm_ipex.load(SMALL_MODEL_NAME, **options), reference_model, windows
    )
    assert min_divergence < quality.kl_divergence < max_divergence
    labels = torch.tensor(windows).masked_fill(torch.arange(512) <= 256, -100)
    with torch.no_grad():
        loss = reference_model(torch.tensor(windows), labels=labels).loss
    assert quality.reference_perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


def test_read_windows_accepts_bom_and_crlf_and_rejects_utf16(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME)
    text = "Héllo there.\n\nBye.\n" * 99
    for name, encoding in (("clean", "utf-8"), ("bom", "utf-8-sig"), ("utf16", "utf-16")):
        (tmp_path / name).write_text(text, encoding, newline="\n" if name == "clean" else "\r\n")
    assert read_windows(tmp_path / "bom", tokenizer, 9) == read_windows(
        tmp_path / "clean", tokenizer, 9
    )
    with pytest.raises(ValueError, match="is not UTF-8"):
        read_windows(tmp_path / "utf16", tokenizer, 9)
