"""Start engine processes, and replace them when they exit."""

import asyncio
import dataclasses
import logging
from collections import Counter

from ...options import EngineOptions
from ..errors import EngineError
from ..protocol import EngineOutputs, EngineReady, LoadFailed
from .processes import EngineProcesses

logger = logging.getLogger("cpullm_ipex")

MAX_FAILED_STARTS = 5  # consecutive
MAX_KERNEL_CRASHES = 2  # after which the op runs on torch


class RestartLoop:
    """Used alone for a secondary rank under torchrun. `Supervisor` adds requests to it."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self._has_been_ready = False  # any engine
        self._became_ready = False  # the current engine
        self._crash_counts: Counter[tuple[str, ...]] = Counter()
        self._disabled_ops: frozenset[str] = frozenset()

    async def run(self) -> None:
        """Raise EngineError once no engine can be started."""
        failed_start_count = 0
        while True:
            engine = EngineProcesses(self._get_start_options(), self._disabled_ops)
            self._became_ready = False
            try:
                load_error = await self._relay_messages(engine)
            finally:
                await asyncio.shield(asyncio.to_thread(engine.close))
            reason = load_error or engine.exit_reason
            disabled_kernel = not load_error and self._disable_crashed_kernel(engine)
            failed_start_count = 0 if self._became_ready else failed_start_count + 1
            can_retry = self._has_been_ready or disabled_kernel
            if failed_start_count >= MAX_FAILED_STARTS or not can_retry:
                raise self._build_load_error(reason)
            logger.error("Restarting the engine: %s.", reason)
            self._handle_restart(engine, disabled_kernel)

    def _get_start_options(self) -> EngineOptions:
        """Restrict a restart to the cached Hub revisions, since a branch may have moved."""
        overrides = {"local_files_only": True} if self._has_been_ready else {}
        return dataclasses.replace(self.options, load_options=self.options.load_options | overrides)

    def _build_load_error(self, reason: str) -> EngineError:
        return EngineError(f"cannot load {self.options.model}: {reason}")

    async def _relay_messages(self, engine: EngineProcesses) -> str | None:
        """Handle messages until the engine exits. Return its load error, if it reported one."""
        while isinstance(message := await engine.messages.get(), EngineReady | EngineOutputs):
            self._became_ready = self._has_been_ready = True
        return message.reason if isinstance(message, LoadFailed) else None

    def _handle_restart(self, engine: EngineProcesses, disabled_kernel: bool) -> None:
        """Called after `engine` has exited, and before the next one starts."""

    def _disable_crashed_kernel(self, engine: EngineProcesses) -> bool:
        """Count a crash against the op that was running. Return whether it is now disabled."""
        if not engine.has_crashed:
            return False
        ops = engine.statuses[engine.first_exited_index].heartbeat.ops
        self._crash_counts[ops] += 1
        max_crashes = MAX_KERNEL_CRASHES if self._has_been_ready else 1
        if self._disabled_ops.issuperset(ops) or self._crash_counts[ops] < max_crashes:
            return False
        logger.error("The kernels for %s keep failing; plain torch takes over.", ", ".join(ops))
        self._disabled_ops |= set(ops)
        return True
