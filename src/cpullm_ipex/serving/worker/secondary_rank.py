"""The worker for ranks other than 0, which receive their steps from rank 0."""

from collections.abc import Callable

from ...plugin.distributed.loader import RankModel
from ..protocol import Command, EngineOutput, EngineReady, SchedulerStats
from .base import Worker


class SecondaryRankWorker(Worker):
    def __init__(self, rank_model: RankModel) -> None:
        self._runner = runner = rank_model.runner
        self.engine_info = EngineReady(
            "generate", runner.dimensions.vocab_size, runner.scheduler_config.max_model_len, ""
        )

    def prepare_command(self, command: Command) -> Callable[[], None]:
        raise TypeError("only rank 0 accepts requests")

    @property
    def has_work(self) -> bool:
        return True

    def schedule(self) -> list[int]:
        return []

    def execute(self) -> list[EngineOutput]:
        while True:
            self._runner.run_secondary_step()

    def collect_stats(self) -> SchedulerStats:
        return SchedulerStats()
