"""`LLM`, the batch command and the terminal chat."""

import json
import signal
import subprocess

import pytest
import torch
import transformers
from servers import COMMAND, wait_until
from support import SMALL_MODEL_NAME

import cpullm_ipex
from cpullm_ipex import SamplingParams
from cpullm_ipex.offline.batch import open_batch

CHAT = [{"role": "user", "content": "Name three planets."}]


def test_llm_matches_unpatched_model():
    llm = cpullm_ipex.LLM(SMALL_MODEL_NAME, dtype="float32")
    greedy = SamplingParams(temperature=0, max_tokens=12)
    reference_pipeline = transformers.pipeline(
        "text-generation", SMALL_MODEL_NAME, dtype=torch.float32
    )
    texts = ["San Francisco is a", "def fib(n):"]
    for text, result in zip(texts, llm.generate(texts, greedy), strict=True):
        ids = reference_pipeline.model.generate(
            **reference_pipeline.tokenizer(text, return_tensors="pt"), max_new_tokens=12
        )
        assert result.prompt_token_ids + result.outputs[0].token_ids == ids[0].tolist()
    expected = reference_pipeline(CHAT, max_new_tokens=12, do_sample=False)[0]["generated_text"][
        -1
    ]["content"]
    assert llm.chat(CHAT, greedy)[0].outputs[0].text == expected
    assert [r.outputs[0].text for r in llm.chat([CHAT] * 2, greedy)] == [expected] * 2
    [result] = llm.generate("1, 2,", SamplingParams(n=3, stop="5", max_tokens=None, temperature=0))
    assert [(output.index, output.text) for output in result.outputs] == [
        (i, " 3, 4, ") for i in range(3)
    ]
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        llm.generate(["a", ""])
    with pytest.raises(ValueError, match="best"):
        SamplingParams(best=2)


def format_request(custom_id, model, **body):
    body = {"model": str(model), "prompt": "a", "max_tokens": 200, "seed": 1} | body
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    )


def test_interrupted_batch_with_invalid_lines_resumes(tiny, tmp_path):
    valid_lines = [format_request(f"r{index}", tiny, seed=index) for index in range(200)]
    invalid_lines = [
        "{",
        format_request("r0", tiny),
        format_request("empty", tiny, prompt=""),
        format_request("s", tiny, stream=True),
    ]
    text = "\r\n\r\n".join([valid_lines[0], *invalid_lines, *valid_lines[1:]])
    (input_path := tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\r\n\xe9")
    command = [*COMMAND, "batch", input_path, "-o", (output_path := tmp_path / "out.jsonl")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first_run:
        wait_until(lambda: output_path.exists() and b"status_code" in output_path.read_bytes())
        first_run.send_signal(signal.SIGKILL)
    completed_lines = [
        line for line in output_path.read_text().split("\n")[:-1] if "status_code" in line
    ]
    assert 0 < len(completed_lines) < 200
    with output_path.open("a") as file:
        file.write('{"id": "batch_req_cut sho')

    second_run = subprocess.run(command, capture_output=True, text=True)
    assert second_run.stdout.startswith("200 answered and 5 failed"), second_run.stderr
    lines = output_path.read_text().splitlines()
    records = list(map(json.loads, lines))
    assert lines[: len(completed_lines)] == completed_lines
    assert sorted(r["custom_id"] for r in records if r["response"]) == sorted(
        f"r{index}" for index in range(200)
    )
    errors = " ".join(record["error"]["message"] for record in records if record["error"])
    for cause in (
        "line 3: the body: Invalid JSON",
        "earlier line",
        "is empty",
        "stream",
        "not UTF-8",
    ):
        assert cause in errors


@pytest.mark.parametrize(
    ("input_bytes", "output_bytes", "message"),
    [
        (format_request("a", "m").encode(), b"my notes\n", "is not a batch's output"),
        (
            format_request("a", "m").encode(),
            b'{"id": "batch_req_x", "error": null}\n',
            "other requests",
        ),
        (format_request("a", "m").encode("utf-16"), b"", "line 1: the line is not UTF-8"),
        (b"\n", b"", "the file is empty"),
    ],
    ids=["notes", "other", "utf-16", "empty"],
)
def test_batch_rejects_unrelated_files(tmp_path, input_bytes, output_bytes, message):
    (input_path := tmp_path / "in").write_bytes(input_bytes)
    (output_path := tmp_path / "out").write_bytes(output_bytes)
    with pytest.raises(ValueError, match=message), open_batch(input_path, output_path):
        pass
    assert output_path.read_bytes() == output_bytes


def test_terminal_chat_keeps_history_until_clear():
    user_input = "My name is Zoltan.\nWhat is my name?\n/clear\nWhat is my name?\n"
    command = [*COMMAND, "chat", SMALL_MODEL_NAME, "--temperature", "0", "--dtype", "float32"]
    result = subprocess.run(command, input=user_input, capture_output=True, text=True)
    responses = result.stdout.splitlines()
    assert len(responses[0].split()) > 16  # max_tokens is unlimited by default
    assert result.returncode == 0, result.stderr
    assert "Zoltan" in responses[1], responses
    assert "Zoltan" not in responses[-1], responses
