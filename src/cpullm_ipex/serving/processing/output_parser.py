"""Split a stream of text into reasoning, content and tool calls."""

import json
import re
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .tool_formats import ToolFormat

REASONING_START, REASONING_END = "<think>", "</think>"
_UNMARKED_CALL_START = re.compile(r'\s*(\[\s*)?(\{\s*(?:(")|$)|$)')  # group 3 confirms a call
_NAMED_CALL_PREFIX = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")  # newer Mistral
_PARTIAL_NAME = re.compile(r"[\w.:-]+(\[[\w\[\]]*)?")
_DECODER = json.JSONDecoder()


def _generate_call_id() -> str:
    """Return nine letters or digits, the only format that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class Call:
    index: int
    name: str
    arguments: str  # a JSON object
    id: str = field(default_factory=_generate_call_id, compare=False)


@dataclass
class ParsedOutput:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class OutputParserConfig:
    """Which reasoning and tool call markers to recognize in the output."""

    supports_reasoning: bool = False
    starts_in_reasoning: bool = False  # the prompt ends with <think>
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    single_call: bool = False

    @property
    def markers(self) -> list[str]:
        tool_format = self.tool_format
        tool_markers = (
            [*tool_format.markers, tool_format.end_marker, "[ARGS]", "[CALL_ID]"]
            if tool_format
            else []
        )
        reasoning_markers = [REASONING_START, REASONING_END] if self.supports_reasoning else []
        return [marker for marker in (*tool_markers, *reasoning_markers) if marker]


def _get_emittable_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of `text` before any partial marker and the whitespace preceding it."""
    starts = range(max(0, len(text) - max(map(len, markers))), len(text))
    index = next(
        (i for i in starts if any(marker.startswith(text[i:]) for marker in markers)), len(text)
    )
    return len(text[:index].rstrip())


class OutputParser:
    """A state machine. Each state consumes from the buffer, and returns whether to continue.

    A call is emitted once it is complete. Text that only resembles a call remains content.
    """

    def __init__(self, config: OutputParserConfig) -> None:
        self._config, self._buffer, self.num_calls = config, "", 0
        self._state = self._parse_reasoning if config.starts_in_reasoning else self._parse_start
        self._strip_whitespace = config.starts_in_reasoning  # drop whitespace after a marker
        self._call_prefix = ""  # the marker and separators before the current call

    @property
    def is_done(self) -> bool:
        return self._config.single_call and self.num_calls > 0

    def feed(self, text: str, is_last: bool) -> ParsedOutput:
        self._buffer += text
        output = ParsedOutput()
        while not self.is_done:
            if self._strip_whitespace:
                self._buffer = self._buffer.lstrip()
                self._strip_whitespace = not self._buffer
            if not self._state(output, is_last):
                break
        return output

    def _consume(self, count: int) -> str:
        consumed, self._buffer = self._buffer[:count], self._buffer[count:]
        return consumed

    def _parse_start(self, output: ParsedOutput, is_last: bool) -> bool:
        text = self._buffer.lstrip()
        if self._config.supports_reasoning and text.startswith(REASONING_START):
            self._buffer = text.removeprefix(REASONING_START)
            self._state, self._strip_whitespace = self._parse_reasoning, True
        elif self._config.supports_reasoning and REASONING_START.startswith(text) and not is_last:
            return False
        else:
            self._state = self._parse_answer_start
        return True

    def _parse_reasoning(self, output: ParsedOutput, is_last: bool) -> bool:
        reasoning, end_marker, rest = self._buffer.partition(REASONING_END)
        if end_marker:
            output.reasoning += reasoning.rstrip()
            self._buffer, self._state, self._strip_whitespace = rest, self._parse_answer_start, True
        else:
            output.reasoning += self._consume(
                len(reasoning) if is_last else _get_emittable_length(reasoning, [REASONING_END])
            )
        return bool(end_marker)

    def _parse_answer_start(self, output: ParsedOutput, is_last: bool) -> bool:
        tool_format = self._config.tool_format
        start = (
            _UNMARKED_CALL_START.match(self._buffer)
            if tool_format and tool_format.is_marker_optional
            else None
        )
        if start and not start[3] and not is_last:
            return False
        self._state = self._parse_calls if start and start[3] else self._parse_content
        return True

    def _parse_content(self, output: ParsedOutput, is_last: bool) -> bool:
        text, tool_format = self._buffer, self._config.tool_format
        matches = (
            [(text.find(marker), marker) for marker in tool_format.markers if marker in text]
            if tool_format
            else []
        )
        if not matches:
            output.content += self._consume(
                _get_emittable_length(text, tool_format.markers)
                if tool_format and not is_last
                else len(text)
            )
            return False
        index, marker = min(matches)
        output.content += self._consume(len(text[:index].rstrip()))
        self._call_prefix = self._consume(self._buffer.index(marker) + len(marker))
        self._state = self._parse_calls
        return True

    def _parse_calls(self, output: ParsedOutput, is_last: bool) -> bool:
        assert self._config.tool_format
        tool_format, text = self._config.tool_format, self._buffer
        markers = [marker for marker in (*tool_format.markers, tool_format.end_marker) if marker]
        if not is_last and any(marker.startswith(text) and marker != text for marker in markers):
            return False
        if separator := next(filter(text.startswith, (*markers, *" \t\r\n,;[]")), None):
            self._call_prefix += self._consume(len(separator))
            return True
        name_match = _NAMED_CALL_PREFIX.match(text)
        try:
            value, end = _DECODER.raw_decode(text, name_match.end() if name_match else 0)
        except (ValueError, RecursionError):
            if not is_last and (
                name_match or text.startswith("{") or _PARTIAL_NAME.fullmatch(text)
            ):
                return False
            value, end = None, 0
        if name_match and end:
            value = {"name": name_match[1], "arguments": value}
        if call := self._build_call(value):
            output.calls.append(call)
            self._buffer, self._call_prefix, self.num_calls = text[end:], "", self.num_calls + 1
            return True
        if not is_last and end == len(text) and _PARTIAL_NAME.fullmatch(text):
            return False  # a name may start like a number
        output.content += "" if self.num_calls else self._call_prefix
        self._call_prefix, self._state = "", self._parse_content
        return True

    def _build_call(self, value: object) -> Call | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        arguments = value.get("arguments", value.get("parameters"))
        arguments = {} if arguments in (None, "", []) else arguments
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            text.encode()  # JSON escapes can encode a lone surrogate
        except (ValueError, RecursionError):
            return None
        is_valid = name in self._config.tool_names and isinstance(arguments, dict)
        return Call(self.num_calls, name, text) if is_valid else None
