"""Load with transformers' `from_pretrained`, without random or file-backed weights."""

import contextlib
import ctypes
import mmap
from collections import defaultdict
from typing import Any

import torch

from .provenance import REPOSITORY_OPTIONS, select_options
from .validation import check_no_extra_layers, check_no_missing_tensors


def read_pretrained(
    auto_class: Any,
    name: str,
    kwargs: dict[str, Any],
    unused_prefixes: tuple[str, ...] = (),
    allow_extra_layers: bool = False,
) -> Any:
    """Return a validated model. Its weights map the files until `copy_mapped_weights` is called.

    Tensors whose names start with one of `unused_prefixes` may be absent from the checkpoint.
    """
    # The auto classes look for adapter_config.json with `adapter_kwargs` only.
    adapter_kwargs = select_options(kwargs, REPOSITORY_OPTIONS) | (
        kwargs.get("adapter_kwargs") or {}
    )
    overrides = {"adapter_kwargs": adapter_kwargs, "output_loading_info": True}
    model, loading_info = auto_class.from_pretrained(name, **kwargs | overrides)
    check_no_missing_tensors(
        [key for key in loading_info["missing_keys"] if not key.startswith(unused_prefixes)]
    )
    if not allow_extra_layers:
        check_no_extra_layers(model, loading_info["unexpected_keys"])
    return model


def copy_mapped_weights(model: Any) -> None:
    """Copy the file-backed tensors of a model from `read_pretrained` into process memory.

    A private file mapping exposes later writes to the file, and truncation raises SIGBUS.
    Peak memory is the model plus its largest tensor.
    """
    tensors_by_address: defaultdict[int, set[torch.Tensor]] = defaultdict(set)
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            is_cpu_tensor = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
            is_persistent = name not in module._non_persistent_buffers_set
            if is_cpu_tensor and is_persistent and not tensor.untyped_storage().resizable():
                tensors_by_address[tensor.untyped_storage().data_ptr()].add(tensor)
    for tensors in tensors_by_address.values():
        storage = next(iter(tensors)).untyped_storage()  # keeps the mapping valid for madvise
        for tensor in tensors:
            tensor.data = tensor.data.clone()
        _release_pages(storage)


def _release_pages(storage: torch.UntypedStorage) -> None:
    """Remove the pages wholly inside `storage` from the resident set; the page cache keeps them."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    with contextlib.suppress(AttributeError, TypeError):  # Windows has no madvise
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED
        )
