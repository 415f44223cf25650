"""Check that a checkpoint's tensor names match the model that its config describes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from .assemble import CheckpointError, MissingTensorError

MAX_LISTED_NAMES = 5
_EXPERT_TENSOR = re.compile(r"(?P<module>.+\.experts)\.(?P<index>\d+)\.(?P<suffix>.+)")


def format_names(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def check_no_missing_tensors(missing_names: Collection[str]) -> None:
    if missing_names:
        raise MissingTensorError(f"the checkpoint has no {format_names(missing_names)}")


def check_no_missing_experts(config: Any, tensor_names: Iterable[str]) -> None:
    """Check that all experts of a float checkpoint with per-expert tensors have the same ones."""
    suffixes: defaultdict[str, set[str]] = defaultdict(set)
    expert_count = getattr(config, "num_local_experts", 0)
    for match in filter(None, map(_EXPERT_TENSOR.fullmatch, actual := set(tensor_names))):
        suffixes[match["module"]].add(match["suffix"])
        expert_count = max(expert_count, int(match["index"]) + 1)
    expected = {
        f"{module}.{index}.{suffix}"
        for module in suffixes
        for index in range(expert_count)
        for suffix in suffixes[module]
    }
    check_no_missing_tensors(expected - actual)


def check_no_extra_layers(model: Any, tensor_names: Iterable[str]) -> None:
    """Reject a tensor whose layer index is past the end of the model's `ModuleList`.

    Other unused tensors, such as task heads and stale buffers, are valid. So are the layers for
    multi-token prediction, which follow the last decoder layer.
    """
    layer_counts = {
        prefix + name: len(module)
        for root, prefix in (
            (model, ""),
            (model.base_model, ""),
            (model.base_model, f"{model.base_model_prefix}."),
        )
        for name, module in root.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    ignored_patterns = model._keys_to_ignore_on_load_unexpected or ()
    mtp_layer_count = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0) or 0
    for name in sorted(tensor_names):
        for match in re.finditer(r"\.(\d+)(?=\.)", name):
            layer_count = layer_counts.get(list_name := name[: match.start()])
            if layer_count is None or int(match[1]) < layer_count + mtp_layer_count:
                continue
            if not any(re.search(pattern, name) for pattern in ignored_patterns):
                raise CheckpointError(
                    f"the checkpoint has {name}, but its config sets the length of {list_name} "
                    f"to {layer_count}"
                )


def has_same_frequencies(rotary: Any, config: Any) -> bool:
    """Return whether a rotary embedding built from `config` would equal the module `rotary`."""
    expected = type(rotary)(config).inv_freq.to(rotary.inv_freq.dtype)
    return expected.allclose(rotary.inv_freq, rtol=1e-5, atol=0)
