import subprocess
import sys
from pathlib import Path

import pytest
from servers import save_with_tokenizer, start_server
from support import build_tiny_model

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_fuzzed_requests_cause_no_server_error(task, tmp_path):
    model = (
        save_with_tokenizer(tmp_path, build_tiny_model(vocab_size=49152))
        if task == "generate"
        else ENCODER
    )
    paths = "embed|rerank|score" if task == "embed" else "."
    with start_server(model, "--max-model-len", 64, "--served-model-name", "") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "25"]
        command += ["--seed", "1", "--suppress-health-check", "all", "--include-path-regex", paths]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert "Traceback" not in server.log
        assert server.get_metric("cpullm:engine_restarts_total") == 0
