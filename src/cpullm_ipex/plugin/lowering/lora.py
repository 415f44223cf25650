"""Read LoRA adapters in PEFT's format, and stack them so that one batch can mix adapters."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from transformers.utils import cached_file

from ...ops.gemm.linear import LinearWeight
from ...ops.lora import LoRAWeights
from ..checkpoints.provenance import REPOSITORY_OPTIONS, pin_checkpoint, select_options
from ..checkpoints.validation import format_names

FILE_NAMES = ("adapter_config.json", "adapter_model.safetensors")
UNSUPPORTED_OPTIONS = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens")
_TENSOR_NAME_PATTERN = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    name: str
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]  # module name -> (A, scale * B)
    config: dict[str, Any]  # the contents of adapter_config.json

    @property
    def rank(self) -> int:
        return max(len(a) for a, _ in self.factors.values())

    def is_target(self, module: str) -> bool:
        """Return whether PEFT would create factors for `module` under this config."""

        def matches_option(option: str) -> bool:
            if isinstance(names := self.config.get(option) or [], str):
                return re.fullmatch(names, module) is not None
            return any(f".{module}".endswith(f".{name}") for name in names)

        if not matches_option("target_modules") or matches_option("exclude_modules"):
            return False
        if (layer_indices := self.config.get("layers_to_transform")) in (None, []):
            return True
        layer_indices = [layer_indices] if isinstance(layer_indices, int) else layer_indices
        match = re.search(r"\.(\d+)\.", module)
        return match is not None and int(match[1]) in layer_indices


def _read_files(location: str, hub_options: Mapping[str, Any]) -> list[bytes]:
    with pin_checkpoint(
        location,
        select_options(hub_options, REPOSITORY_OPTIONS),
        FILE_NAMES[0],
        lambda directory: [directory / name for name in FILE_NAMES],
    ) as pinned_options:
        return [
            Path(cached_file(location, name, **pinned_options)).read_bytes() for name in FILE_NAMES
        ]


def read_adapter(name: str, location: str, hub_options: Mapping[str, Any]) -> Adapter:
    """Read an adapter with the base model's `hub_options`, except for `revision`."""
    config_bytes, tensor_bytes = _read_files(location, hub_options)
    try:
        config, tensors = json.loads(config_bytes), load(tensor_bytes)
    except (ValueError, SafetensorError) as error:
        raise ValueError(f"the adapter {name} is truncated or damaged: {error}") from error
    if config.get("peft_type") != "LORA":
        raise ValueError(f"the adapter {name} is {config.get('peft_type')}, and not LoRA")
    if option := next(filter(config.get, UNSUPPORTED_OPTIONS), None):
        raise ValueError(f"the adapter {name} has {option}, which is not supported")
    tensors_by_module: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _TENSOR_NAME_PATTERN.fullmatch(key)):
            raise ValueError(f"the adapter {name} has {key}, which is not supported")
        if not tensor.isfinite().all():  # on the torch backend it would corrupt other rows
            raise ValueError(f"the adapter {name} has a value in {key} that is not finite")
        tensors_by_module.setdefault(match["module"], {})[match["side"]] = tensor.float()
    if not tensors_by_module:
        raise ValueError(f"the adapter {name} has no tensors")
    _check_no_missing_factors(
        name,
        [
            (module, side)
            for module in tensors_by_module
            for side in "AB"
            if side not in tensors_by_module[module]
        ],
    )

    def compute_scale(module: str, rank: int) -> float:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching_alphas = (
            alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        alpha = next(matching_alphas, config["lora_alpha"])
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    factors = {
        module: (pair["A"], pair["B"] * compute_scale(module, len(pair["A"])))
        for module, pair in tensors_by_module.items()
    }
    return Adapter(name, factors, config)


def _check_no_missing_factors(adapter_name: str, missing: list[tuple[str, str]]) -> None:
    if names := [f"base_model.model.{module}.lora_{side}.weight" for module, side in missing]:
        raise ValueError(f"the adapter {adapter_name} has no {format_names(names)}")


def get_rank_ranges(adapters: Sequence[Adapter]) -> list[range]:
    offsets = itertools.accumulate((adapter.rank for adapter in adapters), initial=0)
    return [range(*pair) for pair in itertools.pairwise(offsets)]


def build_lora_weights(
    adapters: Sequence[Adapter], layers: Mapping[str, LinearWeight], dtype: torch.dtype
) -> dict[LinearWeight, LoRAWeights]:
    """Stack the adapters' factors per layer. `layers` maps module names to adaptable weights."""
    dtype = dtype if dtype == torch.bfloat16 else torch.float32  # float16 might overflow
    total_rank = sum(adapter.rank for adapter in adapters)
    lora_weights: dict[LinearWeight, LoRAWeights] = {}
    for adapter, ranks in zip(adapters, get_rank_ranges(adapters), strict=True):
        for module, (a, b) in adapter.factors.items():
            layer = layers.get(module)
            if layer is None or (len(b), a.shape[-1]) != layer.shape or b.shape[1:] != (len(a),):
                raise ValueError(f"the adapter {adapter.name} does not fit this model at {module}")
            if layer not in lora_weights:
                sizes = a.shape[1], len(b)
                lora_weights[layer] = LoRAWeights(
                    *(a.new_zeros(total_rank, size, dtype=dtype) for size in sizes)
                )
            rank_slice = slice(ranks.start, ranks.start + len(a))
            lora_weights[layer].down[rank_slice], lora_weights[layer].up[rank_slice] = a, b.T
        missing_modules = filter(adapter.is_target, layers.keys() - adapter.factors.keys())
        _check_no_missing_factors(adapter.name, list(itertools.product(missing_modules, "AB")))
    return lora_weights
