"""Helpers for the benchmarks: servers on loopback, and interleaved timing."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil


class BenchmarkServer:
    def __init__(self, process: subprocess.Popen, port: int, log: Path) -> None:
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path) as response:
            return response.read().decode()

    def post_json(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self.post_raw(path, body))

    def post_raw(self, path: str, body: dict[str, Any]) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return response.read()

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(self.log.read_text())
        with contextlib.suppress(OSError):
            return bool(self.get("/health"))
        return False

    def get_metric(self, name: str) -> float:
        lines = self.get("/metrics").splitlines()
        return float(next(line for line in lines if line.startswith(name)).split()[-1])

    @property
    def engines(self) -> list[psutil.Process]:
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@contextlib.contextmanager
def start_process(*command: object, **environment: str) -> Iterator[BenchmarkServer]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = list(map(str, [*command, "--port", port]))
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            arguments, stdout=log, stderr=log, env=os.environ | environment
        ) as process,
    ):
        try:
            server = BenchmarkServer(process, port, Path(log.name))
            while not server.is_ready():
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def start_server(model: object, *flags: object, **environment: str) -> Any:
    return start_process(sys.executable, "-m", "cpullm_ipex", "serve", model, *flags, **environment)


def measure_interleaved(
    runs: Mapping[str, Callable[[], float]], round_count: int
) -> dict[str, float]:
    """Return each run's median. The runs are interleaved, since a shared host's speed drifts."""
    results = [{name: run() for name, run in runs.items()} for _ in range(round_count)]
    return {name: statistics.median(result[name] for result in results) for name in runs}


def build_timer(run: Callable[..., object], *arguments: object) -> Callable[[], float]:
    """Return a function that calls `run(*arguments)` and returns the elapsed seconds."""

    def measure_seconds() -> float:
        start = time.perf_counter()
        run(*arguments)
        return time.perf_counter() - start

    return measure_seconds
