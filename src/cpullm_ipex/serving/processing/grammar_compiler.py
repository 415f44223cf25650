"""Compile clients' grammars in a child process.

llguidance recurses on a grammar's depth, and its time and memory are not bounded by the grammar's
size. The engine receives only grammars that compiled here, on a smaller stack than its own.
"""

import contextlib
import functools
import json
import re
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
from llguidance import LLMatcher

from ... import forking
from ...child_process import ChildCallError, ChildExitError, ChildProcess
from .cancellation import raise_if_cancelled

COMPILE_TIMEOUT = 5  # seconds
STARTUP_TIMEOUT = 300
STACK_BYTES = 4 << 20  # half of a thread's default
MAX_MEMORY_BYTES = 2 << 30
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_child_tokenizer: llguidance.LLTokenizer  # set only in the child process


def build_llguidance_tokenizer(
    tokenizer_json: str, vocab_size: int, eos_token_ids: Sequence[int]
) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(
        tokenizer_json, n_vocab=vocab_size, eos_token=list(eos_token_ids) or None
    )


class GrammarCompiler:
    """Thread-safe. The child starts on first use, and again after a grammar has crashed it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer, self._eos_token_ids = tokenizer, eos_token_ids
        self._vocab_size = max(vocab_size, tokenizer.get_vocab_size())
        self._reset_lock()
        forking.call_in_child(self._reset_lock)
        self._child: ChildProcess | None = None
        self.compile = functools.lru_cache(64)(self._compile)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _compile(self, grammar_type: str, text: str, spacing_json: str) -> str:
        """Return the serialized grammar, or raise ValueError with the reason."""
        try:
            return self._call_in_child(_compile_in_child, grammar_type, text, spacing_json)
        except ChildCallError as error:
            raise ValueError(str(error)) from None
        except ChildExitError as error:
            if error.timed_out:
                raise ValueError(f"compilation timed out after {COMPILE_TIMEOUT} s") from None
            raise ValueError("the grammar is nested too deeply or needs too much memory") from None

    @functools.cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens that llguidance matches by id, and never by their text."""
        added_ids = list(self._tokenizer.get_added_tokens_decoder())
        return frozenset(self._call_in_child(_filter_special_tokens, added_ids))

    def _call_in_child(self, function: Any, *arguments: Any) -> Any:
        with self._lock:
            raise_if_cancelled()
            if not (self._child and self._child.is_running):
                self._child = self._start_child()
            return self._child.call(function, *arguments, timeout=COMPILE_TIMEOUT)

    def _start_child(self) -> ChildProcess:
        child = ChildProcess()
        arguments = (self._tokenizer.to_str(), self._vocab_size, self._eos_token_ids)
        try:
            child.call(_initialize_child, *arguments, timeout=STARTUP_TIMEOUT)
        except (ChildCallError, ChildExitError) as error:
            raise ValueError(f"llguidance cannot load this model's tokenizer: {error}") from None
        return child


def _initialize_child(tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
    global _child_tokenizer
    _child_tokenizer = build_llguidance_tokenizer(tokenizer_json, vocab_size, eos_token_ids)
    threading.stack_size(STACK_BYTES)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # the inherited limit is already lower
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def _filter_special_tokens(token_ids: list[int]) -> list[int]:
    return list(filter(_child_tokenizer.is_special_token, token_ids))


def _compile_in_child(grammar_type: Any, text: str, spacing_json: str) -> str:
    with ThreadPoolExecutor(1) as executor:  # a thread with STACK_BYTES of stack
        return executor.submit(
            _compile_grammar, grammar_type, text, json.loads(spacing_json)
        ).result()


def _compile_grammar(grammar_type: Any, text: str, spacing: Any) -> str:
    if grammar_type == "json":
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=spacing)
        schema_starts = [len(text) - len(text.lstrip())]
    else:
        grammar = llguidance.grammar_from(grammar_type, text)
        is_lark = grammar_type in ("lark", "grammar")
        schema_starts = [match.end() for match in re.finditer(r"%json\s*", text)] if is_lark else []
    decoder, end = json.JSONDecoder(object_hook=_check_numbers), 0
    for start in schema_starts:
        with contextlib.suppress(json.JSONDecodeError):  # llguidance reports syntax errors
            end = decoder.raw_decode(text, start)[1] if start >= end else end
    matcher = LLMatcher(_child_tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return grammar


def _check_numbers(schema: dict[str, Any]) -> dict[str, Any]:
    """Reject constants and bounds that llguidance would round, as it stores them in float64."""

    def check_number(keyword: str, value: float) -> None:
        if abs(value) < 2**53 or (keyword == "maximum" and value >= 2**63 - 1):  # it saturates
            return
        if keyword.startswith("exclusive") or abs(value) >= 2**63 or float(value) != value:
            raise ValueError(f"{keyword} is {value}; values above 2**53 cannot be enforced exactly")

    for keyword, value in schema.items():
        if keyword in _BOUND_KEYWORDS and isinstance(value, int | float):
            check_number(keyword, value)
        elif keyword in ("const", "enum"):
            for literal in re.findall(r'"(?:[^"\\]|\\.)*"|(-?[\d.][\d.e+-]*)', json.dumps(value)):
                if literal.lstrip("-").isdigit():
                    check_number(keyword, int(literal))
    return schema
