"""A model's tokenizer, which both the server and the engine's process load."""

import copy
from typing import Any

from tokenizers import Tokenizer

from ...model_paths import format_load_error
from ...options import EngineOptions
from ..errors import EngineError
from ..protocol import EngineReady


def load_tokenizer(options: EngineOptions) -> Any:
    # Imports transformers, which is slow; /health must respond in the meantime.
    from ...plugin.tokenizer_loading import load_pretrained_tokenizer

    source, hub_options = options.tokenizer or options.model, options.hub_options
    if options.tokenizer:
        hub_options.pop("revision", None)  # the revision applies only to the model
    try:
        tokenizer = load_pretrained_tokenizer(source, **hub_options)
    except Exception as error:
        raise EngineError(
            f"cannot load the tokenizer of {source}: {format_load_error(error)}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise EngineError(f"{source} has no tokenizer that the tokenizers library can run")
    return tokenizer


def copy_backend_tokenizer(tokenizer: Any) -> Tokenizer:
    """Return a copy without padding or truncation. It is never mutated, so it is thread-safe."""
    backend = copy.copy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return backend


def get_eos_token_ids(engine_info: EngineReady, tokenizer: Any) -> tuple[int, ...]:
    candidates = dict.fromkeys([*engine_info.eos_token_ids, tokenizer.eos_token_id])
    return tuple(
        token_id
        for token_id in candidates
        if token_id is not None and 0 <= token_id < engine_info.vocab_size
    )
