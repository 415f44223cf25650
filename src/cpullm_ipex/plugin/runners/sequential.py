"""The fallback runner: one sequence at a time, with the model's native cache."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...attention.metadata import BLOCK_SIZE, count_blocks
from ...engine.runner import ModelDimensions, ModelInput, ModelRunner
from ...engine.scheduling.scheduler import SchedulerConfig
from ..fallback import logger
from ..lowering.verification import check_runner, compute_reference_logits, get_logits_tolerance
from ..model_config import get_vocab_size

MAX_NUM_SEQS = 4  # sequences run serially, so a higher limit would only hold more caches
CACHE_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _SequenceState:
    token_ids: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    cache: Any = None


class SequentialModelRunner(ModelRunner):
    """Uses blocks only to count tokens, and identifies a sequence by its first block id."""

    supports_prefix_caching = False  # a recurrent state cannot be shared or rolled back

    def __init__(self, model: Any, max_model_len: int, max_num_seqs: int) -> None:
        vocab_size = get_vocab_size(model)
        scheduler_config = SchedulerConfig(
            MAX_NUM_SEQS * count_blocks(max_model_len), BLOCK_SIZE, max_model_len
        )
        super().__init__(
            ModelDimensions(vocab_size, 1, 1, 1, 1, torch.int8),
            replace(scheduler_config, max_num_seqs=min(max_num_seqs, MAX_NUM_SEQS)),
            1,
        )
        self._model = model
        self._sequences: dict[int, _SequenceState] = {}
        parameters = inspect.signature(type(model).forward).parameters
        self._accepts_logits_to_keep = "logits_to_keep" in parameters
        self._cache_name = next(
            (cache_name for cache_name in CACHE_ARGUMENT_NAMES if cache_name in parameters), None
        )
        expected, tolerance = (
            compute_reference_logits(model, vocab_size),
            get_logits_tolerance(model),
        )
        try:
            check_runner(self, expected, tolerance)
        except (RuntimeError, TypeError, ValueError, KeyError, IndexError):
            logger.warning("The model's cache failed verification; serving without one.")
            self._cache_name = None
            check_runner(self, expected, tolerance)

    def retain_sequences(self, first_blocks: Iterable[int]) -> None:
        self._sequences = {
            block: self._sequences[block] for block in first_blocks if block in self._sequences
        }

    def run(self, model_input: ModelInput) -> NDArray[np.float32]:
        logits = [torch.empty(0, self.dimensions.vocab_size, dtype=torch.float32)]
        first_row = 0
        for start, stop, block_table in model_input.chunks:
            if not start:
                self._sequences[block_table[0]] = _SequenceState()
            sequence = self._sequences[block_table[0]]
            chunk_rows = range(first_row, first_row + stop - start)
            first_row = chunk_rows.stop
            sequence.token_ids += model_input.token_ids[chunk_rows.start : chunk_rows.stop]
            # Run only when logits are requested, so that a prompt runs in one call: not every model
            # supports chunked prefill.
            if num_logits := sum(index in chunk_rows for index in model_input.logits_indices):
                logits.append(self._run_new_tokens(sequence, num_logits))
        return torch.cat(logits).numpy()

    def _run_new_tokens(self, sequence: _SequenceState, num_logits: int) -> torch.Tensor:
        cache_name, logits = self._cache_name, []
        options = (
            {cache_name: sequence.cache, "use_cache": True} if cache_name else {"use_cache": False}
        )
        options |= {"logits_to_keep": num_logits} if self._accepts_logits_to_keep else {}
        chunks = [sequence.token_ids[sequence.num_computed_tokens :]]
        if sequence.num_computed_tokens:  # some recurrent layers accept only one new token
            chunks = [[token] for token in chunks[0]]
        for chunk in chunks:
            with torch.inference_mode():
                output = self._model(torch.tensor([chunk]), **options, return_dict=True)
            logits.append(output.logits[0, -num_logits:, : self.dimensions.vocab_size])
            if cache_name:
                caches = [output[key] for key in CACHE_ARGUMENT_NAMES if key in output]
                sequence.cache = options[cache_name] = caches[0]  # IndexError if there is no cache
                sequence.num_computed_tokens = len(sequence.token_ids)
        return torch.cat(logits)[-num_logits:].float()
