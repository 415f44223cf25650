"""A real `cpullm-ipex serve` on a free loopback port."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import anthropic
import openai
import psutil
import transformers
from prometheus_client.parser import text_string_to_metric_families
from support import SMALL_MODEL_NAME

COMMAND = [sys.executable, "-m", "cpullm_ipex"]


def save_with_tokenizer(directory, model):
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME).save_pretrained(directory)
    return directory


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met in {timeout} seconds"
        time.sleep(0.05)
    return value


class Clients:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    def open_url(self, path, body=None, method=None, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def request(self, path, body=None, **headers):
        with self.open_url(path, body, **headers) as response:
            return response.status, response.read().decode()

    def request_json(self, path, body=None):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        samples = [
            sample for family in families for sample in family.samples if sample.name == name
        ]
        [value] = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value


class Server(Clients):
    def __init__(self, process, port, log):
        super().__init__(port)
        self.process, self._log, self.health_seen = process, log, set()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engines(self):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    @property
    def engine(self):
        return self.engines[0]

    def wait_until_ready(self):
        while 200 not in self.health_seen and self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.health_seen.add(self.request("/health")[0])
            time.sleep(0.1)


@contextlib.contextmanager
def start_server(model, *flags, env=None, command=COMMAND, wait=True, **options):
    port = find_free_port()
    with (
        tempfile.TemporaryDirectory() as directory,
        open(log := Path(directory, "log"), "w") as file,
    ):
        arguments = [*command, "serve", str(model), "--port", str(port), *map(str, flags)]
        options = {"cwd": directory, "env": os.environ | (env or {})} | options
        process = subprocess.Popen(arguments, stdout=file, stderr=file, **options)
        try:
            server = Server(process, port, log)
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            process.wait(60)
            print(log.read_text())
