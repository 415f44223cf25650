"""The interface between the engine process's main loop and a model of any task."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable

from ..protocol import Command, EngineOutput, EngineReady, ErrorOutput, SchedulerStats, TokenOutput

logger = logging.getLogger("cpullm_ipex")


class Worker(ABC):
    engine_info: EngineReady

    @abstractmethod
    def prepare_command(self, command: Command) -> Callable[[], None]:
        """Do a command's slow work, in any thread. Return the action for the main loop to run."""

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def schedule(self) -> list[int]:
        """Select the next step, and return the ids of its requests."""

    @abstractmethod
    def execute(self) -> list[EngineOutput]:
        """Run the step that `schedule` selected."""

    @abstractmethod
    def collect_stats(self) -> SchedulerStats: ...

    @property
    def has_pending_prefill(self) -> bool:
        """Whether the next step may include a prefill, and so take long."""
        return True

    def run_idle_task(self) -> bool:
        """Do one short unit of background work. Return whether any remains."""
        return False

    def is_first_token(self, output: TokenOutput) -> bool:
        return False


def build_error_output(request_id: int, error: BaseException, status: int = 500) -> ErrorOutput:
    """Log the traceback of a 5xx error, but not its message, which may quote the request."""
    if status >= 500:
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return ErrorOutput(request_id, str(error) or type(error).__name__, status)
