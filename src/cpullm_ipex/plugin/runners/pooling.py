"""Run embedding and rerank models with the same pooling as sentence-transformers."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import cached_file

from ...options import EngineOptions
from ..checkpoints.pretrained import copy_mapped_weights, read_pretrained
from ..checkpoints.provenance import list_model_files, pin_checkpoint
from ..model_config import get_context_length
from ..modules.encoders import SKIP_PADDING_KWARG, FastEncoder
from ..patch import patch
from ..quantization import quantize_float_weights

# Keyed by sentence-transformers' mode name and the suffix of its legacy `pooling_mode_*` flag. Each
# function takes hidden states of shape [tokens, hidden].
POOLING_MODES: dict[tuple[str, str], Callable[[torch.Tensor], torch.Tensor]] = {
    ("cls", "cls_token"): lambda hidden_states: hidden_states[0],
    ("max", "max_tokens"): lambda hidden_states: hidden_states.amax(0),
    ("mean", "mean_tokens"): lambda hidden_states: hidden_states.mean(0),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda hidden_states: (
        hidden_states.sum(0) / len(hidden_states) ** 0.5
    ),
    ("lasttoken", "lasttoken"): lambda hidden_states: hidden_states[-1],
}
_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SETTINGS_PATTERNS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
)


def _list_files(directory: Path) -> list[Path]:
    settings = (path for pattern in _SETTINGS_PATTERNS for path in sorted(directory.glob(pattern)))
    return [*list_model_files(directory), *settings]


def _read_json(options: EngineOptions, name: str) -> Any:
    hub_options = {
        key: value for key, value in options.hub_options.items() if key != "trust_remote_code"
    }
    ignore_errors = dict.fromkeys(
        ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False
    )
    path = cached_file(options.model, name, **hub_options, **ignore_errors)
    return json.loads(Path(path).read_bytes()) if path else {}


def is_pooling_model(options: EngineOptions, config: Any) -> bool:
    if config is None and options.runner == "pooling":
        raise ValueError("a GGUF file can only generate; runner='pooling' is not supported")
    if config is None or options.runner != "auto":
        return options.runner == "pooling"
    architecture = (config.architectures or ["ForCausalLM"])[0]
    has_encoder_suffix = architecture.endswith(
        ("Model", "ForSequenceClassification", "ForMaskedLM")
    )
    return (has_encoder_suffix and not architecture.endswith(_GENERATIVE_SUFFIXES)) or bool(
        _read_json(options, "modules.json")
    )


class PoolingModelRunner:
    def __init__(self, options: EngineOptions, config: Any) -> None:
        with pin_checkpoint(
            options.model, options.hub_options, list_files=_list_files
        ) as hub_options:
            self._load_model(
                replace(options, load_options=options.load_options | hub_options), config
            )

    def _load_model(self, options: EngineOptions, config: Any) -> None:
        is_reranker = (config.architectures or [""])[0].endswith("ForSequenceClassification")
        self.task: Literal["embed", "score"] = "score" if is_reranker else "embed"
        if is_reranker and config.num_labels != 1:
            raise ValueError(f"a rerank model has one label, but num_labels={config.num_labels}")
        sentence_bert_config = _read_json(options, "sentence_bert_config.json")
        self.lower_case = bool(sentence_bert_config.get("do_lower_case"))
        self._postprocess = (
            self._build_score_activation(config)
            if is_reranker
            else self._build_pooling_function(options, config)
        )
        model_class = (
            transformers.AutoModelForSequenceClassification
            if is_reranker
            else transformers.AutoModel
        )
        load_options = options.load_options
        quantization, backend = (
            load_options.get("quantization"),
            load_options.get("backend", "auto"),
        )
        model = read_pretrained(
            model_class,
            options.model,
            options.hub_options | {"dtype": load_options.get("dtype", "auto")},
            unused_prefixes=() if is_reranker else ("pooler.",),  # embeddings use the hidden states
        )
        if quantization:
            quantize_float_weights(model, quantization, backend)
        copy_mapped_weights(model)
        self.model = patch(model, quantization, backend)
        self.vocab_size = len(self.model.get_input_embeddings().weight)
        # RoBERTa's position ids start at padding_idx + 1.
        position_offset = (
            getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", -1) + 1
        )
        supported_length = get_context_length(config) - position_offset
        requested_length = options.capacity.max_model_len
        if requested_length and not 2 <= requested_length <= supported_length:
            raise ValueError(
                f"max_model_len must be from 2 to {supported_length}, not {requested_length}"
            )
        default_length = sentence_bert_config.get("max_seq_length") or _read_json(
            options, "tokenizer_config.json"
        ).get("model_max_length")
        self.max_model_len = requested_length or int(
            min(supported_length, default_length or supported_length)
        )
        has_fast_encoder = any(
            isinstance(module.forward, FastEncoder) for module in self.model.modules()
        )
        self._forward_kwargs = {SKIP_PADDING_KWARG: True} if has_fast_encoder else {}
        self._has_token_types = getattr(config, "type_vocab_size", 0) > 1

    @staticmethod
    def _build_score_activation(config: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        name = getattr(config, "sentence_transformers", {}).get("activation_fn")
        name = name or getattr(config, "sbert_ce_default_activation_function", None) or "Sigmoid"
        if (class_name := name.rpartition(".")[2]) not in ("Identity", "Sigmoid", "Tanh"):
            raise ValueError(f"the model's activation function, {name}, is not supported")
        return getattr(torch.nn, class_name)()

    @staticmethod
    def _build_pooling_function(
        options: EngineOptions, config: Any
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        module_paths = {
            entry["type"].rpartition(".")[2]: entry["path"]
            for entry in _read_json(options, "modules.json")
        }
        if unknown := module_paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise ValueError(f"the model's {min(unknown)} module is not supported")
        if prompt := _read_json(options, "config_sentence_transformers.json").get(
            "default_prompt_name"
        ):
            raise ValueError(f"the model's default prompt, {prompt!r}, is not supported")
        pooling_config = (
            _read_json(options, f"{module_paths['Pooling']}/config.json")
            if "Pooling" in module_paths
            else {}
        )
        is_causal = (config.architectures or [""])[0].endswith(_GENERATIVE_SUFFIXES)
        configured_modes = pooling_config.get("pooling_mode") or [
            next(
                (
                    mode_name
                    for mode_name, legacy_suffix in POOLING_MODES
                    if key == f"pooling_mode_{legacy_suffix}"
                ),
                key,
            )
            for key, value in pooling_config.items()
            if key.startswith("pooling_mode_") and value
        ]
        mode_names = (
            [configured_modes]
            if isinstance(configured_modes, str)
            else configured_modes or ["lasttoken" if is_causal else "mean"]
        )
        modes = {mode_name: mode for (mode_name, _), mode in POOLING_MODES.items()}
        if unknown := set(mode_names) - modes.keys():
            raise ValueError(f"the model's pooling, {min(unknown)}, is not supported")

        def pool_hidden_states(hidden_states: torch.Tensor) -> torch.Tensor:
            vector = torch.cat([modes[name](hidden_states) for name in mode_names])
            return (
                vector
                if module_paths and "Normalize" not in module_paths
                else functional.normalize(vector, dim=0)
            )

        return pool_hidden_states

    @torch.inference_mode()
    def run(
        self, token_ids: list[list[int]], token_type_ids: list[list[int]]
    ) -> NDArray[np.float32]:
        def pad_rows(rows: list[list[int]], value: int = 0) -> torch.Tensor:
            return pad_sequence(
                list(map(torch.tensor, rows)), batch_first=True, padding_value=value
            )

        inputs = {
            "input_ids": pad_rows(token_ids, getattr(self.model.config, "pad_token_id", 0) or 0)
        }
        inputs["attention_mask"] = pad_rows([[1] * len(row) for row in token_ids])
        if self._has_token_types:
            inputs["token_type_ids"] = pad_rows(token_type_ids)
        output = self.model(**inputs, **self._forward_kwargs)[0].float()
        if self.task == "score":
            rows = self._postprocess(output)
        else:
            rows = torch.stack(
                [
                    self._postprocess(hidden_states[: len(sequence)])
                    for hidden_states, sequence in zip(output, token_ids, strict=True)
                ]
            )
        if not rows.isfinite().all():
            raise FloatingPointError("the model overflowed; try --dtype float32")
        return rows.numpy()
