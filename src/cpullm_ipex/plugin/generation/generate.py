"""`generate` on the shared engine.

transformers' `generate` prepares the call, and only its decoding loop is replaced. The engine runs
calls whose options it supports, and `transformers_loop` runs those that differ only in token
selection. Any other call restarts on the original `generate`.
"""

import functools
import inspect
import secrets
from typing import Any

import numpy as np
import torch
import transformers
from transformers import GenerationMixin

from ...engine.scheduling.request import Request, SamplingConfig
from ...engine.shared import SharedEngine
from ..fallback import UnsupportedError, warn_once
from ..state import PatchState
from . import transformers_loop

# The sampler reads their settings from the generation config, and applies them in this order.
SUPPORTED_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
SUPPORTED_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
UNSUPPORTED_ARGUMENTS = (
    "assistant_model",
    "custom_generate",
    "synced_gpus",
    "position_ids",
    "inputs_embeds",
    "cache",
    "past_key_values",
)
UNSUPPORTED_OPTIONS = (
    "output_attentions",
    "output_hidden_states",
    "cache_implementation",
    "token_healing",
    "is_assistant",
)
PREPARED_INPUTS = {"attention_mask", "position_ids", "cache", "logits_to_keep", "use_cache"}
_POSITIONAL_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


def generate(model: Any, state: PatchState, /, *args: Any, **kwargs: Any) -> Any:
    original_generate = state.previous_generate or functools.partial(type(model).generate, model)
    try:
        if state.previous_generate:
            raise UnsupportedError("the model has a custom generate function")
        options = _prepare_options(
            model, dict(**dict(zip(_POSITIONAL_NAMES, args, strict=False)), **kwargs)
        )
        streamer, has_custom_processors = (
            options.pop("streamer", None),
            bool(options.get("logits_processor")),
        )
        loop = functools.partial(
            _run_decoding_loop, state.get_engine(model), streamer, has_custom_processors
        )
        return original_generate(**options, custom_generate=loop)
    except UnsupportedError as reason:
        warn_once(f"generate() runs transformers' loop on patched layers: {reason}.")
    return original_generate(*args, **kwargs)


def get_transformers_loop_reason(model: Any, state: PatchState) -> str | None:
    """Return why `generate` bypasses the engine's sampler by default, or None if it does not.

    This considers the model and its generation config. A call's arguments can override the latter.
    """
    if state.previous_generate:
        return "the model has a custom generate function"
    try:
        _prepare_options(model, {})
    except UnsupportedError as error:
        return str(error)
    if not _can_use_engine_sampler(model.generation_config, []):
        return "the generation config selects a transformers decoding loop"
    return None


def _prepare_options(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Reject unsupported options that call preparation would act on, and convert stop strings."""

    def get_setting(name: str) -> Any:
        if name in options:
            return options[name]
        configs = (options.get("generation_config"), model.generation_config)
        return next(
            (value for config in configs if (value := getattr(config, name, None)) is not None),
            None,
        )

    for name in UNSUPPORTED_ARGUMENTS:
        value = options.pop(name, None)
        if not (value is None or value is False or (isinstance(value, list) and not value)):
            raise UnsupportedError(f"{name} was passed")
    for name in UNSUPPORTED_OPTIONS:
        if get_setting(name):
            raise UnsupportedError(f"{name} is set")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("autocast is enabled")
    # With `custom_generate`, transformers drops the tokenizer before it builds this criterion.
    if (stop_strings := get_setting("stop_strings")) is not None and options.get(
        "tokenizer"
    ) is not None:
        criteria = transformers.StoppingCriteriaList(options.get("stopping_criteria") or [])
        criteria.append(transformers.StopStringCriteria(options["tokenizer"], stop_strings))
        options |= {"stop_strings": None, "stopping_criteria": criteria}
    return options


def _unpad_prompts(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[list[int]]:
    if input_ids.dtype not in (torch.int32, torch.int64) or not input_ids.numel():
        raise UnsupportedError("input_ids is empty or does not hold integers")
    if mask is None:
        return input_ids.tolist()
    mask = mask != 0
    if mask.shape != input_ids.shape or not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise UnsupportedError("attention_mask is not left padding")
    return [row[row_mask].tolist() for row, row_mask in zip(input_ids, mask, strict=True)]


def _can_use_engine_sampler(config: Any, processors: list[Any]) -> bool:
    return (
        config.get_generation_mode().value in ("greedy_search", "sample")
        and not config.return_dict_in_generate
        and all(type(processor) in SUPPORTED_PROCESSORS for processor in processors)
    )


def _build_sampling_settings(
    config: Any, criteria: list[Any], padded_length: int
) -> dict[str, Any]:
    eos_token_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    builtin_criteria = [
        vars(criterion) for criterion in criteria if type(criterion) in SUPPORTED_CRITERIA
    ]
    if [fields["max_length"] for fields in builtin_criteria if "max_length" in fields] != [
        config.max_length
    ] or (
        [
            token_id
            for fields in builtin_criteria
            if "eos_token_id" in fields
            for token_id in fields["eos_token_id"].tolist()
        ]
        != eos_token_ids
    ):
        raise UnsupportedError("a stopping criterion overrides the generation config")
    max_tokens = config.max_length - padded_length
    settings = {
        "max_tokens": max_tokens,
        "min_tokens": min(max((config.min_length or 0) - padded_length, 0), max_tokens),
        "stop_token_ids": tuple(eos_token_ids),
        "repetition_penalty": config.repetition_penalty,
        "temperature": 0.0,
    }
    if config.do_sample:
        settings |= {name: getattr(config, name) for name in ("temperature", "top_k", "min_p")}
        settings["top_p"] = config.top_p and min(config.top_p, 1.0)
    return {name: value for name, value in settings.items() if value is not None}


def _run_decoding_loop(
    shared_engine: SharedEngine,
    streamer: Any,
    has_custom_processors: bool,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    **inputs: Any,
) -> Any:
    for name in inputs.keys() - PREPARED_INPUTS:
        if inputs[name] is not None:
            raise UnsupportedError(f"{name} was passed")
    runner = shared_engine.engine.runner
    prompts = _unpad_prompts(input_ids, inputs.get("attention_mask"))
    if has_custom_processors or not _can_use_engine_sampler(generation_config, logits_processor):
        inputs |= {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        inputs["generation_config"] = generation_config
        with shared_engine.acquire_program() as program:
            lengths = list(map(len, prompts))
            return transformers_loop.run_transformers_loop(
                program, model, input_ids, lengths, streamer, inputs
            )
    settings = _build_sampling_settings(generation_config, stopping_criteria, input_ids.shape[1])
    if max(map(len, prompts)) + settings["max_tokens"] > runner.scheduler_config.max_model_len:
        raise UnsupportedError(
            f"the sequence length may exceed {runner.scheduler_config.max_model_len} tokens"
        )
    # transformers switches longrope's frequencies for the whole batch, based on its longest row.
    longrope_threshold = runner.dimensions.original_max_position_embeddings
    lengths = [*map(len, prompts), input_ids.shape[1]]
    may_cross_threshold = (
        longrope_threshold
        and min(lengths) <= longrope_threshold < max(lengths) + settings["max_tokens"]
    )
    if may_cross_threshold and min(lengths) != max(lengths):
        raise UnsupportedError(
            "a padded batch may exceed longrope's "
            f"original_max_position_embeddings={longrope_threshold}"
        )
    if not all(0 <= token < runner.dimensions.vocab_size for token in settings["stop_token_ids"]):
        raise UnsupportedError("eos_token_id is outside the vocabulary")

    # Seeds come from torch's RNG, so that `torch.manual_seed` determines the output.
    do_sample = generation_config.do_sample
    seeds = torch.randint(2**62, (len(prompts),)).tolist() if do_sample else [0] * len(prompts)
    cache_salt = secrets.token_bytes(16)  # the weights may have changed since another call began
    requests = [
        Request(prompt, SamplingConfig(**settings, seed=seed), cache_salt)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    custom_criteria = transformers.StoppingCriteriaList(
        criterion for criterion in stopping_criteria if type(criterion) not in SUPPORTED_CRITERIA
    )
    pad_token = generation_config._pad_token_tensor
    pads_finished_rows = pad_token is not None and any(
        hasattr(criterion, "eos_token_id") for criterion in stopping_criteria
    )
    shared_engine.add_requests(requests)
    try:
        return _collect_tokens(
            shared_engine,
            requests,
            input_ids,
            custom_criteria,
            int(pad_token) if pads_finished_rows else None,
            streamer,
        )
    finally:
        shared_engine.abort_requests(requests)


def _collect_tokens(
    shared_engine: SharedEngine,
    requests: list[Request],
    input_ids: torch.Tensor,
    criteria: Any,
    pad_token_id: int | None,
    streamer: Any,
) -> torch.Tensor:
    """Collect one token per row at a time, as transformers' streamers and criteria expect.

    A finished row is padded. If `pad_token_id` is None it keeps generating until every row has
    finished, as in transformers.
    """
    params = requests[0].params
    columns: list[list[int]] = []
    finished = [False] * len(requests)

    def is_column_ready() -> bool:
        return all(
            request.num_output_tokens > len(columns) or request.finish_reason
            for request in requests
        )

    if streamer is not None:
        streamer.put(input_ids.cpu())
    sequences = input_ids
    while len(columns) != params.max_tokens and not all(finished):
        shared_engine.run_until(is_column_ready)
        column = []
        for request, is_finished in zip(requests, finished, strict=True):
            if is_finished and pad_token_id is not None:
                column.append(pad_token_id)
            elif request.error and request.num_output_tokens <= len(columns):
                raise request.error
            else:
                column.append(request.token_ids[request.num_prompt_tokens + len(columns)])
        columns.append(column)
        finished = [
            is_finished or token_id in params.stop_token_ids
            for is_finished, token_id in zip(finished, column, strict=True)
        ]
        if criteria:
            sequences = torch.cat([sequences, torch.tensor(column)[:, None]], dim=1)
            stop_flags = criteria(sequences, None).tolist()
            finished = [
                is_finished or stop for is_finished, stop in zip(finished, stop_flags, strict=True)
            ]
            if pad_token_id is not None:
                shared_engine.abort_requests(
                    request
                    for request, is_finished in zip(requests, finished, strict=True)
                    if is_finished
                )
        if streamer is not None:
            streamer.put(torch.from_numpy(np.array(column)))
    if streamer is not None:
        streamer.end()
    return torch.cat([input_ids, torch.tensor(columns).T], dim=1)
