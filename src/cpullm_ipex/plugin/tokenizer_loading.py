"""Load the tokenizer of a Hub model, a local directory or a GGUF file."""

from typing import Any

import transformers
from transformers.utils import cached_file

from ..model_paths import resolve_model_path
from .checkpoints.gguf_header import read_header
from .checkpoints.gguf_tokenizer import FROM_GGUF_KEY, build_tokenizer


def load_pretrained_tokenizer(name_or_path: str, **hub_options: Any) -> Any:
    """Load a tokenizer. `hub_options` are keywords of `from_pretrained`, such as `revision`."""
    location, file_options = resolve_model_path(name_or_path)
    if not file_options:
        # Accessing `AutoTokenizer` imports torch, which a GGUF tokenizer does not need.
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, **hub_options)
        generic_class = transformers.TokenizersBackend
        if tokenizer.init_kwargs.get(FROM_GGUF_KEY) and type(tokenizer) is not generic_class:
            # For some model types, such as qwen2, `AutoTokenizer` ignores the saved class and
            # replaces the normalizer and the pre-tokenizer, which changes the token ids.
            return generic_class.from_pretrained(location, **hub_options)
        return tokenizer
    path = cached_file(location, file_options["gguf_file"], **hub_options)
    return build_tokenizer(read_header(path))
