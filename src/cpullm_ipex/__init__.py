"""Fast CPU inference for Hugging Face language models."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import openmp, package_conflicts

if TYPE_CHECKING:
    from .offline.llm import LLM, SamplingParams
    from .plugin.description import describe
    from .plugin.loading import load
    from .plugin.patch import patch, unpatch

__all__ = ["LLM", "SamplingParams", "describe", "load", "patch", "unpatch"]

# Imported on first use, so that the CLI starts without importing transformers.
_LAZY_EXPORTS = {"load": "plugin.loading", "describe": "plugin.description"}
_LAZY_EXPORTS |= dict.fromkeys(("patch", "unpatch"), "plugin.patch")
_LAZY_EXPORTS |= dict.fromkeys(("LLM", "SamplingParams"), "offline.llm")

openmp.initialize_preloaded_runtime()

# Importing the package registers `torch.ops.cpullm_ipex`. The CLI, and this package's modules
# when run with -m, skip that to avoid importing torch.
_program = sys.orig_argv[-len(sys.argv) :][:1]  # the script, or the module after -m
if not any(Path(name).stem in ("cpullm-ipex", "cpullm_ipex") for name in _program):
    importlib.import_module(".torch_op", __name__)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with package_conflicts.explain_import_errors():
        return getattr(importlib.import_module(f".{_LAZY_EXPORTS[name]}", __name__), name)
