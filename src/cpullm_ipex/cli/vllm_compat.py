"""The vLLM flags and environment variables that are ignored or rejected."""

import argparse
import logging
import os
from typing import Any

from . import argument_types

logger = logging.getLogger("cpullm_ipex")

IGNORED_FLAGS = {  # keyed by the number of values that a flag takes
    0: """enforce-eager no-enforce-eager enable-auto-tool-choice enable-lora enable-chunked-prefill
        no-enable-chunked-prefill enable-prompt-tokens-details disable-log-requests
        enable-log-requests no-enable-log-requests disable-log-stats disable-uvicorn-access-log
        disable-custom-all-reduce async-scheduling no-async-scheduling""",
    1: """swap-space block-size distributed-executor-backend max-lora-rank max-loras max-cpu-loras
        uvicorn-log-level scheduling-policy compilation-config max-log-len""",
}
REJECTED_FLAGS = {
    "disable-sliding-window": "set --max-model-len to the window instead",
    "speculative-config": "use --speculation",
    "hf-overrides": "edit a copy of the model's config.json",
    "trust-request-chat-template": "requests cannot supply a chat template",
}
SUPPORTED_VARIABLES = (
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_CPU_NUM_OF_RESERVED_CPU",
)
STORED_FORMATS = ("awq", "gptq", "compressed-tensors", "gguf")  # read from the checkpoint


class _IgnoreAction(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        logger.info("%s has no meaning here, and is ignored.", flag)


class _RejectAction(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    for num_values, names in IGNORED_FLAGS.items():
        for name in names.split():
            parser.add_argument(
                f"--{name}", action=_IgnoreAction, nargs=num_values, help=argparse.SUPPRESS
            )
    for name, reason in REJECTED_FLAGS.items():
        parser.add_argument(
            f"--{name}", action=_RejectAction, nargs="?", const=reason, help=argparse.SUPPRESS
        )
    parser.add_argument("--device", choices=("auto", "cpu"), help=argparse.SUPPRESS)
    # Both put reasoning between <think> and </think>, which is always parsed.
    parser.add_argument(
        "--reasoning-parser", choices=("deepseek_r1", "qwen3"), help=argparse.SUPPRESS
    )


def log_ignored_variables() -> None:
    for name in sorted(os.environ):
        if name.startswith(("VLLM_CPU_", "VLLM_ZENTORCH_")) and name not in SUPPORTED_VARIABLES:
            logger.info("%s has no meaning here, and is ignored.", name)


def read_kv_cache_bytes() -> int | None:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE") or "0"
    if text == "0":
        return None
    try:
        return argument_types.parse_size(text if text[-1].isalpha() else f"{text}G")
    except argparse.ArgumentTypeError:
        raise ValueError(
            f"VLLM_CPU_KVCACHE_SPACE is {text!r}; it must be a number of GiB"
        ) from None
