"""Build a model on the meta device and load its parameters one at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from ...ops.dispatch.backends import BackendOption
from ...ops.gemm.quantized import QuantizedWeight
from ...ops.gemm.weight_layout import iter_row_chunks
from ...ops.quantization.slicing import concatenate_rows
from ..modules.quantized_tensor import QuantizedTensor
from ..quantization import (
    QuantizationSpec,
    build_parameter,
    create_progress_bar,
    quantize_parameter,
    replace_parameters,
    select_quantization_specs,
)


class CheckpointError(ValueError):
    """A checkpoint is corrupt or uses an unsupported feature."""


class MissingTensorError(CheckpointError):
    """A checkpoint lacks a tensor that the model requires."""


class LazyFloatTensor(NamedTuple):
    """A float tensor whose rows are read on demand."""

    shape: tuple[int, ...]
    read_rows: Callable[[slice], torch.Tensor]


def stack_experts(
    name: str, parts: Sequence[LazyFloatTensor | QuantizedWeight], expert_count: int
) -> LazyFloatTensor | QuantizedWeight:
    """Stack `parts`, which are ordered by expert. Quantized parts are concatenated by rows."""
    if len({(type(part), part.shape) for part in parts}) > 1:
        raise CheckpointError(f"the experts of {name} differ in shape or in type")
    if quantized_parts := [part for part in parts if isinstance(part, QuantizedWeight)]:
        try:
            return concatenate_rows(quantized_parts)
        except ValueError as error:
            raise CheckpointError(f"the experts of {name} are not supported: {error}") from error
    stacked = torch.cat(
        [part.read_rows(slice(None)) for part in parts if isinstance(part, LazyFloatTensor)]
    ).unflatten(0, (expert_count, -1))
    return LazyFloatTensor(tuple(stacked.shape), stacked.__getitem__)


class TensorReader(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> LazyFloatTensor | QuantizedWeight | None:
        """Return the parameter that transformers calls `name`, or None if it is absent."""


class ParameterShard(Protocol):
    """The parameters, and the slices of them, that one rank holds."""

    def has_parameter(self, parameter: torch.Tensor) -> bool: ...

    def slice_parameter(
        self, parameter: torch.Tensor, source: LazyFloatTensor | QuantizedWeight
    ) -> LazyFloatTensor | QuantizedWeight: ...


ShardFactory = Callable[[Any], ParameterShard]  # receives the model on the meta device


class ModelTensorReader(NamedTuple):
    """A `TensorReader` over a model that transformers has loaded."""

    model: Any

    def read(self, name: str, shape: tuple[int, ...]) -> LazyFloatTensor:
        return LazyFloatTensor(shape, self.model.get_parameter(name).detach().__getitem__)


def assemble_model(
    config: Any,
    reader: TensorReader,
    quantization: str | None,
    backend: BackendOption,
    build_shard: ShardFactory | None = None,
    linears_only: bool = False,
    check_model: Callable[[Any], None] | None = None,
    **options: Any,
) -> Any:
    """Build the model for `config` and load its parameters from `reader`.

    `options` are passed to `from_config`. `check_model` receives the empty model, before any tensor
    is read. Peak memory is the loaded model plus one tensor.
    """
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, **options).eval()
    model.tie_weights()
    if check_model:
        check_model(model)
    if buffer_names := model.state_dict().keys() - dict(
        model.named_parameters(remove_duplicate=False)
    ):
        raise MissingTensorError(
            f"{min(buffer_names)} is a persistent buffer, which this loader cannot load"
        )
    specs = select_quantization_specs(model, quantization, linears_only) if quantization else {}
    embedding, loaded_parameters = model.get_input_embeddings().weight, {}
    shard = build_shard(model) if build_shard else None
    meta_parameters = {
        name: p for name, p in model.named_parameters() if not shard or shard.has_parameter(p)
    }
    with create_progress_bar(
        "Quantizing" if quantization else "Loading", list(meta_parameters.values())
    ) as progress_bar:
        for name, meta_parameter in meta_parameters.items():
            source = reader.read(name, tuple(meta_parameter.shape))
            if source is None:
                raise MissingTensorError(f"the checkpoint has no {name}")
            expected = (
                meta_parameter.flatten(0, -2)
                if isinstance(source, QuantizedWeight)
                else meta_parameter
            )
            if source.shape != expected.shape:
                raise CheckpointError(
                    f"{name} has shape {source.shape}, "
                    f"but the config requires {tuple(meta_parameter.shape)}"
                )
            source = shard.slice_parameter(meta_parameter, source) if shard else source
            loaded_parameters[meta_parameter] = _build_loaded_parameter(
                source, meta_parameter, specs.get(name), backend
            )
            progress_bar.update(meta_parameter.numel())
    head = model.get_output_embeddings().weight
    # A format without weight tying stores the embedding twice.
    if (
        head in loaded_parameters
        and embedding in loaded_parameters
        and _is_copy_of(loaded_parameters[head], loaded_parameters[embedding])
    ):
        loaded_parameters[embedding] = loaded_parameters[head]
        model.config.tie_word_embeddings = True
    replace_parameters(model, loaded_parameters)
    return model


def _build_loaded_parameter(
    source: LazyFloatTensor | QuantizedWeight,
    meta_parameter: torch.Tensor,
    spec: QuantizationSpec | None,
    backend: BackendOption,
) -> torch.nn.Parameter:
    if isinstance(source, QuantizedWeight):
        return build_parameter(source, meta_parameter)
    template = meta_parameter.new_empty(source.shape)  # a shard is smaller than the parameter
    if spec:
        return quantize_parameter(
            lambda rows: source.read_rows(rows).to(template.dtype), template, spec, backend
        )
    return build_parameter(source.read_rows(slice(None)), template)


def _is_copy_of(head: torch.Tensor, embedding: torch.Tensor) -> bool:
    if not isinstance(head, QuantizedTensor) or isinstance(embedding, QuantizedTensor):
        return False
    return head.shape == embedding.shape and all(
        head.weights.dequantize_rows(rows).to(head.dtype).equal(embedding[rows])
        for rows in iter_row_chunks(*head.weights.shape)
    )
