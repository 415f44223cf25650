"""Parsers for the values of flags."""

import argparse
import json
import re
from typing import Any


def _parse_number[T: (int, float)](text: str, number_type: type[T]) -> T:
    try:
        return number_type(text)
    except ValueError:  # argparse would report it under the parsing function's name
        raise argparse.ArgumentTypeError(
            f"invalid {number_type.__name__} value: {text!r}"
        ) from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None


def parse_positive_int(text: str) -> int:
    if (value := _parse_number(text, int)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return value


def parse_seconds(text: str) -> float:
    if not 0 < (value := _parse_number(text, float)) < 1e9:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text}")
    return value


def parse_port(text: str) -> int:
    if not 0 <= (value := _parse_number(text, int)) <= 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return value


def parse_fraction(text: str) -> float:
    if not 0 < (value := _parse_number(text, float)) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, not {text}")
    return value


def parse_size(text: str) -> int | None:
    """Parse a size as vLLM does: 8k is 8000 and 8K is 8192. Return None for auto or -1."""
    if text in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kmgtKMGT])(?:iB)?)?", text)):
        raise argparse.ArgumentTypeError(f"must be a number such as 4096, 8k or 2G, not {text}")
    multiplier = 1
    if unit := match[2]:
        multiplier = (1024 if unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1)
    return parse_positive_int(str(int(float(match[1]) * multiplier)))


def parse_json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _parse_json(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def parse_adapter(text: str) -> tuple[str, str]:
    """Parse NAME=PATH, or vLLM's JSON object with `name` and `path`."""
    fields = parse_json_object(text) if text.startswith("{") else {}
    name, _, path = (fields.get("name"), "", fields.get("path")) if fields else text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text}")
    return name, path


def parse_origins(text: str) -> list[str]:
    """Parse one origin, or vLLM's JSON list of origins."""
    return [str(origin) for origin in _parse_json(text)] if text.startswith("[") else [text]
