"""A chat in the terminal."""

import contextlib
import re
import sys
from typing import Any

from ..options import ChatOptions, EngineOptions
from ..serving.processing.conversation import Conversation
from ..serving.processing.output_processor import GenerationJob, OutputDelta
from ..serving.processing.schema import Settings
from .local_engine import LocalEngine

HELP_TEXT = "/clear resets the conversation, Ctrl-C stops a response, and /exit or Ctrl-D exits."
# Removed from the output, because a terminal would interpret them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _stream_response(engine: LocalEngine, job: GenerationJob) -> str:
    texts = []

    def print_delta(job_index: int, delta: OutputDelta) -> None:
        _print_sanitized(delta.reasoning, sys.stderr)
        _print_sanitized(delta.text, sys.stdout)
        texts.append(delta.text)

    try:
        with contextlib.suppress(KeyboardInterrupt):
            engine.run_jobs([job], print_delta)
    finally:
        print()
    return "".join(texts)


def _print_sanitized(text: str, file: Any) -> None:
    print(_CONTROL_CHARACTERS.sub("", text), end="", file=file, flush=True)


def run_chat(
    engine: EngineOptions, options: ChatOptions, settings: Settings, system_prompt: str | None
) -> None:
    local_engine = LocalEngine(engine, options, owns_process=True)
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    initial_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    history, is_interactive = list(initial_messages), sys.stdin.isatty()
    if is_interactive:
        print(HELP_TEXT, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_interactive else "").strip()) != "/exit":
            if line == "/clear":
                history = list(initial_messages)
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    job = local_engine.input_processor.build_chat_job(
                        settings, Conversation.model_validate({"messages": messages}), None
                    )
                    text = _stream_response(local_engine, job)
                except ValueError as error:
                    print(f"cpullm-ipex: {error}", file=sys.stderr)
                else:
                    history = [*messages, {"role": "assistant", "content": text}]
