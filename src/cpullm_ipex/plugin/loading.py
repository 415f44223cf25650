"""Load a checkpoint and patch the model."""

import contextlib
import functools
import os
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

from .. import package_conflicts
from ..model_paths import resolve_model_path
from ..ops.dispatch.backends import BackendOption
from .checkpoints.assemble import (
    CheckpointError,
    MissingTensorError,
    ModelTensorReader,
    ShardFactory,
    TensorReader,
    assemble_model,
)
from .checkpoints.pretrained import copy_mapped_weights, read_pretrained
from .checkpoints.provenance import HUB_OPTIONS, REPOSITORY_OPTIONS, pin_checkpoint, select_options
from .checkpoints.safetensors_files import SafetensorsReader
from .checkpoints.validation import check_no_extra_layers, check_no_missing_experts
from .fallback import logger
from .patch import check_options, patch
from .quantization import quantize_float_weights

MODEL_OPTIONS = ("attn_implementation", "dtype", "trust_remote_code")
# Keywords of `from_pretrained` with which a caller can deliberately load only the first layers.
LAYER_COUNT_OPTIONS = frozenset(
    {"config", "n_layer", "n_layers", "num_hidden_layers", "num_layers"}
)


def load(
    name_or_path: str | os.PathLike[str],
    quantization: str | None = None,
    backend: BackendOption = "auto",
    kv_cache_dtype: str = "auto",
    speculation: Any = "auto",
    **kwargs: Any,
) -> Any:
    """Load and patch a causal language model: float, GGUF, GPTQ, AWQ or compressed-tensors.

    The options are those of `patch`, except that `speculation` may also name a draft model. Other
    keywords are passed to `from_pretrained`.
    """
    has_draft_name = isinstance(speculation, str | os.PathLike)
    check_options(quantization, kv_cache_dtype, "auto" if has_draft_name else speculation)
    with package_conflicts.explain_import_errors():
        model = read_model(name_or_path, quantization, backend, kwargs)
    draft_model = load_draft(speculation, quantization, backend, kwargs) if has_draft_name else None
    return patch(model, quantization, backend, kv_cache_dtype, draft_model or speculation)


def load_draft(
    name: Any, quantization: str | None, backend: BackendOption, kwargs: dict[str, Any]
) -> Any:
    """Load the draft model `name`, or return None if `name` is "auto" or "off"."""
    if name in ("auto", "off"):
        return None
    shared_options = select_options(kwargs, (*REPOSITORY_OPTIONS, "trust_remote_code"))
    return load(name, quantization, backend, speculation="off", **shared_options)


def read_model(
    location: str | os.PathLike[str],
    quantization: str | None,
    backend: BackendOption,
    kwargs: dict[str, Any],
    build_shard: ShardFactory | None = None,
    linears_only: bool = False,
) -> Any:
    """Return an unpatched model that no longer depends on its files.

    With `build_shard` it holds one rank's weights, and cannot run alone.
    """
    name, file_options = resolve_model_path(location)
    kwargs = file_options | kwargs
    model_options = {
        key: kwargs[key] for key in MODEL_OPTIONS if kwargs.get(key) not in (None, "auto")
    }
    other_keywords = sorted(kwargs.keys() - {*HUB_OPTIONS, *MODEL_OPTIONS, "gguf_file"})

    def reject_other_keywords() -> None:
        if other_keywords:
            raise TypeError(f"{other_keywords[0]} cannot be used with a quantized checkpoint")

    def assemble_from_reader(
        config: Any, reader: TensorReader, quantization: str | None, **extra_options: Any
    ) -> Any:
        return assemble_model(
            config,
            reader,
            quantization,
            backend,
            build_shard,
            linears_only,
            **model_options,
            **extra_options,
        )

    def read_with_transformers(config: Any, hub_options: dict[str, Any]) -> Any:
        try:
            model = read_pretrained(
                AutoModelForCausalLM,
                name,
                kwargs | hub_options,
                allow_extra_layers=not LAYER_COUNT_OPTIONS.isdisjoint(other_keywords),
            )
        except RuntimeError:  # its message for experts that cannot be stacked names no tensor
            tensor_names = []
            with contextlib.suppress(CheckpointError, OSError):  # not in safetensors format
                tensor_names = SafetensorsReader(
                    name, config.model_type, None, **hub_options
                ).tensor_names
            check_no_missing_experts(config, tensor_names)
            raise
        if build_shard:
            model = assemble_from_reader(model.config, ModelTensorReader(model), quantization)
        elif quantization:  # before the copy, so that the floats never leave the page cache
            quantize_float_weights(model, quantization, backend, linears_only)
        copy_mapped_weights(model)
        return model

    if gguf_name := kwargs.get("gguf_file"):
        from .checkpoints.gguf_file import GgufReader  # its package is slow to import

        reject_other_keywords()
        with pin_checkpoint(
            name, kwargs, gguf_name, lambda directory: [directory / os.path.basename(gguf_name)]
        ) as hub_options:
            gguf_reader = GgufReader(cached_file(name, gguf_name, **hub_options))
            gguf_reader.finalize_model(
                model := assemble_from_reader(gguf_reader.config, gguf_reader, quantization)
            )
        return model

    with pin_checkpoint(name, kwargs) as hub_options:
        config = AutoConfig.from_pretrained(
            name, trust_remote_code=kwargs.get("trust_remote_code"), **hub_options
        )
        if quantization_config := vars(config).pop("quantization_config", None):
            reject_other_keywords()
        elif not (quantization or build_shard) or other_keywords:
            return read_with_transformers(config, hub_options)
        try:
            reader = SafetensorsReader(name, config.model_type, quantization_config, **hub_options)
            check_model = functools.partial(check_no_extra_layers, tensor_names=reader.tensor_names)
            model = assemble_from_reader(
                config,
                reader,
                None if quantization_config else quantization,
                check_model=check_model,
            )
        except MissingTensorError as error:
            if quantization_config:
                raise
            logger.warning("Loading all the float weights first: %s.", error)
            model = read_with_transformers(config, hub_options)  # renames and merges tensors
        with contextlib.suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
        return model
