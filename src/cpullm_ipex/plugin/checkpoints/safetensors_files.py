"""Read float, GPTQ, AWQ or compressed-tensors weights from a directory or a Hub repository."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ...ops.gemm.quantized import QuantizedWeight
from .assemble import CheckpointError, LazyFloatTensor, MissingTensorError, stack_experts
from .integer_formats import build_converter
from .validation import check_no_missing_tensors

# By model type: substrings of transformers' parameter names, and their names in MoE checkpoints.
CHECKPOINT_NAMES = {
    "mixtral": {".mlp.": ".block_sparse_moe."},
    "granitemoe": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
}
# By model type: the names of each expert's gate, up and down projections.
EXPERT_PROJECTIONS = {
    "mixtral": ("w1", "w3", "w2"),
    "qwen3_moe": ("gate_proj", "up_proj", "down_proj"),
}


@contextlib.contextmanager
def _open_safetensors(path: str) -> Iterator[Any]:
    """Open `path` for one read only: mapped pages count as resident until the file is closed."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or corrupt: {error}") from error


class SafetensorsReader:
    def __init__(
        self, name_or_path: str, model_type: str, quantization_config: Any, **hub_options: Any
    ) -> None:
        def fetch_file(name: str, required: bool = True) -> Any:
            return cached_file(
                name_or_path, name, _raise_exceptions_for_missing_entries=required, **hub_options
            )

        self._model_type = model_type
        self._convert = quantization_config and build_converter(quantization_config)
        if index_path := fetch_file(SAFE_WEIGHTS_INDEX_NAME, required=False):
            paths = list(
                map(
                    fetch_file,
                    set(json.loads(Path(index_path).read_bytes())["weight_map"].values()),
                )
            )
        elif weights_path := fetch_file(SAFE_WEIGHTS_NAME, required=False):
            paths = [weights_path]
        else:  # AutoGPTQ names the file after its settings
            paths = list(map(str, Path(name_or_path).glob("*.safetensors")))
            if len(paths) != 1:
                raise MissingTensorError(f"{name_or_path} has no {SAFE_WEIGHTS_NAME}")
        self._paths: dict[str, str] = {}
        for path in paths:
            with _open_safetensors(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._paths)

    def _read_rows(self, name: str, rows: slice) -> torch.Tensor:
        with _open_safetensors(self._paths[name]) as file:
            return file.get_slice(name)[rows].clone()

    def _read_tensor(self, name: str) -> torch.Tensor | None:
        if name not in self._paths:
            return None
        with _open_safetensors(self._paths[name]) as file:
            return file.get_tensor(name)

    def read(self, name: str, shape: tuple[int, ...]) -> LazyFloatTensor | QuantizedWeight | None:
        if name not in self._paths:
            for model_name, checkpoint_name in CHECKPOINT_NAMES.get(self._model_type, {}).items():
                name = name.replace(model_name, checkpoint_name)
        if name not in self._paths and len(shape) == 3 and self._model_type in EXPERT_PROJECTIONS:
            return self._read_experts(name, *shape)
        if self._convert and name.endswith(".weight") and len(shape) == 2:
            module_name = name.removesuffix(".weight")
            try:
                if weight := self._convert(
                    lambda suffix: self._read_tensor(f"{module_name}.{suffix}"), shape
                ):
                    return weight
            except (ValueError, RuntimeError) as error:  # from torch, on a shape mismatch
                raise CheckpointError(f"cannot read {module_name}: {error}") from error
        return self._read_floats(name)

    def _read_experts(
        self, name: str, expert_count: int, out_features: int, in_features: int
    ) -> LazyFloatTensor | QuantizedWeight:
        module_name, _, projection = name.rpartition(".")
        *gate_and_up, down = EXPERT_PROJECTIONS[self._model_type]
        projections = [down] if projection == "down_proj" else gate_and_up
        names = [
            f"{module_name}.{index}.{prefix}.weight"
            for index in range(expert_count)
            for prefix in projections
        ]
        matrices = {
            name: self.read(name, (out_features // len(projections), in_features)) for name in names
        }
        check_no_missing_tensors([name for name in names if matrices[name] is None])
        return stack_experts(module_name, list(filter(None, matrices.values())), expert_count)

    def _read_floats(self, name: str) -> LazyFloatTensor | None:
        if (tensor := self._read_tensor(name)) is None:
            return None
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise CheckpointError(f"{name} has dtype {tensor.dtype}, which is not supported")
        return LazyFloatTensor(tuple(tensor.shape), lambda rows: self._read_rows(name, rows))
