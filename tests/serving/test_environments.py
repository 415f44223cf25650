"""Start-up with broken packages, in minimal containers and on invalid models."""

import contextlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from servers import COMMAND, find_free_port, save_with_tokenizer, start_server
from support import build_tiny_model, run_python

from cpullm_ipex.ops.hardware import host
from cpullm_ipex.options import EngineOptions
from cpullm_ipex.plugin.checkpoints import memory_estimate

ROOT = Path(__file__).parents[2]
SAMPLED = {"prompt": "San Francisco is a", "max_tokens": 5, "ignore_eos": True, "top_p": 0.9}


def completes_request(server):
    return server.request_json("/v1/completions", SAMPLED)["usage"]["completion_tokens"] == 5


def install_fake_package(directory, name, version, source):
    (directory / name).mkdir()
    (directory / name / "__init__.py").write_text(source)
    (info := directory / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": str(directory)}


@pytest.fixture
def broken_packages(tmp_path):
    install_fake_package(
        tmp_path,
        "torchvision",
        "0.20.0",
        'raise RuntimeError("operator torchvision::nms does not exist")',
    )
    install_fake_package(
        tmp_path, "intel_extension_for_pytorch", "2.1.0", "import os; os._exit(127)"
    )
    return install_fake_package(
        tmp_path, "triton", "2.0.0", "raise ImportError('undefined symbol')"
    )


def test_broken_optional_packages_log_one_line_each(tiny, broken_packages):
    with start_server(tiny, env=broken_packages) as server:
        assert completes_request(server)
        for text in (
            "torchvision does not work",
            "triton does not work",
            "IPEX 2.1.0 is incompatible",
        ):
            assert server.log.count(text) == 1


def test_library_import_error_names_fix(tiny, broken_packages):
    code = f"""
import cpullm_ipex
try:
    cpullm_ipex.load({str(tiny)!r})
except ImportError as error:
    print(error)
"""
    assert "pip uninstall -y torchvision" in run_python(code, **broken_packages).stdout


def run_doctor(*flags, **env):
    return subprocess.run(
        [*COMMAND, "doctor", *flags], env=os.environ | env, capture_output=True, text=True
    )


def test_doctor_reports_conflicts_and_probe_results(broken_packages):
    result = run_doctor("--json", **broken_packages)
    report = json.loads(result.stdout)
    fixes = [problem["fix"].split()[-1] for problem in report["problems"]]
    assert (result.returncode, fixes) == (
        1,
        ["intel-extension-for-pytorch", "torchvision", "triton"],
    )
    assert "requires Python 3.13 and torch 2.8" in report["host"]["ipex"]
    assert report["host"]["usable_cores"] == host.get_usable_core_count()
    assert len({(kernel["dtype"], kernel["op"]) for kernel in report["kernels"]}) == 27


def test_doctor_works_when_torch_import_aborts(tmp_path):
    result = run_doctor(**install_fake_package(tmp_path, "torch", "2.1.0", "import os; os.abort()"))
    for text in (
        "usable_cores",
        "torch>=2.8 is required",
        "torch cannot be used: the child process exited with status -6",
    ):
        assert text in result.stdout


def test_newer_torch_version_generates(tmp_path):
    code = """
import torch
torch.__version__ = type(torch.__version__)("2.99.0")
import cpullm_ipex
from support import *
inputs, model = build_prompts(40) | {"max_new_tokens": 5}, build_tiny_model()
print(model.generate(**inputs).equal(cpullm_ipex.patch(model).generate(**inputs)))
"""
    assert run_python(code, CPULLM_CACHE_DIR=str(tmp_path)).stdout.strip() == "True"


def test_wheel_serves_from_source_directory_without_compiler(tiny, tmp_path):
    shutil.copytree(
        ROOT / "src",
        (copy := tmp_path / "copy") / "src",
        ignore=shutil.ignore_patterns("*.egg-info"),
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site := tmp_path / "site", copy], check=True)
    env = {"PYTHONPATH": str(site), "PATH": ""}
    assert str(site) in run_python("import cpullm_ipex; print(cpullm_ipex.__file__)", **env).stdout
    with start_server(
        tiny, env=env, command=[site / "bin/cpullm-ipex"], cwd=copy / "src/cpullm_ipex"
    ) as server:
        assert completes_request(server)
        assert "<textarea" in server.request("/")[1]


def test_server_runs_in_minimal_container(tiny, tmp_path):
    """A read-only home, a user with no name, 64 kB of /dev/shm and no Hub."""
    script = 'mount -t tmpfs -o ro none "$HOME" && mount -t tmpfs -o size=64k none /dev/shm && '
    script += 'exec unshare --map-user=54321 --map-group=54321 "$@"'
    container = [
        "env",
        "-i",
        f"HOME={tmp_path}",
        f"PATH={os.environ['PATH']}",
        f"HF_ENDPOINT=http://127.0.0.1:{find_free_port()}",
    ]
    container += ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this user cannot make namespaces")
    with start_server(tiny, command=[*container, *COMMAND]) as server:
        reply = server.request_json(
            "/v1/completions", {"prompt": [[token] * 1000 for token in range(16)]}
        )
        assert len(reply["choices"]) == 16
        assert ("linear_few_rows is on torch" in server.log) == (host.get_isa() is None)


@pytest.mark.parametrize(
    ("model_type", "dtype", "config", "env"),
    [
        (
            "opt",
            torch.float16,
            {"hidden_size": 256, "head_dim": 64},
            {"ONEDNN_MAX_CPU_ISA": "SSE41"},
        ),
        (
            "gemma2",
            torch.float32,
            {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
            {},
        ),
    ],
    ids=["float16 OPT with no brgemm kernel", "Gemma 2 with its soft caps"],
)
def test_unusual_model_matches_reference_when_served(model_type, dtype, config, env, tmp_path):
    reference_model = build_tiny_model(model_type, dtype, "eager", vocab_size=49152, **config)
    with start_server(save_with_tokenizer(tmp_path, reference_model), env=env) as server:
        body = SAMPLED | {"temperature": 0, "return_token_ids": True}
        [choice] = server.request_json("/v1/completions", body)["choices"]
        if env:
            assert f"attention: {'jit' if host.get_isa() else 'torch'}" in server.log
    expected = reference_model.float().generate(
        torch.tensor([choice["prompt_token_ids"]]), max_new_tokens=5
    )
    assert choice["token_ids"] == expected[0, -5:].tolist()


def test_oversized_model_is_refused_with_quantization_advice(monkeypatch, tmp_path):
    config = transformers.LlamaConfig(dtype="bfloat16")  # 7B, and no weights to read
    monkeypatch.setattr(host, "get_available_memory", lambda: 5 * 10**9)
    with pytest.raises(MemoryError, match=r"needs 14\.8 GB, but 5\.0 GB .* int4 it needs 4\.3 GB"):
        memory_estimate.check_model_fits(EngineOptions("m"), config, 1)
    memory_estimate.check_model_fits(EngineOptions("m", {"quantization": "int4"}), config, 1)
    transformers.LlamaConfig(num_hidden_layers=500, intermediate_size=10**7).save_pretrained(
        tmp_path
    )
    assert "split it over more hosts" in get_startup_error(tmp_path)


def test_max_model_len_shrinks_to_memory_limit(monkeypatch):
    import cpullm_ipex
    from cpullm_ipex.plugin.runners.factory import build_runner

    model = cpullm_ipex.patch(build_tiny_model(max_position_embeddings=131072))
    monkeypatch.setattr(host, "get_available_memory", lambda: 16 << 20)
    assert build_runner(model).scheduler_config.max_model_len == (8 << 20) // (2 * 2 * 2 * 16 * 4)


def get_startup_error(model, **env):
    with start_server(model, env=env) as server:
        assert server.process.wait(60) == 1
        assert "Traceback" not in server.log
        [line] = [line for line in server.log.splitlines() if line.startswith("cpullm-ipex: ")]
        return line


@contextlib.contextmanager
def start_mock_hub(status, code):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "text"),
    [
        (404, "RepoNotFound", "no directory or Hub model has that name"),
        (403, "GatedRepo", "the model is gated"),
    ],
)
def test_unknown_or_gated_model_gives_one_line_error(status, code, text, tmp_path):
    with start_mock_hub(status, code) as url:
        line = get_startup_error("owner/model", HF_ENDPOINT=url, HF_HOME=str(tmp_path))
    assert line.startswith(f"cpullm-ipex: cannot load owner/model: {text}")


def test_remote_code_does_not_run_without_flag(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in get_startup_error(tmp_path)
    assert not (tmp_path / "ran").exists()
