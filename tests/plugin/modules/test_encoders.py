"""BERT-like encoders on `EncoderProgram`, and other architectures on patched layers."""

import copy

import pytest
import torch
import transformers
from support import assert_close, build_prompts, build_tiny_model

import cpullm_ipex
from cpullm_ipex.engine.program.encoder import EncoderProgram

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 211}
pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def program_runs(monkeypatch):
    calls, run = [], EncoderProgram.run
    monkeypatch.setattr(EncoderProgram, "run", lambda *args: calls.append(args[1]) or run(*args))
    return calls


def build_model_pair(model_type="bert", attention=None, backend="auto"):
    config = transformers.AutoConfig.for_model(
        model_type,
        **SIZES,
        intermediate_size=100,
        max_position_embeddings=700,
        initializer_range=0.2,
    )
    reference_model = transformers.AutoModel.from_config(
        config, attn_implementation=attention
    ).eval()
    return reference_model, cpullm_ipex.patch(copy.deepcopy(reference_model), backend=backend)


def build_right_padded_inputs(*lengths):
    return {name: tensor.flip(1) for name, tensor in build_prompts(*lengths).items()}


@pytest.mark.parametrize(
    ("model_type", "attention", "backend"),
    [
        *(
            (model_type, None, "auto")
            for model_type in ("roberta", "xlm-roberta", "camembert", "electra", "distilbert")
        ),
        *(
            ("bert", attention, backend)
            for attention in ("sdpa", "eager")
            for backend in ("auto", "torch")
        ),
    ],
)
def test_hidden_states_match_unpatched_model_including_padding(
    model_type, attention, backend, program_runs
):
    reference_model, model = build_model_pair(model_type, attention, backend)
    for lengths in ((1,), (5, 2), (300, 33, 1), (600,), (3,) * 70):
        program_runs.clear()
        assert_close(
            model(**build_right_padded_inputs(*lengths))[0],
            reference_model(**build_right_padded_inputs(*lengths))[0],
            1e-4,
        )
        assert sum(map(len, program_runs)) == len(lengths)


@pytest.mark.parametrize("change", ["states", "left padding", "hook", "training", "gradients"])
def test_unsupported_call_falls_back_to_layers(change, program_runs):
    results = []
    for model in build_model_pair():
        model(**build_right_padded_inputs(9, 4))
        program_runs.clear()
        inputs = (
            build_prompts(9, 4) if change == "left padding" else build_right_padded_inputs(9, 4)
        )
        if change == "hook":
            model.encoder.layer[0].output.register_forward_hook(lambda _, x, y: y * 2)
        torch.manual_seed(0)
        with torch.set_grad_enabled(change == "gradients"):
            output = model.train(change == "training")(
                **inputs, output_hidden_states=change == "states"
            )
        results.append(output.hidden_states[1] if change == "states" else output[0])
    assert not program_runs
    assert results[1].requires_grad == (change == "gradients")
    assert_close(*results, 1e-4)


def test_encoder_program_handles_new_weights_copies_and_unpatch(program_runs):
    reference_model, model = build_model_pair()
    model(**build_right_padded_inputs(9))
    for candidate in (reference_model, model):
        candidate.encoder.layer[1].output.dense.weight = torch.nn.Parameter(torch.eye(64, 100))
    for candidate in (model, copy.deepcopy(model)):
        assert_close(
            candidate(**build_right_padded_inputs(9))[0],
            reference_model(**build_right_padded_inputs(9))[0],
            1e-4,
        )
    assert len(program_runs) == 3
    cpullm_ipex.unpatch(model)(**build_right_padded_inputs(9))
    assert len(program_runs) == 3


def test_gemma4_with_shared_kv_and_per_layer_inputs_matches_unpatched_model():
    layer_types = ["sliding_attention", "full_attention"] * 2
    sizes = {"vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 16}
    sizes |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32}
    reference_model = build_tiny_model(
        "gemma4_text", layer_types=layer_types, sliding_window=8, **sizes
    )
    model, inputs = cpullm_ipex.patch(copy.deepcopy(reference_model)), build_prompts(40, 7)
    assert cpullm_ipex.describe(model).replaced["Linear"] > 20
    assert model.generate(**inputs, max_new_tokens=9).equal(
        reference_model.generate(**inputs, max_new_tokens=9)
    )


@pytest.mark.parametrize("model_type", ["llava", "gemma3"])
def test_vision_language_model_matches_unpatched_model(model_type):
    vision_config = SIZES | {"image_size": 32, "patch_size": 8, "intermediate_size": 100}
    text_config = build_tiny_model("llama" if model_type == "llava" else "gemma3_text").config
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config.to_dict(),
        vision_config=vision_config,
        image_token_index=1,
        mm_tokens_per_image=16,
    )
    reference_model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in reference_model.parameters():
        parameter.normal_(mean=0.5 * (parameter.ndim == 1), std=0.2)
    model, inputs = cpullm_ipex.patch(copy.deepcopy(reference_model)), build_prompts(40)
    inputs["input_ids"][:, 5:21] = 1
    inputs["pixel_values"] = torch.randn(1, 3, 32, 32)
    if model_type == "gemma3":  # image tokens attend bidirectionally
        inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    assert_close(model(**inputs).logits, reference_model(**inputs).logits, 1e-4)
    assert model.generate(**inputs, max_new_tokens=6).equal(
        reference_model.generate(**inputs, max_new_tokens=6)
    )
    assert cpullm_ipex.describe(model).replaced["Linear"] > 20
