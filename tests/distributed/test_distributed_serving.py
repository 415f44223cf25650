"""Serving with real ranks: local ones, and ones under torchrun in two network namespaces."""

import contextlib
import ctypes
import ipaddress
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from servers import save_with_tokenizer, start_server, wait_until
from support import build_prompts, build_tiny_model

from cpullm_ipex.ops.hardware import host

MODEL_CONFIG = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
}
PROMPTS = [build_prompts(length)["input_ids"][0].tolist() for length in (300, 5, 40, 1, 77)]
BODY = {"prompt": PROMPTS, "max_tokens": 300, "temperature": 0, "ignore_eos": True}
BODY |= {"return_token_ids": True, "stream": True}
CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="module")
def reference_model():
    return build_tiny_model(**MODEL_CONFIG)


@pytest.fixture(scope="module")
def model_directory(reference_model, tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"), reference_model)


@pytest.fixture(scope="module")
def expected(reference_model):
    outputs = []
    for prompt in PROMPTS:
        [token_ids] = reference_model.generate(torch.tensor([prompt]), max_new_tokens=300)
        outputs.append(token_ids[len(prompt) :].tolist())
    return outputs


def stream_token_ids(server, on_first_event=lambda: None):
    with server.open_url("/v1/completions", BODY) as response:
        first_line = response.readline()
        on_first_event()
        events = (first_line + response.read()).decode().split("\n\n")[:-2]
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    return [
        [token_id for choice in choices if choice["index"] == i for token_id in choice["token_ids"]]
        for i in range(len(PROMPTS))
    ]


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_local_ranks_match_unpatched_model_after_rank_kill(model_directory, expected, flag):
    with start_server(model_directory, flag, 2) as server:
        assert stream_token_ids(server) == expected
        addresses = [
            connection.laddr.ip
            for engine in server.engines
            for connection in engine.net_connections()
        ]
        assert addresses
        uses_shared_memory = flag == "--tensor-parallel-size" and host.get_isa() is not None
        assert ("shared memory" in server.log) == uses_shared_memory
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert stream_token_ids(server, server.engines[1].kill) == expected
        assert "Restarting the engine: rank 1 was ended by SIGKILL" in server.log


def run_ip(arguments):
    return subprocess.run(["ip", *arguments.split()], capture_output=True).returncode == 0


@pytest.fixture
def namespaces():
    names = [f"cpullm{os.getpid()}{side}" for side in "ab"]
    try:
        is_created = shutil.which("ip") and all(run_ip(f"netns add {name}") for name in names)
        if not (
            is_created
            and run_ip(
                f"link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}"
            )
        ):
            pytest.skip("this user cannot create network namespaces")
        for number, name in enumerate(names, 1):
            for arguments in (
                f"address add 10.77.0.{number}/24 dev veth0",
                "link set veth0 up",
                "link set lo up",
            ):
                assert run_ip(f"-n {name} {arguments}")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            run_ip(f"netns delete {name}")


@contextlib.contextmanager
def enter_namespace(name):
    """Move this thread, and the processes that it starts, into the network namespace `name`."""
    with open("/proc/thread-self/ns/net") as original, open(f"/run/netns/{name}") as target:
        assert not ctypes.CDLL(None).setns(target.fileno(), CLONE_NEWNET)
        try:
            yield
        finally:
            ctypes.CDLL(None).setns(original.fileno(), CLONE_NEWNET)


@pytest.mark.parametrize("flag", ["-tp", "-pp"])
def test_two_hosts_match_unpatched_model_after_kill_and_link_failure(
    model_directory, expected, namespaces, flag
):
    env, servers = {"GLOO_SOCKET_IFNAME": "veth0", "OMP_NUM_THREADS": "1"}, []
    with contextlib.ExitStack() as stack:
        for node in (1, 0):
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--node-rank={node}",
            ]
            command += ["--master-addr=10.77.0.1", "--master-port=29500", "-m", "cpullm_ipex"]
            stack.enter_context(enter_namespace(namespaces[node]))
            servers.append(
                stack.enter_context(
                    start_server(model_directory, flag, 2, env=env, command=command, wait=not node)
                )
            )
        secondary, primary = servers
        assert stream_token_ids(primary) == expected
        assert "shared memory" not in primary.log
        descendants = psutil.Process(secondary.process.pid).children(recursive=True)
        [engine] = [
            process for process in descendants if "spawn_main" in " ".join(process.cmdline())
        ]
        assert stream_token_ids(primary, engine.kill) == expected
        assert "Rank 0 has lost another rank" in primary.log
        if flag == "-pp":
            assert run_ip(f"-n {namespaces[1]} link set veth0 down")
            wait_until(lambda: primary.request("/health")[0] == 503)
            assert run_ip(f"-n {namespaces[1]} link set veth0 up")
            assert stream_token_ids(primary) == expected
