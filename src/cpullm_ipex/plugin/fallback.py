"""Detect and report conditions that force a fallback to unpatched code."""

import functools
import logging

from torch import nn
from torch.nn.modules import module as torch_module

logger = logging.getLogger("cpullm_ipex")


class UnsupportedError(RuntimeError):
    """The fast path cannot guarantee the unpatched model's output. The message has the reason."""


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning(message)


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether skipping this module's call would skip a forward hook."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    # transformers' own hooks stay registered, but are no-ops unless outputs are being captured.
    return bool(module._forward_pre_hooks) or any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )
