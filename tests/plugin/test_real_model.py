"""SmolLM2-135M-Instruct, as a user would run it."""

import threading
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from support import SMALL_MODEL_NAME

import cpullm_ipex
from cpullm_ipex.attention.metadata import Chunk
from cpullm_ipex.engine.runner import ModelInput
from cpullm_ipex.plugin.runners.factory import build_runner

CHAT = [{"role": "user", "content": "List three fruits, separated by commas."}]


@pytest.fixture(scope="module")
def pipe():
    return transformers.pipeline("text-generation", SMALL_MODEL_NAME, dtype=torch.float32)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("options", [{}, {"stop_strings": [","]}], ids=["plain", "stop_strings"])
def test_pipeline_text_matches_unpatched_model(pipe, backend, options, caplog):
    options = options | {"max_new_tokens": 24, "do_sample": False, "tokenizer": pipe.tokenizer}
    expected = cpullm_ipex.unpatch(pipe)(CHAT, **options)
    assert cpullm_ipex.patch(pipe, backend=backend)(CHAT, **options) == expected
    assert cpullm_ipex.describe(pipe).depth == "program"
    assert "transformers' loop" not in caplog.text


def test_iterator_streamer_yields_generated_text(pipe):
    model, tokenizer, result = cpullm_ipex.patch(pipe.model), pipe.tokenizer, []
    inputs = tokenizer("Once upon a time", return_tensors="pt")
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=120)
    thread = threading.Thread(
        target=lambda: result.extend(model.generate(**inputs, max_new_tokens=20, streamer=streamer))
    )
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(result[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_16_bit_logit_error_is_at_most_unpatched_error(pipe, dtype):
    input_ids = pipe.tokenizer(topics["assignment"], return_tensors="pt")["input_ids"][:, :256]
    expected = cpullm_ipex.unpatch(pipe.model)(input_ids).logits[0]

    def compute_error(logits):
        return (logits - expected[-len(logits) :]).norm(dim=1).median()  # outliers dominate a mean

    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL_NAME, dtype=dtype)
    unpatched_logits = model(input_ids).logits[0]
    runner = build_runner(cpullm_ipex.patch(model))
    model_input = ModelInput(
        input_ids[0].tolist(), [Chunk(0, 256, range(8))], list(range(192, 256))
    )
    assert compute_error(torch.tensor(runner.run(model_input))) < compute_error(
        unpatched_logits[192:]
    )
    # Patched and unpatched layers round at the same points, so some CPUs tie within this margin.
    assert compute_error(model(input_ids).logits[0]) < 1.1 * compute_error(unpatched_logits)
