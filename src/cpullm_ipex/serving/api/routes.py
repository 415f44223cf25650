"""The endpoints that take a body. The server and the batch command both read this table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..errors import ApiError
from ..processing.schema import Body, Json
from ..service import Service
from . import chat, completions, messages, pooling, responses, tokens
from .common import EventStream


def _format_responses_error(error: ApiError) -> Json:
    return {
        "type": "error",
        "code": None,
        "message": str(error),
        "param": None,
        "sequence_number": -1,
    }


@dataclass(frozen=True)
class Endpoint:
    summary: str
    body_type: type[Body]
    handler: Callable[[Service, Any], Awaitable[Json | EventStream]]
    format_error: Callable[[ApiError], Json] = ApiError.to_openai_body
    format_stream_error: Callable[[ApiError], Json] | None = None  # overrides format_error


_RERANK = Endpoint("Rank documents by relevance", pooling.RerankBody, pooling.rerank_documents)
_SCORE = Endpoint("Score pairs of texts", pooling.ScoreBody, pooling.score_pairs)
ENDPOINTS = {
    "/v1/completions": Endpoint(
        "Create a text completion", completions.CompletionBody, completions.create_completion
    ),
    "/v1/chat/completions": Endpoint(
        "Create a chat completion", chat.ChatBody, chat.create_chat_completion
    ),
    "/v1/responses": Endpoint(
        "Create a response",
        responses.ResponseBody,
        responses.create_response,
        format_stream_error=_format_responses_error,
    ),
    "/v1/messages": Endpoint(
        "Create a message (Anthropic API)",
        messages.MessagesBody,
        messages.create_message,
        ApiError.to_anthropic_body,
    ),
    "/v1/messages/count_tokens": Endpoint(
        "Count a prompt's tokens",
        messages.CountTokensBody,
        messages.count_tokens,
        ApiError.to_anthropic_body,
    ),
    "/v1/embeddings": Endpoint("Embed texts", pooling.EmbeddingBody, pooling.create_embeddings),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _RERANK),
    **dict.fromkeys(("/v1/score", "/score"), _SCORE),
    "/tokenize": Endpoint("Convert text to token ids", tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": Endpoint("Convert token ids to text", tokens.DetokenizeBody, tokens.detokenize),
}
