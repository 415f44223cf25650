"""A checkpoint that an earlier release wrote with `quantize` (see stored/generate.py)."""

import hashlib
import json
from pathlib import Path

import torch

import cpullm_ipex

STORED_DIRECTORY = Path(__file__).parents[2] / "stored" / "0.2.0"
EXPECTED = json.loads((STORED_DIRECTORY / "expected.json").read_text())


def test_stored_int4_checkpoint_has_recorded_weights():
    model = cpullm_ipex.load(STORED_DIRECTORY / "int4", dtype=torch.float32)
    actual = {
        name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
        for name, tensor in model.state_dict().items()
    }
    assert actual == EXPECTED["float32_sha256"]
    assert "int4" in cpullm_ipex.describe(model).settings["weights"]


def test_stored_int4_checkpoint_generates_recorded_tokens():
    llm = cpullm_ipex.LLM(STORED_DIRECTORY / "int4", dtype="float32")
    params = cpullm_ipex.SamplingParams(temperature=0, max_tokens=len(EXPECTED["output_token_ids"]))
    [result] = llm.generate([EXPECTED["prompt_token_ids"]], params)
    assert result.outputs[0].token_ids == EXPECTED["output_token_ids"]
