"""Request fields and limits that all generation APIs share. Unsupported fields are rejected."""

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..errors import ApiError

MAX_CHOICES = 128  # prompts times n
MAX_LOGPROBS = 20
MAX_INPUTS = 2048  # prompts, or texts to embed or rerank
MAX_MESSAGES = 10_000  # also the parts of a message, its tool calls, and documents
MAX_TOOLS = 128
MAX_TOKEN_IDS = 1 << 20
MAX_VOCABULARY_ENTRIES = 1 << 18  # in logit_bias or allowed_token_ids
MAX_GRAMMAR_CHARACTERS = 128 << 10
MAX_JSON_CONTAINERS = 40_000  # objects and arrays in a body
MAX_FIELDS = 256  # in an object with known fields

Json = dict[str, Any]
ShortString = Annotated[str, Field(min_length=1, max_length=256)]
Bias = Annotated[float, Field(ge=-100, le=100)]


def limit_length(max_length: int, min_length: int | None = None) -> Any:
    """Return the constraint for a list or a mapping. Validation stops at the first invalid item."""
    return Field(min_length=min_length, max_length=max_length, fail_fast=True)


EmptyList = Annotated[list[Any], limit_length(0)]
TokenIds = Annotated[list[int], limit_length(MAX_TOKEN_IDS)]
StopStrings = Annotated[list[ShortString], limit_length(16)]


def _check_container_count(data: bytes) -> None:
    """Bound the work of validation before any object is built."""

    def count_containers(text: bytes) -> int:
        return text.count(b"{") + text.count(b"[")

    if count_containers(data) > MAX_JSON_CONTAINERS:
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        quotes_and_brackets = unescaped.translate(None, bytes({*range(256)} - {*b'"{['}))
        outside_strings = quotes_and_brackets.replace(b'""', b"").split(b'"')[::2]
        if sum(map(len, outside_strings)) > MAX_JSON_CONTAINERS:
            limit = f"at most {MAX_JSON_CONTAINERS} JSON objects and arrays"
            raise ApiError(400, f"the body may have {limit}")


@contextlib.contextmanager
def _convert_validation_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as validation_error:
        # Of a union's errors, the deepest comes from the member that matched best.
        errors = validation_error.errors(include_url=False, include_input=False)
        field_errors = [entry for entry in errors if entry["loc"][:1] == errors[0]["loc"][:1]]
        error = max(
            field_errors, key=lambda entry: (len(entry["loc"]), entry["type"] == "too_long")
        )
        path = ".".join(str(part)[:200] for part in error["loc"] if "[" not in str(part))
        is_unknown = error["type"] == "extra_forbidden"
        reason = "this field is not supported" if is_unknown else error["msg"][:500]
        raise ApiError(400, f"{path or 'the body'}: {reason}", path or None) from None


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > MAX_FIELDS:  # each unknown field would produce a separate error
            raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    def parse(cls, text: bytes | str) -> Self:
        """Validate a JSON text, or raise ApiError."""
        _check_container_count(text if isinstance(text, bytes) else text.encode(errors="replace"))
        with _convert_validation_errors():
            return cls.model_validate_json(text)

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Validate values that were translated from another API, or raise ApiError."""
        with _convert_validation_errors():
            return cls.model_validate(fields)


class ModelBody(Body):
    model: str | None = None
    user: str | None = None  # for the client's own records
    request_id: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")] | None = None


def accept_single_item(item_type: Any, list_type: Any) -> BeforeValidator:
    """Return a validator that accepts a single item as a list of one."""

    def wrap_item(value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    return BeforeValidator(wrap_item, json_schema_input_type=item_type | list_type)


def _normalize_prompts(value: Any) -> Any:
    """Return a list of prompts. A flat list of token ids is a single prompt."""
    is_single = not isinstance(value, list) or not value or isinstance(value[0], int)
    return [value] if is_single else value


_PromptList = Annotated[list[str | TokenIds], limit_length(MAX_INPUTS)]
Prompts = Annotated[
    _PromptList,
    BeforeValidator(_normalize_prompts, json_schema_input_type=str | TokenIds | _PromptList),
]


class Truncation(Body):
    truncate_prompt_tokens: int | None = Field(None, ge=-1, le=2**31)  # -1: as many as fit
    truncation_side: Literal["left", "right"] | None = None


class StructuredOutputs(Body):
    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], limit_length(MAX_GRAMMAR_CHARACTERS // 4, 1)] | None = None
    grammar: str | None = None  # Lark or GBNF
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False  # ignored: whitespace is fixed by default
    disable_additional_properties: Literal[False] = False

    @property
    def schema_text(self) -> str | None:
        schema = {"type": "object"} if self.json_object else self.json_schema
        return json.dumps(schema, ensure_ascii=False) if isinstance(schema, dict) else schema


class Settings(Truncation):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[StopStrings, accept_single_item(ShortString, StopStrings)] = []
    stop_token_ids: Annotated[list[int], limit_length(256)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as in vLLM, a fast tokenizer never adds any
    bad_words: Annotated[list[ShortString], limit_length(256)] = []
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    priority: int = Field(0, ge=-(2**31), le=2**31)
    cache_salt: ShortString | None = None
    use_beam_search: Literal[False] = False
    length_penalty: float = Field(1, ge=1, le=1)  # only beam search uses it
    # The fields below match `SamplingConfig`'s. If one is None, the checkpoint's default applies.
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = Field(None, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Bias], limit_length(MAX_VOCABULARY_ENTRIES)] | None = None
    allowed_token_ids: Annotated[tuple[int, ...], limit_length(MAX_VOCABULARY_ENTRIES)] | None = (
        None
    )
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    seed: int | None = None

    def get_sampling_params(self) -> Json:
        """Return the `SamplingConfig` fields that this request sets."""
        names = list(Settings.model_fields)
        settings = self.model_dump(
            include=set(names[names.index("max_tokens") :]), exclude_none=True
        )
        return settings | ({"top_k": 0} if self.top_k == -1 else {})


class CompletionSettings(Settings):
    max_tokens: int | None = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def get_sampling_params(self) -> Json:
        return super().get_sampling_params() | {"logprobs": self.logprobs}
