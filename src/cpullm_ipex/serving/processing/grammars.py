"""Build llguidance grammars from output formats and tool definitions."""

import json
from collections.abc import Sequence
from typing import Any

from ..errors import ApiError
from .conversation import Function
from .grammar_compiler import GrammarCompiler
from .schema import MAX_GRAMMAR_CHARACTERS, StructuredOutputs
from .tool_formats import ToolFormat

# Given flexible whitespace, an uncertain model can spend all its tokens on it.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarBuilder:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer, vocab_size, eos_token_ids)

    def _compile(self, grammar_type: str, text: str, param: str, spacing: Any = _SPACING) -> str:
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise ApiError(
                400, f"{param} exceeds the limit of {MAX_GRAMMAR_CHARACTERS} characters", param
            )
        try:
            return self._compiler.compile(grammar_type, text, json.dumps(spacing))
        except ValueError as error:
            raise ApiError(400, f"{param} cannot be compiled: {str(error)[:500]}", param) from None

    def build_output_grammar(self, output_format: StructuredOutputs, param: str) -> str:
        values = {
            "json": output_format.schema_text,
            "regex": output_format.regex,
            "choice": output_format.choice,
            "grammar": output_format.grammar,
        }
        specified = [
            (grammar_type, value) for grammar_type, value in values.items() if value is not None
        ]
        if len(specified) != 1 or (
            output_format.json_object and output_format.json_schema is not None
        ):
            names = "json, json_object, regex, choice and grammar"
            raise ApiError(400, f"{param} requires exactly one of {names}", param)
        [(grammar_type, value)], pattern = specified, output_format.whitespace_pattern
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self._compile(
            grammar_type, text, param, {"whitespace_pattern": pattern} if pattern else _SPACING
        )

    def build_tool_grammar(
        self,
        functions: Sequence[Function],
        tool_format: ToolFormat,
        is_required: bool,
        single_call: bool,
        answer_schema: str | None,
    ) -> str:
        """Constrain each call's arguments to its schema, however the model opens the call.

        Unless `is_required`, the output may instead be free text, or JSON in `answer_schema`.
        """
        markers = [self._get_terminal(marker) for marker in tool_format.markers]
        rules = self._build_call_rules(functions, tool_format, single_call)
        rules.append("marker: " + " | ".join(markers))
        start_alternatives = ["marker? calls" if tool_format.is_marker_optional else "marker calls"]
        if answer_schema and not is_required:
            schema = json.loads(answer_schema)
            schema = (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {
                "x-guidance": _SPACING
            }
            start_alternatives.append("answer")
            rules.append(f"answer: %json {json.dumps(schema)}")
        elif not is_required:
            # Free text must not begin like a call without a marker, which the parser would accept.
            first_character = r"\s*[^\[{\s]" if tool_format.is_marker_optional else ""
            rules.append(f"TEXT: /{first_character}(?s:.*)/")
            start_alternatives.append("TEXT")
            for index, marker in enumerate(markers):
                if marker.startswith("<["):
                    start_alternatives.append(f"TEXT {marker} calls")
                else:
                    start_alternatives.append(f"preamble{index} calls")
                    rules.append(f"preamble{index}[lazy]: TEXT? {marker}")
        return self._compile(
            "lark", "\n".join([f"start: {' | '.join(start_alternatives)}", *rules]), "tools"
        )

    def _build_call_rules(
        self, functions: Sequence[Function], tool_format: ToolFormat, single_call: bool
    ) -> list[str]:
        """Return the Lark rules for `calls`, which is everything after the first marker."""
        rules = []
        for index, function in enumerate(functions):
            # The lexer is greedy, so split the prefix like a JSON answer that may share it.
            name, key = json.dumps(function.name), json.dumps(tool_format.arguments_key)
            prefix = " ".join(map(json.dumps, ["{", '"name"', ": ", name, ", ", key, ": "]))
            schema = function.parameters or {"additionalProperties": False}
            schema = {"type": "object"} | schema | {"x-guidance": _SPACING}
            rules.append(f'call{index}: {prefix} arguments{index} "}}"')
            rules.append(f"arguments{index}: %json {json.dumps(schema)}")
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))

        def build_repetition(item: str, separator: str) -> str:
            return item if single_call else f"{item} ({separator} {item})*"

        if tool_format.uses_json_array:
            rules.append(f'calls: " "? "[" {build_repetition("call", '", "')} "]"')
        elif tool_format.end_marker:
            rules.append(
                rf'closed_call: "\n" call "\n" {self._get_terminal(tool_format.end_marker)}'
            )
            rules.append("calls: " + build_repetition("closed_call", r'"\n" marker'))
        else:
            rules.append("calls: " + build_repetition("call", '"; "'))
        return rules

    def _get_terminal(self, text: str) -> str:
        """Return `text` as a Lark terminal. A special token matches only by its id."""
        token_id = self._tokenizer.token_to_id(text)
        is_special = token_id is not None and token_id in self._compiler.special_token_ids
        return f"<[{token_id}]>" if is_special else json.dumps(text)
