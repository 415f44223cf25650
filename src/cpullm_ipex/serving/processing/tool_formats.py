"""The tool call syntax of each model family."""

import json
from dataclasses import dataclass

from .schema import Json


@dataclass(frozen=True)
class ToolFormat:
    markers: tuple[str, ...]  # any of them starts a call; the first is the default
    end_marker: str = ""
    arguments_key: str = "arguments"
    uses_json_array: bool = False  # several calls are one JSON list
    is_marker_optional: bool = False  # a message may start with a call and no marker

    def format_calls(self, calls: list[Json]) -> str:
        """Serialize `calls`, for a template that would drop them from the history."""
        objects = [{"name": call["name"], self.arguments_key: call["arguments"]} for call in calls]
        values = [objects] if self.uses_json_array else objects
        texts = (json.dumps(value, ensure_ascii=False) for value in values)
        if self.end_marker:
            return "\n".join(f"{self.markers[0]}\n{text}\n{self.end_marker}" for text in texts)
        prefix = self.markers[0] if self.uses_json_array or not self.is_marker_optional else ""
        return prefix + "; ".join(texts)


TOOL_FORMATS = {  # keyed by vLLM's parser names
    "granite": ToolFormat(
        ("<|tool_call|>", "<tool_call>"), uses_json_array=True, is_marker_optional=True
    ),
    "mistral": ToolFormat(("[TOOL_CALLS]",), uses_json_array=True),
    "hermes": ToolFormat(("<tool_call>",), end_marker="</tool_call>"),
    "llama3_json": ToolFormat(
        ("<|python_tag|>",), arguments_key="parameters", is_marker_optional=True
    ),
}
_TEMPLATE_SIGNATURES = {  # a substring of a chat template -> the format that it uses
    "<|tool_call|>": "granite",
    "[TOOL_CALLS]": "mistral",
    "<function=": None,  # XML inside Hermes's markers
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama3_json",
}


def detect_tool_format(template: str) -> ToolFormat | None:
    name = next(
        (name for signature, name in _TEMPLATE_SIGNATURES.items() if signature in template), None
    )
    return TOOL_FORMATS[name] if name and "tools" in template else None
