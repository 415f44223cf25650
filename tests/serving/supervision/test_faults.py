"""Faults injected into a real engine, while a concurrent stream must be unaffected."""

import contextlib
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from faults import sitecustomize as faults
from servers import start_server, wait_until
from support import needs_kernels

STREAM = {"prompt": [5, 6], "max_tokens": 1000, "n": 24, "seed": 3, "ignore_eos": True}
STREAM |= {"return_token_ids": True, "allowed_token_ids": list(range(100, 2000))}


@pytest.fixture(scope="module")
def faulty_server(tiny):
    env = {"PYTHONPATH": str(Path(faults.__file__).parent)}
    with start_server(tiny, "--hang-timeout", 3, env=env) as server:
        server.expected = [
            choice["token_ids"]
            for choice in server.request_json("/v1/completions", STREAM)["choices"]
        ]
        yield server


@contextlib.contextmanager
def assert_recovers(server, restarts):
    """Hold a seeded stream open during the block, then check its tokens and the restart count."""
    before = server.get_metric("cpullm:engine_restarts_total")
    with (
        server.open_url("/v1/completions", STREAM | {"stream": True}) as response,
        ThreadPoolExecutor() as pool,
    ):
        first = response.readline()
        rest = pool.submit(response.read)
        yield
        events = (first + rest.result()).decode().split("\n\n")[:-2]
    tokens = [[] for _ in range(STREAM["n"])]
    for event in events:
        [choice] = json.loads(event.removeprefix("data: "))["choices"]
        tokens[choice["index"]] += choice["token_ids"]
    assert tokens == server.expected
    assert server.get_metric("cpullm:engine_restarts_total") - before == restarts
    wait_until(
        lambda: (
            server.request("/health")[0] == 200
            and not server.get_metric("vllm:kv_cache_usage_perc")
        )
    )


def inject_fault(server, token):
    return server.request("/v1/completions", {"prompt": [token, 7], "max_tokens": 2})


def test_step_exception_fails_only_its_request(faulty_server):
    with assert_recovers(faulty_server, restarts=0):
        status, text = inject_fault(faulty_server, faults.RAISE_TOKEN)
    assert (status, json.loads(text)["error"]["message"]) == (500, "an injected fault")


def test_stream_resumes_after_kill_and_health_reports_restart(faulty_server):
    with assert_recovers(faulty_server, restarts=1):
        faulty_server.engine.kill()
        wait_until(lambda: "restarting" in faulty_server.request("/health")[1])
        assert inject_fault(faulty_server, 5)[0] == 200  # it waits for the next engine


def test_grammar_resumes_after_kill(faulty_server):
    body = {
        "prompt": "a",
        "max_tokens": 1000,
        "n": 16,
        "structured_outputs": {"regex": r"(1,2;){200}"},
    }
    with faulty_server.open_url("/v1/completions", body | {"stream": True}) as response:
        first = response.readline()
        faulty_server.engine.kill()
        events = (first + response.read()).decode().split("\n\n")[:-2]
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices if choice["index"] == 0) == "1,2;" * 200


def test_request_that_crashes_engine_twice_fails_alone(faulty_server):
    with assert_recovers(faulty_server, restarts=2):
        status, text = inject_fault(faulty_server, faults.CRASH_TOKEN)
    assert status == 500
    assert re.search("repeatedly crashed the engine.*SIGSEGV", text)


def test_stopped_engine_is_replaced(faulty_server):
    with assert_recovers(faulty_server, restarts=1):
        os.kill(faulty_server.engine.pid, signal.SIGSTOP)
        wait_until(lambda: faulty_server.request("/health")[0] == 503)


def test_request_that_hangs_engine_fails(faulty_server):
    status, text = inject_fault(faulty_server, faults.HANG_TOKEN)
    assert (status, "hung" in text, inject_fault(faulty_server, 5)[0]) == (500, True, 200)


def test_slow_step_outlasts_hang_timeout_while_health_answers(faulty_server):
    with assert_recovers(faulty_server, restarts=0), ThreadPoolExecutor() as pool:
        slow_request, statuses = pool.submit(inject_fault, faulty_server, faults.SLOW_TOKEN), []
        while not slow_request.done():
            statuses.append(faulty_server.request("/health")[0])
            time.sleep(0.1)
    assert (slow_request.result()[0], set(statuses)) == (200, {200})
    assert len(statuses) > 1


def test_idle_server_uses_no_cpu(faulty_server):
    def get_cpu_activity():
        threads = [
            thread.id
            for process in (psutil.Process(faulty_server.process.pid), faulty_server.engine)
            for thread in process.threads()
        ]
        return sum(
            sum(psutil.Process(thread).num_ctx_switches()) for thread in threads
        ), faulty_server.engine.cpu_times()

    def is_idle():
        before = get_cpu_activity()
        time.sleep(1.5)
        return get_cpu_activity() == before

    assert inject_fault(faulty_server, 5)[0] == 200
    wait_until(is_idle, 30)


@needs_kernels
def test_crashing_kernel_falls_back_to_torch(faulty_server):
    assert inject_fault(faulty_server, faults.ROPE_CRASH_TOKEN)[0] == 200
    assert "The kernels for rope keep failing" in faulty_server.log
    assert "rope: torch" in faulty_server.request_json("/describe")["description"]


def test_sigterm_to_process_group_drains_requests(tiny):
    with start_server(tiny, "--shutdown-timeout", 100, start_new_session=True) as server:
        children = psutil.Process(server.process.pid).children()
        with server.open_url("/v1/completions", STREAM | {"stream": True}) as response:
            response.readline()
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_until(lambda: "Stopping" in server.log)
            text = response.read().decode()
        assert (text.count('"finish_reason": "length"'), server.process.wait(60)) == (24, 0)
        assert all(
            process.status() == psutil.STATUS_ZOMBIE
            for process in psutil.wait_procs(children, 10)[1]
        )
