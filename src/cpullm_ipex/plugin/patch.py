"""`patch` and `unpatch`."""

import contextlib
import functools
from typing import Any

from transformers import PreTrainedModel

from ..backend_table import get_backends
from ..ops.dispatch.backends import BackendOption
from ..ops.hardware import host
from ..ops.runtime.plan import FLOAT_DTYPES
from .fallback import UnsupportedError
from .generation.generate import generate
from .modules.attention import ConfigView, is_attention
from .modules.encoders import replace_encoders
from .modules.replacements import replace_layers, restore_layers
from .quantization import QUANTIZATION_BITS, dequantize_model, quantize_model, repack_weights
from .state import STATE_ATTRIBUTE, PatchState, get_patch_state

# The largest difference in vocabulary size between two models that share a tokenizer.
VOCABULARY_PADDING = 1024


def unwrap_model(target: Any) -> Any:
    """Return `target`, or the model inside a pipeline, a PEFT wrapper or a sentence encoder."""
    model = getattr(target, "transformers_model", target)
    for _ in range(2):
        if not isinstance(model, PreTrainedModel):
            model = (
                model.get_base_model()
                if hasattr(model, "get_base_model")
                else getattr(model, "model", None)
            )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a transformers model or pipeline, not {type(target).__name__}")
    return model


def check_options(quantization: str | None, kv_cache_dtype: str, speculation: Any) -> None:
    for name, value, allowed in (
        ("quantization", quantization, (None, *QUANTIZATION_BITS)),
        ("kv_cache_dtype", kv_cache_dtype, ("auto", "int8")),
    ):
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}; choose one of {allowed}")
    if not (isinstance(speculation, PreTrainedModel) or speculation in ("auto", "off")):
        raise ValueError(f"speculation is {speculation!r}; it must be 'auto', 'off' or a model")


def patch[Target](
    target: Target,
    quantization: str | None = None,
    backend: BackendOption = "auto",
    kv_cache_dtype: str = "auto",
    speculation: Any = "auto",
) -> Target:
    """Make a transformers model or pipeline faster, in place, and return it.

    If patching fails, the model is unchanged. Patching again replaces the options.

    quantization: "int8" or "int4" quantizes the weights and frees the float tensors. With None, no
        value changes and no copy is made.
    backend: "auto" selects, for each op, the fastest backend that passes its check on this host.
        "jit" (this package's kernels), "ipex" or "torch" forces one, and raises if it cannot run.
    kv_cache_dtype: "auto" uses the model's dtype; "int8" is about half the size of a 16-bit cache.
    speculation: "auto" proposes draft tokens by n-gram lookup in the context. A smaller model with
        the same tokenizer is patched too and used as the draft model. Neither changes the output.
        "off" disables speculative decoding.
    """
    check_options(quantization, kv_cache_dtype, speculation)
    model = unwrap_model(target)
    if model.dtype not in FLOAT_DTYPES:
        raise TypeError(f"the model is {model.dtype}; it must be float32, bfloat16 or float16")
    get_backends(model.dtype, backend)
    draft_model = None if isinstance(speculation, str) else speculation
    if draft_model is not None:
        vocab_sizes = [
            len(candidate.get_input_embeddings().weight) for candidate in (model, draft_model)
        ]
        if draft_model is model or abs(vocab_sizes[0] - vocab_sizes[1]) > VOCABULARY_PADDING:
            raise ValueError(
                "speculation needs another model with the same vocabulary; "
                f"the vocabulary sizes are {vocab_sizes[0]} (model) and {vocab_sizes[1]} (draft)"
            )

    modules = [*model.modules(), *(draft_model.modules() if draft_model else ())]
    saved_attributes = [(module, dict(vars(module))) for module in modules]
    try:
        if draft_model is not None and not get_patch_state(draft_model):
            patch(draft_model, backend=backend, speculation="off")
        _remove_patch(model)
        if quantization:
            quantize_model(model, quantization, backend)
        state = PatchState(
            backend,
            int8_kv_cache=kv_cache_dtype == "int8",
            enable_speculation=speculation != "off",
            draft_model=draft_model,
            previous_generate=vars(model).get("generate"),
        )
        _apply_patch(model, state)
    except BaseException:
        for module, attributes in saved_attributes:
            vars(module).clear()
            vars(module).update(attributes)
        raise
    del saved_attributes  # it references the float weights
    host.trim_heap()
    return target


def _apply_patch(model: Any, state: PatchState) -> None:
    repack_weights(model, state.backend)
    replace_layers(model, state.backend)
    replace_encoders(model, state.backend)
    for module in filter(is_attention, model.modules()) if model.is_backend_compatible() else ():
        module.config = ConfigView(module.config, state.backend)
    vars(model)[STATE_ATTRIBUTE] = state
    if model.can_generate():
        model.generate = functools.partial(generate, model, state)
        # `describe` and the first `generate` call report the reason.
        with contextlib.suppress(UnsupportedError):
            state.get_engine(model)


def _remove_patch(model: Any) -> None:
    restore_layers(model)
    for module in model.modules():
        attributes = vars(module)
        if isinstance(attributes.get("config"), ConfigView):
            attributes["config"] = attributes["config"].original_config
        if state := attributes.pop(STATE_ATTRIBUTE, None):
            attributes.pop("generate", None)
            if state.previous_generate:
                attributes["generate"] = state.previous_generate


def unpatch[Target](target: Target) -> Target:
    """Undo `patch`, and return the target. Quantized weights become floats of the same values."""
    model = unwrap_model(target)
    dequantize_model(model)
    _remove_patch(model)
    return target
