"""Real engine processes against a mock Hub: credentials, and files that change before a restart."""

import asyncio
import hashlib
import http.server
import json
import os
import threading
from pathlib import Path

import peft
import psutil
import pytest
from checkpoint_edits import negate_tensors
from support import build_tiny_model

from cpullm_ipex.engine.scheduling.request import SamplingConfig
from cpullm_ipex.options import EngineOptions
from cpullm_ipex.serving.errors import EngineError
from cpullm_ipex.serving.protocol import ErrorOutput, GenerateRequest
from cpullm_ipex.serving.supervision.supervisor import Supervisor

TOKEN = "test-token"


class PrivateHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `root/NAME` as the repository `owner/NAME`, only to requests with `TOKEN`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = self.path.partition("?")[0].strip("/").split("/")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            if "owner" in parts:
                self.server.unauthorized_paths.append(self.path)
            return self.send_headers(401, b"", {"X-Error-Code": "RepoNotFound"})
        headers = {"X-Repo-Commit": self.server.commit}
        if parts[0] == "api":
            body = json.dumps({"id": "/".join(parts[2:4]), "sha": self.server.commit}).encode()
        elif (path := Path(self.server.root, parts[1], *parts[4:])).is_file():
            body = path.read_bytes()
        else:
            return self.send_headers(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self.send_headers(200, body, headers | {"ETag": hashlib.sha1(body).hexdigest()})

    def send_headers(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PrivateHubHandler) as server:
        server.root, server.commit, server.unauthorized_paths = tmp_path / "hub", "1" * 40, []
        server.options = {"token": TOKEN, "cache_dir": str(tmp_path / "downloads")}
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "default-cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert server.unauthorized_paths == []
    assert not (tmp_path / "default-cache").exists()


async def generate_token(supervisor):
    """Return the next token id after a fixed prompt, or the Failure."""
    output_queue = asyncio.Queue()
    sampling = SamplingConfig(max_tokens=1, temperature=0)
    supervisor.submit_request(
        GenerateRequest(next(supervisor.request_ids), [5, 6, 7], sampling), output_queue
    )
    output = await output_queue.get()
    return output if isinstance(output, ErrorOutput) else output.token_id


def kill_engine(supervisor):
    psutil.Process(supervisor._engine._processes[0].pid).kill()


def test_restart_keeps_hub_revision_and_refuses_changed_file(hub):
    for name in ("model", "draft"):
        build_tiny_model().save_pretrained(hub.root / name)
    peft.get_peft_model(build_tiny_model(), peft.LoraConfig()).save_pretrained(hub.root / "adapter")
    load_options = hub.options | {"speculation": "owner/draft"}
    options = EngineOptions("owner/model", load_options, adapters={"a": "owner/adapter"})

    async def run_scenario():
        async with Supervisor(options, 60) as supervisor:
            await supervisor.wait_until_ready()
            expected = await generate_token(supervisor)
            [snapshot] = Path(hub.options["cache_dir"]).glob("models--owner--model/snapshots/*")

            hub.commit = "2" * 40
            negate_tensors(hub.root / "model")
            os.utime(snapshot / "model.safetensors")
            kill_engine(supervisor)
            assert await generate_token(supervisor) == expected

            negate_tensors(snapshot)
            assert await generate_token(supervisor) == expected
            kill_engine(supervisor)
            failure = await generate_token(supervisor)
            reason = "owner/model/model.safetensors changed since the first engine started"
            assert (failure.status, reason in failure.reason) == (503, True)
            with pytest.raises(EngineError, match=reason):
                await supervisor.wait_until_failed()

    asyncio.run(run_scenario())


def test_pooling_model_uses_token_and_download_directory(hub):
    build_tiny_model().save_pretrained(directory := hub.root / "model")
    modules = [{"type": "models.Pooling", "path": "1_Pooling"}]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": "mean"}))

    async def load_engine():
        async with Supervisor(EngineOptions("owner/model", hub.options), 60) as supervisor:
            return await supervisor.wait_until_ready()

    loaded = asyncio.run(load_engine())
    assert loaded.task == "embed"
    assert "owner/model/1_Pooling/config.json" in loaded.file_digests
