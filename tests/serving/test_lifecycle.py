import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from servers import COMMAND, save_with_tokenizer, start_server
from support import SMALL_MODEL_NAME, build_tiny_model

import cpullm_ipex


def test_model_that_cannot_generate_is_never_ready(tmp_path):
    model = build_tiny_model()
    model.model.norm.weight.data.fill_(float("nan"))
    with start_server(save_with_tokenizer(tmp_path, model)) as server:
        assert (server.process.wait(60), server.health_seen) == (1, {503})
        assert "Ready" not in server.log
        assert "finite score" in server.log.splitlines()[-1]


def test_invalid_directory_gives_one_line_error(tmp_path):
    with start_server(tmp_path) as server:
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith(f"cpullm-ipex: cannot load {tmp_path}")
        assert "Traceback" not in server.log


def test_port_in_use_gives_one_line_error(tiny):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*COMMAND, "serve", tiny, "--port", str(listener.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "address already in use" in line) == (1, True)


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_engine_exits_with_server(tiny, signal_number, status):
    with start_server(tiny) as server:
        engine = server.engine
        server.process.send_signal(signal_number)
        assert server.process.wait(60) == status
        _, alive = psutil.wait_procs([engine], timeout=10)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize("command", [COMMAND[1:], [Path(sys.executable).with_name("cpullm-ipex")]])
def test_help_imports_no_heavy_package(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *command, "--help"], capture_output=True, text=True
    )
    assert "serve" in result.stdout
    assert not {"torch", "transformers", "llvmlite"} & set(result.stderr.split())


def test_quantized_model_is_served_with_draft_and_int8_cache(tiny):
    flags = ("--quantization", "int4", "--kv-cache-dtype", "int8", "--speculation", str(tiny))
    model = cpullm_ipex.load(tiny, "int4", kv_cache_dtype="int8", speculation="off")
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=16)[0, 3:]
    with start_server(tiny, *flags) as server:
        reply = server.client.completions.create(model=str(tiny), prompt=[5, 6, 7], temperature=0)
        assert all(word in server.log for word in ("% int4", "with a draft model"))
    assert reply.choices[0].text == transformers.AutoTokenizer.from_pretrained(
        SMALL_MODEL_NAME
    ).decode(expected)


def test_bench_reports_patched_and_unpatched_speed(tiny):
    flags = ["--prompt-tokens", "20", "--batch-size", "2", "--rounds", "1"]
    report = subprocess.run(
        [*COMMAND, "bench", tiny, *flags], capture_output=True, text=True
    ).stdout
    rows = {
        line.split("|")[1].strip(): line.split("|")[2:5]
        for line in report.splitlines()
        if "|" in line
    }
    assert all(float(cell.split()[0]) > 0 for cell in rows["cpullm_ipex"] + rows["transformers"])
