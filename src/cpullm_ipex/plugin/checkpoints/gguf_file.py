"""Read the config and the tensors of a GGUF file."""

import contextlib
import copy
import mmap
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from transformers import AutoConfig, GenerationConfig

from ...ops.gemm.quantized import QuantizedWeight
from .assemble import CheckpointError, LazyFloatTensor, stack_experts
from .gguf_blocks import BLOCK_TYPES
from .gguf_config import build_model_options, build_sampling_options
from .gguf_header import GgufError, TensorInfo, read_header
from .validation import has_same_frequencies

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3moe": gguf.MODEL_ARCH.QWEN3MOE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ROPE_DIVISORS_NAME = "rope_freqs.weight"  # how Llama 3's rope scaling is stored
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ROUTER_SUFFIX = "ffn_gate_inp.weight"  # always in float32, like the norms


TYPE_NAMES = {member.value: member.name for member in gguf.GGMLQuantizationType}


class MappedTensor(NamedTuple):
    name: str
    type_name: str
    shape: tuple[int, ...]
    data: np.ndarray  # a view of the file: one element per float, or per byte of quantized blocks


class GgufReader:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            header = read_header(path)
            self._architecture = header.get_required("general.architecture")
            if self._architecture not in ARCHITECTURES:
                self._raise_unsupported(f"the architecture {self._architecture}", ARCHITECTURES)
            if header.metadata.get("split.count", 1) > 1:
                raise CheckpointError(f"{path} is one part of a split file; merge the parts first")
            model_options = build_model_options(header)
            self._sampling_options = build_sampling_options(header)
        except GgufError as error:
            raise CheckpointError(str(error)) from error
        self._data = np.memmap(path, mode="r")
        self._unread_tensors = {
            info.name: self._map_tensor(info, header.data_offset) for info in header.tensors
        }
        if "token_embd.weight" not in self._unread_tensors:
            raise CheckpointError(f"{path} has no token_embd.weight")
        self.config = AutoConfig.for_model(
            **model_options,
            vocab_size=self._unread_tensors["token_embd.weight"].shape[0],
            tie_word_embeddings="output.weight" not in self._unread_tensors,
            dtype=self._infer_dtype(),
        )
        layer_count = self.config.num_hidden_layers
        for name in self._unread_tensors:
            if (match := re.match(r"blk\.(\d+)\.", name)) and int(match[1]) >= layer_count:
                raise CheckpointError(f"{path} has {name}, but block_count is {layer_count}")
        self._name_map = gguf.get_tensor_name_map(
            ARCHITECTURES[self._architecture], self.config.num_hidden_layers
        )

    def _raise_unsupported(self, feature: str, supported: Any) -> None:
        raise CheckpointError(f"{self._path} has {feature}; supported are {', '.join(supported)}")

    def _map_tensor(self, info: TensorInfo, data_offset: int) -> MappedTensor:
        type_name = TYPE_NAMES.get(info.type_id, str(info.type_id))
        if type_name not in FLOAT_TYPES | BLOCK_TYPES:
            self._raise_unsupported(f"{info.name} of type {type_name}", FLOAT_TYPES | BLOCK_TYPES)
        try:
            byte_shape = gguf.quant_shape_to_byte_shape(
                info.shape, gguf.GGMLQuantizationType[type_name]
            )
            data = np.ndarray(byte_shape, np.uint8, self._data, data_offset + info.offset)
        except (IndexError, OverflowError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{self._path} is truncated or corrupt at {info.name}: {error}"
            ) from error
        if type_name in FLOAT_TYPES:
            data = data.view(f"i{FLOAT_TYPES[type_name].itemsize}")  # NumPy has no bfloat16
        return MappedTensor(info.name, type_name, info.shape, data)

    def _infer_dtype(self) -> torch.dtype:
        """Return the dtype of the largest float matrix.

        Without one, return the narrowest dtype that represents the norm weights exactly.
        """
        float_tensors = [
            tensor for tensor in self._unread_tensors.values() if tensor.type_name in FLOAT_TYPES
        ]
        if matrices := [
            tensor
            for tensor in float_tensors
            if len(tensor.shape) > 1 and not tensor.name.endswith(ROUTER_SUFFIX)
        ]:
            return FLOAT_TYPES[max(matrices, key=lambda tensor: tensor.data.nbytes).type_name]
        values = [
            self._read_floats(tensor, slice(None)).float()
            for tensor in float_tensors
            if tensor.name != ROPE_DIVISORS_NAME
        ]
        exact_dtypes = (
            dtype
            for dtype in (torch.bfloat16, torch.float16)
            if all(value.to(dtype).float().equal(value) for value in values)
        )
        return next(exact_dtypes, torch.float32)

    def _read_bytes(self, tensor: MappedTensor, rows: Any) -> torch.Tensor:
        """Copy `rows` and release the mapped pages, which would double the resident size."""
        copied = torch.from_numpy(np.array(tensor.data[rows])).view(torch.uint8)
        with contextlib.suppress(AttributeError):  # not every platform has madvise
            self._data.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
        return copied

    def _read_floats(self, tensor: MappedTensor, rows: Any) -> torch.Tensor:
        return self._read_bytes(tensor, rows).view(FLOAT_TYPES[tensor.type_name])

    def read(self, name: str, shape: tuple[int, ...]) -> LazyFloatTensor | QuantizedWeight | None:
        if len(shape) == 3:
            return self._read_experts(name)
        mapped_name = name.replace("block_sparse_moe.router", "mlp.gate")  # Granite's router
        tensor = self._unread_tensors.pop(
            self._name_map.get_name(mapped_name, (".weight", ".bias")) or "", None
        )
        if tensor is None:
            return None
        stored_shape = tensor.shape
        row_order = np.arange(stored_shape[0])
        uses_rope = ".q_proj." in name or ".k_proj." in name
        if uses_rope and not self._architecture.startswith("qwen") and stored_shape == shape:
            # llama.cpp rotates adjacent pairs of a head; transformers rotates its two halves.
            row_order = row_order.reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2).flatten()
        return self._read_tensor(tensor, stored_shape, row_order.__getitem__)

    def _read_experts(self, name: str) -> LazyFloatTensor | QuantizedWeight | None:
        _, _, layer, *_, projection = name.split(".")
        projections = ["down"] if projection == "down_proj" else ["gate", "up"]
        names = [f"blk.{layer}.ffn_{prefix}_exps.weight" for prefix in projections]
        if not all(tensor_name in self._unread_tensors for tensor_name in names):
            return None
        tensors = [self._unread_tensors.pop(tensor_name) for tensor_name in names]
        expert_count = self.config.num_local_experts
        if any(tensor.shape[:-2] != (expert_count,) for tensor in tensors):
            raise CheckpointError(f"{self._path}: {names[0]} does not hold {expert_count} experts")

        def read_expert(tensor: MappedTensor, index: int) -> LazyFloatTensor | QuantizedWeight:
            return self._read_tensor(tensor, tensor.shape[1:], lambda rows: (index, rows))

        return stack_experts(
            names[0],
            [read_expert(tensor, index) for index in range(expert_count) for tensor in tensors],
            expert_count,
        )

    def _read_tensor(
        self, tensor: MappedTensor, shape: tuple[int, ...], get_file_index: Callable[[slice], Any]
    ) -> LazyFloatTensor | QuantizedWeight:
        """Read a tensor. `get_file_index` maps a slice of rows to an index into `tensor.data`."""
        if tensor.type_name in FLOAT_TYPES:
            return LazyFloatTensor(
                shape, lambda rows: self._read_floats(tensor, get_file_index(rows))
            )
        if len(shape) != 2:
            raise CheckpointError(f"{self._path}: {tensor.name} is quantized, but is not a matrix")
        layout, decode_blocks = BLOCK_TYPES[tensor.type_name]
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type_name]][1]
        data = layout.pack(
            *shape,
            lambda rows: decode_blocks(
                self._read_bytes(tensor, get_file_index(rows)).unflatten(1, (-1, block_bytes))
            ),
        )
        return QuantizedWeight(data, layout, shape)

    def finalize_model(self, model: Any) -> None:
        """Apply the sampling options and RoPE divisors, and reject tensors that were not read."""
        # After `update`, `save_pretrained` would reject sampling values with do_sample=False.
        generation_options = model.config.to_dict() | self._sampling_options
        model.generation_config = GenerationConfig.from_model_config(generation_options)
        if tensor := self._unread_tensors.pop(ROPE_DIVISORS_NAME, None):
            _apply_rope_divisors(model, self._read_floats(tensor, slice(None)))
        if self._unread_tensors and not any(parameter.is_meta for parameter in model.parameters()):
            raise CheckpointError(
                f"{self._path} has {min(self._unread_tensors)}, which is not supported"
            )


def _apply_rope_divisors(model: Any, divisors: torch.Tensor) -> None:
    """Divide the RoPE frequencies. Record Llama 3 scaling in the config, so it can be saved."""
    rotary, config = model.model.rotary_emb, copy.deepcopy(model.config)
    for buffer in rotary.buffers():
        buffer /= divisors
    config.rope_parameters |= LLAMA3_ROPE | {"factor": divisors.max().item()}
    if has_same_frequencies(rotary, config):
        model.config.rope_parameters = config.rope_parameters
