"""The RoPE cosines and sines of a step, gathered from tables that grow with the context."""

import numpy as np
from numpy.typing import NDArray

from ...ops.runtime.plan import allocate_float32
from ..runner import ModelInput
from ..scheduling.scheduler import SchedulerConfig
from .decoder import CosSinFunction


class RotaryCache:
    """With longrope there are two tables; sequences with `uses_long_rope` use the second."""

    def __init__(
        self,
        compute_cos_sin: CosSinFunction,
        config: SchedulerConfig,
        longrope_threshold: int | None,
    ) -> None:
        self._compute_cos_sin, self._max_model_len = compute_cos_sin, config.max_model_len
        self._longrope_threshold = min(
            longrope_threshold or config.max_model_len, config.max_model_len
        )
        initial_table = compute_cos_sin(1).numpy()
        self._tables = {False: initial_table, True: initial_table[:0]}
        self.cos_sin = allocate_float32(config.max_num_batched_tokens, *initial_table.shape[1:])
        self._cos_sin_array = self.cos_sin.numpy()

    def set_positions(self, model_input: ModelInput, positions: list[int]) -> None:
        if not any(options.uses_long_rope for options in model_input.sequence_options):
            table = self._get_table(False, max(positions))
            self._cos_sin_array[: len(positions)] = table.take(positions, 0)
            return
        for row, (options, position) in enumerate(
            zip(model_input.row_options, positions, strict=True)
        ):
            self._cos_sin_array[row] = self._get_table(options.uses_long_rope, position)[position]

    def _get_table(self, uses_long_rope: bool, max_position: int) -> NDArray[np.float32]:
        if max_position >= len(self._tables[uses_long_rope]):
            # The model's rotary module selects its frequencies by the requested position count.
            if uses_long_rope:
                min_count, max_count = self._longrope_threshold + 1, self._max_model_len
            else:
                min_count, max_count = 256, self._longrope_threshold
            count = max(max_position + 1, min(max(2 * max_position, min_count), max_count))
            self._tables[uses_long_rope] = self._compute_cos_sin(count).numpy()
        return self._tables[uses_long_rope]
