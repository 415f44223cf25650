"""Code that works on an unpatched model gives the same results on a patched model."""

import copy
import os

import accelerate
import peft
import pytest
import torch
from support import assert_close, build_prompts, build_tiny_model, run_python

import cpullm_ipex

GREEDY_INPUTS = build_prompts(40, 33) | {"max_new_tokens": 8}
INPUT_IDS = build_prompts(20)["input_ids"]


def add_lora(model):
    torch.manual_seed(1)
    targets = ["q_proj", "up_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    ).eval()


@pytest.mark.parametrize("order", ["adapter first", "patch first"])
def test_lora_matches_unpatched_model(order):
    reference_model, base_tokens = (
        add_lora(build_tiny_model()),
        build_tiny_model().generate(**GREEDY_INPUTS),
    )
    if order == "adapter first":
        model = cpullm_ipex.patch(add_lora(build_tiny_model()))
    else:
        model = add_lora(cpullm_ipex.patch(build_tiny_model()))
    expected = reference_model.generate(**GREEDY_INPUTS)
    assert model.generate(**GREEDY_INPUTS).equal(expected)
    assert not expected.equal(base_tokens)
    with model.disable_adapter():
        assert model.generate(**GREEDY_INPUTS).equal(base_tokens)
    merged = model.merge_and_unload()
    assert merged.generate(**GREEDY_INPUTS).equal(expected)
    assert cpullm_ipex.describe(merged).depth == "program"


@pytest.mark.parametrize("order", ["offload first", "patch first"])
def test_disk_offload_preserves_tokens(order, tmp_path):
    model = build_tiny_model()
    expected = model.generate(**GREEDY_INPUTS)
    device_map = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    steps = [
        lambda: accelerate.dispatch_model(model, device_map, offload_dir=tmp_path),
        lambda: cpullm_ipex.patch(model),
    ]
    for step in steps if order == "offload first" else steps[::-1]:
        step()
    assert model.generate(**GREEDY_INPUTS).equal(expected)


def test_inputs_embeds_hidden_states_and_attentions_match_unpatched_model():
    reference_model = build_tiny_model(attention="eager")
    options = {"inputs_embeds": torch.randn(1, 20, 64), "max_new_tokens": 4}
    options |= dict.fromkeys(
        ("return_dict_in_generate", "output_hidden_states", "output_attentions"), True
    )
    actual, expected = (
        model.generate(**options)
        for model in (cpullm_ipex.patch(copy.deepcopy(reference_model)), reference_model)
    )
    assert actual.sequences.equal(expected.sequences)
    for name in ("hidden_states", "attentions"):
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=1e-4)


def test_generate_continues_passed_cache():
    reference_model = build_tiny_model()
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    with torch.no_grad():
        cache = model(INPUT_IDS[:, :17]).cache
    continued = model.generate(INPUT_IDS, cache=copy.deepcopy(cache), max_new_tokens=8)
    assert continued.equal(reference_model.generate(INPUT_IDS, max_new_tokens=8))


def test_assisted_decoding_matches_unpatched_model():
    reference_model = build_tiny_model()
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    expected = reference_model.generate(INPUT_IDS, max_new_tokens=12)
    for options in (
        {"assistant_model": cpullm_ipex.patch(build_tiny_model("qwen2"))},
        {"prompt_lookup_num_tokens": 3},
    ):
        assert model.generate(INPUT_IDS, max_new_tokens=12, **options).equal(expected)


def test_training_step_changes_generated_tokens():
    reference_model = build_tiny_model("gpt2")
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    before = model.generate(**GREEDY_INPUTS)
    for candidate in (reference_model, model):
        torch.manual_seed(0)
        candidate.train()(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        torch.optim.SGD(candidate.parameters(), lr=0.5).step()
    assert (
        model.eval()
        .generate(**GREEDY_INPUTS)
        .equal(expected := reference_model.eval().generate(**GREEDY_INPUTS))
    )
    assert not expected.equal(before)


@torch.no_grad()
def test_torch_compile_traces_unpatched_layers():
    reference_model = build_tiny_model()
    compiled = torch.compile(
        cpullm_ipex.patch(copy.deepcopy(reference_model)), backend="eager", fullgraph=True
    )
    assert_close(compiled(INPUT_IDS).logits, reference_model(INPUT_IDS).logits)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_generate_runs_in_forked_child():
    code = """
import os, signal, torch, cpullm_ipex
from support import *
model, options = cpullm_ipex.patch(build_tiny_model()), build_prompts(40, 3) | {"max_new_tokens": 8}
expected = model.generate(**options)
if (child := os.fork()) == 0:
    signal.alarm(60)
    torch.set_num_threads(1)  # as torch's DataLoader workers do
    os._exit(int(not model.generate(**options).equal(expected)))
print(os.waitpid(child, 0)[1])
"""
    assert run_python(code).stdout.strip() == "0"
