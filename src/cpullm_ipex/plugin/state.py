"""The state of a patched model: its options, and the engine built for its current weights."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch

from .. import forking
from ..backend_table import get_backends
from ..engine.program.step_program import StepProgram
from ..engine.runner import ModelDimensions, ModelRunner
from ..engine.scheduling.scheduler import SchedulerConfig
from ..engine.shared import SharedEngine
from ..engine.spec_decode import DraftProposer
from ..ops.dispatch.backends import BackendOption
from ..options import CapacityOptions
from .capacity import build_scheduler_config
from .fallback import UnsupportedError
from .lowering.architectures import get_architecture_spec
from .lowering.decoder_builder import build_decoder
from .lowering.lora import Adapter
from .lowering.verification import check_program
from .model_config import get_model_dimensions
from .modules.snapshot import Snapshot

STATE_ATTRIBUTE = "_cpullm_ipex"
# The memory is only reserved: a KV cache block is committed on first use.
GENERATE_CAPACITY = CapacityOptions(memory_fraction=0.5)


@dataclasses.dataclass
class PatchState:
    backend: BackendOption
    int8_kv_cache: bool
    enable_speculation: bool
    draft_model: Any  # a patched model, or None for n-gram lookup in the context
    previous_generate: Any  # the instance's `generate` attribute before patching, if any

    def __post_init__(self) -> None:
        self._reset_engine()
        forking.call_in_child(self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """Drop the engine, which may hold other threads' requests and a half-finished step."""
        torch.set_num_threads(1)  # libgomp would wait forever for the parent's worker threads
        self._reset_engine()

    def _reset_engine(self) -> None:
        self._lock = threading.Lock()
        # The modules and the serialized configs that `_engine` was built from.
        self._engine_key: tuple[Snapshot, str] | None = None
        self._engine: SharedEngine | str = ""  # or the reason that the model is unsupported

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the engine, so that a copy of the model builds a separate one on first use."""
        return PatchState, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def get_dimensions(self, model: Any) -> ModelDimensions:
        return get_model_dimensions(model, torch.int8 if self.int8_kv_cache else model.dtype)

    def build_program(
        self, model: Any, scheduler_config: SchedulerConfig, adapters: Sequence[Adapter] = ()
    ) -> StepProgram:
        get_architecture_spec(model)
        try:
            check_program(model)
            decoder = build_decoder(model, self.get_dimensions(model), adapters)
        except (RuntimeError, ValueError) as error:  # the config and the model are inconsistent
            raise UnsupportedError(str(error)) from error
        return StepProgram(decoder, scheduler_config, get_backends(model.dtype, self.backend))

    def build_draft_proposer(self, runner: ModelRunner) -> DraftProposer | None:
        if self.draft_model is None:
            return DraftProposer(runner) if self.enable_speculation else None
        try:
            draft_program = self.build_program(
                self.draft_model, DraftProposer.build_draft_config(runner.scheduler_config)
            )
        except UnsupportedError as reason:
            raise ValueError(f"speculation cannot use this draft model: {reason}") from None
        return DraftProposer(runner, draft_program)

    def get_engine(self, model: Any) -> SharedEngine:
        """Return the engine, and rebuild it first if the model has changed.

        Raise UnsupportedError if the model in its current state cannot run on the step program.
        """
        get_architecture_spec(model)
        with self._lock:
            models = [model, *([self.draft_model] if self.draft_model else [])]
            configs = repr([vars(source.config) for source in models])
            if not (
                self._engine_key
                and self._engine_key[0].is_current()
                and self._engine_key[1] == configs
            ):
                self._engine_key, self._engine = None, ""  # release the old weights first
                snapshot = Snapshot(*models)
                scheduler_config = build_scheduler_config(
                    model, self.get_dimensions(model), GENERATE_CAPACITY
                )
                try:
                    program = self.build_program(model, scheduler_config)
                    self._engine = SharedEngine(program, self.build_draft_proposer(program))
                except UnsupportedError as reason:
                    self._engine = str(reason)
                self._engine_key = snapshot, configs
            if isinstance(self._engine, str):
                raise UnsupportedError(self._engine)
            return self._engine


def get_patch_state(model: Any) -> PatchState | None:
    return vars(model).get(STATE_ATTRIBUTE)
