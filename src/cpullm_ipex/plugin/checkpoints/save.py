"""Write a quantized model as a standard compressed-tensors checkpoint."""

import copy
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ...ops.gemm.quantized import QuantizedWeight
from ...ops.gemm.weight_layout import iter_row_chunks
from ...ops.quantization.quantize import GROUP_SIZE
from ..modules.quantized_tensor import QuantizedTensor
from .validation import has_same_frequencies


def check_output_directory(output_directory: Path) -> None:
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise FileExistsError(f"{output_directory} exists and is not an empty directory")


def save_checkpoint(model: Any, tokenizer: Any, output_directory: Path) -> None:
    """Write the checkpoint to `output_directory` atomically."""
    check_output_directory(output_directory)
    rotary = getattr(model.base_model, "rotary_emb", None)
    if hasattr(rotary, "inv_freq") and not has_same_frequencies(rotary, model.config):
        raise ValueError("the model's RoPE frequencies cannot be expressed in config.json")
    tensors: dict[str, torch.Tensor] = {}
    modules_by_bits: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not isinstance(parameter, QuantizedTensor):
            tensors[name] = parameter.detach().clone()
            continue
        weights, module_name = parameter.weights, name.rpartition(".")[0]
        if type(model.get_submodule(module_name)) is not nn.Linear:
            tensors[name] = parameter.to_float()  # transformers unpacks only nn.Linear
            continue
        if (
            weights.layout.group_size != GROUP_SIZE
            or weights.layout.zero_dtype
            or weights.layout.has_superblock_scales
        ):
            raise ValueError(
                f"{module_name} has another tool's quantization layout, which cannot be saved"
            )
        if weights.shape[1] % GROUP_SIZE:
            raise ValueError(
                f"{module_name} has in_features={weights.shape[1]}, "
                f"but compressed-tensors requires a multiple of {GROUP_SIZE}"
            )
        tensors |= {
            f"{module_name}.{suffix}": tensor for suffix, tensor in _pack_weight(weights).items()
        }
        modules_by_bits.setdefault(weights.layout.bits, []).append(module_name)

    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = False  # other loaders cannot tie packed weights
    config.architectures = [type(model).__name__]
    config.quantization_config = _build_quantization_config(model, modules_by_bits)
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{output_directory.name}-", dir=output_directory.parent
    ) as temporary_directory:
        (staging_directory := Path(temporary_directory, "staging")).mkdir()
        save_file(tensors, staging_directory / SAFE_WEIGHTS_NAME, metadata={"format": "pt"})
        for component in (config, model.generation_config, tokenizer):
            component.save_pretrained(staging_directory)
        # safetensors creates its file with owner-only permissions.
        shutil.copymode(staging_directory / CONFIG_NAME, staging_directory / SAFE_WEIGHTS_NAME)
        for path in filter(Path.is_file, staging_directory.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        staging_directory.replace(output_directory)


def _pack_weight(weights: QuantizedWeight) -> dict[str, torch.Tensor]:
    packed_chunks, scales = [], []
    for rows in iter_row_chunks(*weights.shape):
        chunk = weights.layout.unpack(weights.data, range(rows.start, rows.stop), weights.shape[1])
        values = chunk.values.view(torch.uint8)
        packed_bytes = (
            values ^ 128 if weights.layout.bits == 8 else values[:, ::2] | values[:, 1::2] << 4
        )
        packed_chunks.append(packed_bytes.view(torch.int32))
        scales.append(chunk.scales)
    shape = torch.tensor(weights.shape)
    return {
        "weight_packed": torch.cat(packed_chunks),
        "weight_scale": torch.cat(scales),
        "weight_shape": shape,
    }


def _build_quantization_config(model: Any, modules_by_bits: dict[int, list[str]]) -> dict[str, Any]:
    """Build `config.quantization_config`.

    The group with the fewest bits targets the class name, which engines that fuse projections match
    on.
    """
    scheme = {"type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    quantized_names = {name for names in modules_by_bits.values() for name in names}
    linear_names = {name for name, module in model.named_modules() if type(module) is nn.Linear}
    modules_by_bits[min(modules_by_bits)] = ["Linear"]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {
                "targets": names,
                "weights": scheme | {"num_bits": bits},
                "format": "pack-quantized",
            }
            for index, (bits, names) in enumerate(sorted(modules_by_bits.items()))
        },
        "ignore": sorted(linear_names - quantized_names),
    }
