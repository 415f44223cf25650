"""A faster `forward` for the stack of layers in a BERT-like model."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import modeling_outputs

from ...attention.paged import AttentionParams
from ...backend_table import get_backends
from ...engine.program.encoder import MAX_SEQUENCES, EncoderLayer, EncoderProgram
from ...ops.dispatch.backends import BackendOption
from ..fallback import UnsupportedError, has_forward_hooks
from . import matchers
from .replacements import FastForward, FastNorm, can_use_kernels, get_linear_weight, is_overridden
from .snapshot import Snapshot

MAX_ROWS_PER_RUN = 512  # per program run, unless a single sequence is longer
# A keyword of `model.forward` that allows the hidden states of padding tokens to be zeros.
SKIP_PADDING_KWARG = "cpullm_skip_padding"

# Module paths relative to a layer, in the order that `_build_encoder_layer` unpacks them.
_BERT_PATHS = (
    "attention.self",
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "intermediate.intermediate_act_fn",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT_PATHS = (
    "attention",
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.activation",
    "ffn.lin2",
    "output_layer_norm",
)
ENCODER_LAYER_PATHS = {  # keyed by the transformers model package and the class name
    ("bert", "BertEncoder"): _BERT_PATHS,
    ("roberta", "RobertaEncoder"): _BERT_PATHS,
    ("xlm_roberta", "XLMRobertaEncoder"): _BERT_PATHS,
    ("camembert", "CamembertEncoder"): _BERT_PATHS,
    ("electra", "ElectraEncoder"): _BERT_PATHS,
    ("distilbert", "Transformer"): _DISTILBERT_PATHS,
}
_IGNORED_KWARGS = {"position_ids", "use_cache", "return_dict", "tie_last_hidden_states"}


class _CachedProgram(NamedTuple):
    key: tuple[torch.dtype, int, int]  # input dtype, hidden size, and rows per run
    snapshot: Snapshot
    program: EncoderProgram | None  # None if the layers are unsupported


class FastEncoder(FastForward):
    def __init__(self, module: nn.Module, backend: BackendOption, config: Any) -> None:
        super().__init__(module, backend)
        self.config = config
        # Holds at most one program, which a thread pops while it runs.
        self._idle_programs: list[_CachedProgram] = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_idle_programs": []}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        skip_padding = kwargs.pop(SKIP_PADDING_KWARG, False)
        remaining_kwargs = dict(kwargs)
        if args:
            x = args[0] if len(args) == 1 else None
        else:
            x = remaining_kwargs.pop("hidden_states", None)
        mask = remaining_kwargs.pop("attention_mask", None)
        has_unsupported_kwargs = any(
            value is not None and value is not False
            for name, value in remaining_kwargs.items()
            if name not in _IGNORED_KWARGS
        )
        captures_outputs = self.config.output_hidden_states or self.config.output_attentions
        if (
            x is not None
            and not (has_unsupported_kwargs or captures_outputs)
            and can_use_kernels(x)
            and x.ndim == 3
        ):
            kv_lens = _get_unpadded_lengths(mask, *x.shape[:2])
            if kv_lens and (result := self._run_program(x, kv_lens, skip_padding)) is not None:
                output_class = modeling_outputs.BaseModelOutputWithPastAndCrossAttentions
                if type(self.module).__name__ == "Transformer":
                    output_class = modeling_outputs.BaseModelOutput
                return output_class(last_hidden_state=result)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run_program(
        self, x: torch.Tensor, kv_lens: list[int], skip_padding: bool
    ) -> torch.Tensor | None:
        if torch.is_grad_enabled() and not can_use_kernels(x, *self.module.parameters()):
            return None
        key = (x.dtype, x.shape[2], max(MAX_ROWS_PER_RUN, x.shape[1]))
        cached = None
        with contextlib.suppress(IndexError):
            cached = self._idle_programs.pop()
        if not (cached and cached.key == key and cached.snapshot.is_current()):
            cached = _CachedProgram(key, Snapshot(self.module), self._build_program(x, key[-1]))
        result = None
        if program := cached.program:
            lengths = kv_lens if skip_padding else [x.shape[1]] * len(x)
            result = x.new_zeros(x.shape)
            for batch in _iter_batches(lengths, program.capacity):
                batch_lengths = [lengths[i] for i in batch]
                torch.cat(
                    [x[i, : lengths[i]].float() for i in batch],
                    out=program.hidden_states[: sum(batch_lengths)],
                )
                program.run(batch_lengths, kv_lens[batch.start : batch.stop])
                for i, rows in zip(
                    batch,
                    program.hidden_states[: sum(batch_lengths)].split(batch_lengths),
                    strict=True,
                ):
                    result[i, : len(rows)] = rows
        self._idle_programs = [cached]
        return result

    def _build_program(self, x: torch.Tensor, capacity: int) -> EncoderProgram | None:
        submodules = [module for module in self.module.modules() if module is not self.module]
        if not can_use_kernels(x, *self.module.parameters()) or any(
            has_forward_hooks(submodule)
            or is_overridden(submodule)
            or (submodule.training and getattr(submodule, "p", 0))
            for submodule in submodules
        ):
            return None
        try:
            get_modules = attrgetter(*ENCODER_LAYER_PATHS[_get_class_key(self.module)])
            layers = [
                _build_encoder_layer(layer, x.shape[2], *get_modules(layer))
                for layer in self.module.layer
            ]
        except (AttributeError, ValueError, UnsupportedError):  # the model has been modified
            return None
        if len({(layer.num_heads, layer.up.shape) for layer in layers}) != 1:
            return None
        with torch.inference_mode(False):  # the buffers outlive the caller's mode
            return EncoderProgram(layers, capacity, get_backends(x.dtype, self.backend))


def _build_encoder_layer(
    layer: Any, hidden_size: int, attention: Any, *modules: Any
) -> EncoderLayer:
    query, key, value, output, attention_norm, up, activation_function, down, mlp_norm = modules
    linears, activation = (
        (query, key, value, output, up, down),
        matchers.match_activation(activation_function),
    )
    python_module = type(layer).__module__
    if (
        not activation
        or attention.is_causal
        or not python_module.startswith("transformers.models.")
        or any(
            type(submodule).__module__ != python_module
            for submodule in (*layer.children(), attention)
            if submodule._modules
        )
        or any(
            type(submodule) is not nn.Linear or "weight" not in submodule._parameters
            for submodule in linears
        )
        or any(submodule.weight.shape != (hidden_size, hidden_size) for submodule in linears[:4])
        or not all(
            isinstance(submodule.forward, FastNorm) for submodule in (attention_norm, mlp_norm)
        )
    ):
        raise UnsupportedError("the encoder layer differs from transformers' implementation")
    return EncoderLayer(
        projections=[get_linear_weight(submodule) for submodule in linears[:3]],
        num_heads=hidden_size // attention.attention_head_size,
        attention_params=AttentionParams(attention.scaling),
        output=get_linear_weight(output),
        after_attention=attention_norm.forward.spec.get_weights(attention_norm),
        up=get_linear_weight(up),
        activation=activation,
        down=get_linear_weight(down),
        after_mlp=mlp_norm.forward.spec.get_weights(mlp_norm),
    )


def _get_unpadded_lengths(mask: Any, num_sequences: int, length: int) -> list[int] | None:
    """Return each sequence's length, or None unless `mask` encodes only right padding."""
    if mask is None:
        return [length] * num_sequences
    if not isinstance(mask, torch.Tensor) or mask.shape != (num_sequences, 1, length, length):
        return None
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
        mask = mask == 0
    lengths = mask[:, 0, 0].sum(-1)
    expected = (torch.arange(length) < lengths[:, None])[:, None, None]
    is_right_padding = (
        mask.dtype == torch.bool and lengths.all() and mask.equal(expected.expand_as(mask))
    )
    return lengths.tolist() if is_right_padding else None


def _iter_batches(lengths: list[int], capacity: int) -> Iterator[range]:
    start = row_count = 0
    for index, length in enumerate(lengths):
        if row_count + length > capacity or index - start == MAX_SEQUENCES:
            yield range(start, index)
            start, row_count = index, 0
        row_count += length
    yield range(start, len(lengths))


def _get_class_key(module: nn.Module) -> tuple[str, str]:
    package = type(module).__module__.removeprefix("transformers.models.").partition(".")[0]
    return package, type(module).__name__


def replace_encoders(model: Any, backend: BackendOption) -> None:
    for parent in model.modules():
        for module in parent.children() if "config" in vars(parent) else ():
            if _get_class_key(module) in ENCODER_LAYER_PATHS and not is_overridden(module):
                module.forward = FastEncoder(module, backend, parent.config)
