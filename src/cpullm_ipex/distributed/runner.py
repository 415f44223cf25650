"""Run a step on all ranks. Rank 0 sends the input to the others and gathers the logits."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from ..attention.metadata import Chunk
from ..engine.program.step_program import StepProgram
from ..engine.runner import ModelInput, ModelRunner, SequenceOptions
from ..ops.runtime.plan import allocate_float32
from .group import RankGroup

logger = logging.getLogger("cpullm_ipex")

# A receiver must know a message's size, so the first message of a step has this fixed length.
HEADER_WORDS = 256


def encode_model_input(model_input: ModelInput) -> list[int]:
    words = [
        len(model_input.token_ids),
        len(model_input.logits_indices),
        len(model_input.chunks),
        *model_input.token_ids,
        *model_input.logits_indices,
    ]
    for (start, stop, block_table), options in zip(
        model_input.chunks, model_input.sequence_options, strict=True
    ):
        words += [start, stop, options.uses_long_rope, len(block_table), *block_table]
    return words


def decode_model_input(words: list[int]) -> ModelInput:
    remaining_words = iter(words)

    def read_words(count: int) -> list[int]:
        return list(itertools.islice(remaining_words, count))

    num_tokens, num_logits, num_chunks = read_words(3)
    model_input = ModelInput(read_words(num_tokens), [], read_words(num_logits))
    for _ in range(num_chunks):
        start, stop, uses_long_rope, num_blocks = read_words(4)
        model_input.chunks.append(Chunk(start, stop, read_words(num_blocks)))
        model_input.sequence_options.append(SequenceOptions(uses_long_rope=bool(uses_long_rope)))
    return model_input


class DistributedModelRunner(ModelRunner):
    def __init__(self, program: StepProgram, group: RankGroup, vocabularies: list[range]) -> None:
        """`vocabularies` holds the token ids of each tensor-parallel rank of the last stage."""
        super().__init__(
            program.dimensions, program.scheduler_config, program.weight_bytes, program.expert_bytes
        )
        self.num_pipeline_stages = group.pipeline_parallel_size
        self._program, self._group, self._vocabularies = program, group, vocabularies
        self._is_last_stage = group.pipeline_rank == group.pipeline_parallel_size - 1

    def _send_tensor(self, tensor: torch.Tensor, rank: int) -> Any:
        with self._group.exit_on_peer_failure():
            return distributed.isend(tensor, rank, self._group.world_group)

    def _receive_tensor(self, tensor: torch.Tensor, rank: int) -> Any:
        with self._group.exit_on_peer_failure():
            return distributed.irecv(tensor, rank, self._group.world_group)

    def _wait_for_transfers(self, *transfers: Any) -> None:
        with self._group.exit_on_peer_failure():
            for transfer in transfers:
                transfer.wait()

    @contextlib.contextmanager
    def _exit_on_step_error(self) -> Iterator[None]:
        """Exit the process on an error: a partial step leaves the ranks out of sync."""
        try:
            yield
        except Exception:
            logger.exception("Rank %d failed in a step", self._group.rank)
            os._exit(1)

    def run(self, model_input: ModelInput) -> NDArray[np.float32]:
        return self.submit(model_input)()

    def submit(self, model_input: ModelInput) -> Callable[[], NDArray[np.float32]]:
        group, num_logits = self._group, len(model_input.logits_indices)
        words = encode_model_input(model_input)
        padding = [0] * (HEADER_WORDS - 1 - len(words))
        message = torch.from_numpy(np.array([len(words), *words, *padding]))
        parts = [part for part in (message[:HEADER_WORDS], message[HEADER_WORDS:]) if len(part)]
        transfers = [
            self._send_tensor(part, rank) for rank in range(1, group.world_size) for part in parts
        ]
        logits = [
            allocate_float32(num_logits, len(vocabulary)) for vocabulary in self._vocabularies
        ]
        for rank, part in enumerate(logits, group.world_size - group.tensor_parallel_size):
            if rank and num_logits:
                transfers.append(self._receive_tensor(part, rank))
        with self._exit_on_step_error():
            local_logits = self._program.run(model_input)
        if self._is_last_stage:
            logits[0] = torch.from_numpy(local_logits)
        else:
            # Clone, because the next step overwrites the buffer.
            residual = self._program.residual[: len(model_input.token_ids)].clone()
            transfers.append(self._send_tensor(residual, group.tensor_parallel_size))

        def wait_for_logits() -> NDArray[np.float32]:
            self._wait_for_transfers(*transfers)
            return np.concatenate([part.numpy() for part in logits], axis=1)

        return wait_for_logits

    def run_secondary_step(self) -> None:
        """Receive a step from rank 0 and run this rank's part of it."""
        group, program = self._group, self._program
        header = torch.empty(HEADER_WORDS, dtype=torch.int64)
        self._wait_for_transfers(self._receive_tensor(header, 0))
        num_words, *words = header.tolist()
        if num_words > len(words):
            remainder = header.new_empty(num_words - len(words))
            self._wait_for_transfers(self._receive_tensor(remainder, 0))
            words += remainder.tolist()
        model_input = decode_model_input(words)
        residual = program.residual[: len(model_input.token_ids)]
        if group.pipeline_rank:
            self._wait_for_transfers(
                self._receive_tensor(residual, group.rank - group.tensor_parallel_size)
            )
        with self._exit_on_step_error():
            logits = program.run(model_input)
        if not self._is_last_stage:
            self._wait_for_transfers(
                self._send_tensor(residual, group.rank + group.tensor_parallel_size)
            )
        elif model_input.logits_indices:
            self._wait_for_transfers(self._send_tensor(torch.from_numpy(logits), 0))
