"""The engine process: load the model, then run steps until the server exits."""

import contextlib
import ctypes
import dataclasses
import gc
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from ... import package_conflicts
from ...model_paths import format_load_error
from ...ops.runtime import heartbeat
from ...options import EngineOptions, RankInfo
from ..protocol import (
    AbortRequest,
    EngineOutput,
    EngineOutputs,
    GenerateRequest,
    LoadFailed,
    TokenOutput,
)
from .base import Worker

# Seconds between output messages. Each open stream costs the server one write per message.
MIN_OUTPUT_INTERVAL, MAX_OUTPUT_INTERVAL, OUTPUT_INTERVAL_PER_SEQUENCE = 0.03, 0.1, 0.006
PR_SET_PDEATHSIG = 1

Actions = queue.SimpleQueue[list[Callable[[], None]]]


def run_worker(
    options: EngineOptions,
    rank_info: RankInfo,
    disabled_ops: frozenset[str],
    connection: Connection,
    status: Any,
) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # Linux only; it kills even a hung child
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cpullm_ipex").setLevel(logging.INFO)
    heartbeat.current = status.heartbeat
    workers: list[Worker] = []
    actions: Actions = queue.SimpleQueue()
    threading.Thread(
        target=_receive_commands, args=(connection, workers, actions), daemon=True
    ).start()
    with contextlib.suppress(ConnectionError):  # the server has exited
        try:
            worker = _load_worker(options, rank_info, disabled_ops)
        except Exception as error:
            connection.send(LoadFailed(format_load_error(error)))
            return
        gc.collect()
        gc.freeze()  # later collections skip the long-lived objects
        workers.append(worker)
        # Of the ranks that the server started, only rank 0 reports to it.
        if not (rank_info.rank and rank_info.rendezvous_directory):
            connection.send(worker.engine_info)
        _run_main_loop(worker, actions, connection, status)


def _load_worker(
    options: EngineOptions, rank_info: RankInfo, disabled_ops: frozenset[str]
) -> Worker:
    package_conflicts.disable_conflicting_packages(quiet=True)
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # a killed process would leak the default, a semaphore
    from ...ops.dispatch.backends import BackendSpec
    from ...plugin.checkpoints.provenance import record_digests
    from .factory import build_worker

    if disabled_ops:
        options.load_options["backend"] = BackendSpec("auto", disabled_ops)
    with record_digests() as file_digests:
        worker = build_worker(options, rank_info, owns_process=True)
    worker.engine_info = dataclasses.replace(worker.engine_info, file_digests=file_digests)
    return worker


def _receive_commands(connection: Connection, workers: list[Worker], actions: Actions) -> None:
    """Receive commands. Grammars compile in a further thread, so that they delay nothing else."""
    compiler, compiling_ids = ThreadPoolExecutor(1), set[int]()

    def prepare_in_background(command: GenerateRequest | AbortRequest) -> None:
        actions.put([workers[0].prepare_command(command)])
        compiling_ids.discard(command.id)

    try:
        while True:
            prepared = []
            for command in connection.recv():
                if isinstance(command, GenerateRequest) and command.grammar:
                    compiling_ids.add(command.id)
                if (
                    isinstance(command, GenerateRequest | AbortRequest)
                    and command.id in compiling_ids
                ):
                    compiler.submit(prepare_in_background, command)  # an abort follows its request
                else:
                    prepared.append(workers[0].prepare_command(command))
            actions.put(prepared)
    except (EOFError, OSError):
        os._exit(0)


def _run_main_loop(worker: Worker, actions: Actions, connection: Connection, status: Any) -> None:
    outputs: list[EngineOutput] = []
    send_time = 0.0
    while True:
        if not worker.has_work and actions.empty():
            status.set_running_requests([])
            connection.send(EngineOutputs(outputs, worker.collect_stats()))
            outputs = []
            while actions.empty() and worker.run_idle_task():
                pass
            for action in actions.get():  # blocks while idle
                action()
        while not actions.empty():
            for action in actions.get():
                action()
        # Waking the server takes a core from the kernels, so short steps share a message. First
        # and last tokens are sent immediately, and no output waits behind a prefill.
        if time.monotonic() >= send_time or (outputs and worker.has_pending_prefill):
            connection.send(EngineOutputs(outputs, stats := worker.collect_stats()))
            interval = max(MIN_OUTPUT_INTERVAL, OUTPUT_INTERVAL_PER_SEQUENCE * stats.running)
            outputs, send_time = [], time.monotonic() + min(interval, MAX_OUTPUT_INTERVAL)
        if request_ids := worker.schedule():
            status.set_running_requests(request_ids)
        for output in worker.execute():
            outputs.append(output)
            if (
                not isinstance(output, TokenOutput)
                or output.finish_reason
                or worker.is_first_token(output)
            ):
                send_time = 0.0
