"""One engine instance: a process for each rank on this host, and the pipes to them."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import queue
import signal
import tempfile
import threading
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from ... import openmp
from ...ops.runtime.heartbeat import KernelHeartbeat
from ...options import LOST_PEER_EXIT_CODE, EngineOptions, RankInfo, get_torchrun_rank_info
from ..protocol import Command, EngineOutputs, EngineReady, LoadFailed

MAX_STEP_IDS = 4096


class RankStatus(ctypes.Structure):
    """A rank's current kernel and requests, in shared memory that is readable after a crash."""

    _fields_ = [
        ("heartbeat", KernelHeartbeat),
        ("num_request_ids", ctypes.c_int64),
        ("request_ids", ctypes.c_int64 * MAX_STEP_IDS),
    ]

    def set_running_requests(self, request_ids: list[int]) -> None:
        self.num_request_ids = min(len(request_ids), MAX_STEP_IDS)
        self.request_ids[: self.num_request_ids] = request_ids[:MAX_STEP_IDS]
        self.heartbeat.num_launches += 1


def _run_child(*arguments: Any) -> None:
    # These may be sent to the whole process group, and only the server handles them.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    from ..worker import main  # imports torch

    main.run_worker(*arguments)


class EngineProcesses:
    def __init__(self, options: EngineOptions, disabled_ops: frozenset[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self.messages: asyncio.Queue[EngineReady | LoadFailed | EngineOutputs | None] = (
            asyncio.Queue()
        )
        self._command_queue: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._cleanup = contextlib.ExitStack()
        rank_infos = [get_torchrun_rank_info() or RankInfo()]
        if options.world_size > 1 and not get_torchrun_rank_info():
            directory = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cpullm-"))
            rank_infos = [
                RankInfo(rank, rank, options.world_size, rendezvous_directory=directory)
                for rank in range(options.world_size)
            ]
        # A child forked after an OpenMP parallel region would hang in its next one.
        context = multiprocessing.get_context("spawn")
        self.statuses: list[Any] = [context.RawValue(RankStatus) for _ in rank_infos]
        self._pipes: list[Connection] = []
        self._processes, self._ranks = [], [rank_info.rank for rank_info in rank_infos]
        for rank_info, status in zip(rank_infos, self.statuses, strict=True):
            parent_pipe, child_pipe = context.Pipe()
            arguments = (options, rank_info, disabled_ops, child_pipe, status)
            self._processes.append(context.Process(target=_run_child, args=arguments, daemon=True))
            with openmp.unpin_thread():
                self._processes[-1].start()
            self._pipes.append(parent_pipe)
            child_pipe.close()
        self.first_exited_index = 0
        self.is_hung = False  # set by the watchdog before it kills the processes
        self._threads = [
            threading.Thread(target=loop, daemon=True)
            for loop in (self._receive_loop, self._send_loop)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, command: Command) -> None:
        self._command_queue.put(command)

    def _send_loop(self) -> None:
        """Send queued commands. It runs in a thread, since a hung engine blocks the pipe."""
        with contextlib.suppress(OSError):
            while command := self._command_queue.get():
                commands = [command]
                while not self._command_queue.empty() and (command := self._command_queue.get()):
                    commands.append(command)
                self._pipes[0].send(commands)
                if command is None:
                    return

    def _receive_loop(self) -> None:
        """Queue the messages from every rank, and None as soon as one of them exits."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                for pipe in wait(self._pipes):
                    self.first_exited_index = self._pipes.index(pipe)  # type: ignore[arg-type]
                    message = self._pipes[self.first_exited_index].recv()
                    self._loop.call_soon_threadsafe(self.messages.put_nowait, message)
        self._loop.call_soon_threadsafe(self.messages.put_nowait, None)

    def get_progress(self) -> tuple[int, float]:
        """Return the number of kernel launches and steps so far, and the CPU time in seconds."""
        cpu_seconds = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(psutil.Process(process.pid).cpu_times()[:2])
        return sum(status.heartbeat.num_launches for status in self.statuses), cpu_seconds

    def kill(self) -> None:
        for process in self._processes:
            process.kill()  # it has no state to save

    def close(self) -> None:
        first_exited = self._processes[self.first_exited_index]
        if not self._threads[0].is_alive():
            first_exited.join(1)  # its pipe closes slightly before its exit code is available
        self.kill()
        self._command_queue.put(None)
        for process in self._processes:
            process.join()
        for thread in self._threads:
            thread.join()
        for pipe in self._pipes:
            pipe.close()
        self._cleanup.close()

    @property
    def exit_code(self) -> int | None:
        """The code of the first process to exit. This and the next two are valid after `close`."""
        return self._processes[self.first_exited_index].exitcode

    @property
    def has_crashed(self) -> bool:
        """Whether it crashed or hung, as opposed to being killed or losing a peer."""
        return self.is_hung or self.exit_code not in (-signal.SIGKILL, LOST_PEER_EXIT_CODE)

    @property
    def exit_reason(self) -> str:
        is_distributed = len(self._ranks) > 1 or get_torchrun_rank_info()
        name = (
            f"rank {self._ranks[self.first_exited_index]}"
            if is_distributed
            else "the engine process"
        )
        return f"{name} {'hung' if self.is_hung else _format_exit_status(self.exit_code)}"


def _format_exit_status(status: int | None) -> str:
    if status == LOST_PEER_EXIT_CODE:
        return "lost its connection to another rank"
    with contextlib.suppress(ValueError):
        return f"was ended by {signal.Signals(-(status or 0)).name}"
    return f"exited with status {status}"
