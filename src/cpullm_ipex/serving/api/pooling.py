"""Embeddings, reranking and scores."""

import base64
import functools
from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ..errors import ApiError
from ..processing.cancellation import run_in_thread
from ..processing.pooling_inputs import InputLayout, truncate_longest_first
from ..processing.schema import (
    MAX_INPUTS,
    Body,
    Json,
    ModelBody,
    Prompts,
    Truncation,
    accept_single_item,
    limit_length,
)
from ..service import Service
from .common import generate_id

TextList = Annotated[list[str], limit_length(MAX_INPUTS, 1)]
TextInputs = Annotated[TextList, accept_single_item(str, TextList)]
TOKENIZER_MISMATCH_HINT = (
    "the ids may come from another tokenizer. Send text instead; "
    "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class PoolingBody(ModelBody, Truncation):
    add_special_tokens: bool = True


class EmbeddingBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankDocument(Body):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[list[str | RerankDocument], limit_length(MAX_INPUTS, 1)]
    top_n: int = Field(0, ge=0)  # 0 returns every document
    return_documents: bool = True


class ScoreBody(PoolingBody):
    text_1: TextInputs
    text_2: TextInputs


def _encode_inputs(
    service: Service, body: PoolingBody, inputs: Sequence[Any]
) -> list[tuple[list[int], list[int]]]:
    """Return the token ids and token type ids of each text, pair of texts or list of ids."""
    input_processor, max_model_len = service.input_processor, service.engine_info.max_model_len
    text_count = 2 if isinstance(inputs[0], tuple) else 1
    layout = InputLayout(input_processor.tokenizer, text_count, body.add_special_tokens)
    truncated_length = (
        max_model_len if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    )
    min_length = layout.special_token_count + 2
    if truncated_length is not None and not min_length <= truncated_length <= max_model_len:
        name = "truncate_prompt_tokens"
        raise ApiError(400, f"{name} must be -1 or from {min_length} to {max_model_len}", name)

    @functools.lru_cache(2)  # a query is paired with every document
    def tokenize(text: str) -> list[int]:
        text = text.lower() if service.engine_info.lower_case else text
        return input_processor.encode(
            text, add_special_tokens=False, allow_overflow=truncated_length is not None
        ).ids

    def check_token_ids(token_ids: list[int], index: int) -> list[int]:
        try:
            input_processor.check_token_ids(token_ids)
        except ApiError as error:
            raise ApiError(
                400, f"input {index}: {error}; {TOKENIZER_MISMATCH_HINT}", "input"
            ) from None
        if (text_token_ids := layout.strip_special_tokens(token_ids)) is None:
            reason = f"the token ids of input {index} lack this model's special tokens"
            raise ApiError(400, f"{reason}, so {TOKENIZER_MISMATCH_HINT}", "input")
        return text_token_ids

    encoded = []
    for index, item in enumerate(inputs):
        if isinstance(item, list):
            texts = [check_token_ids(item, index)]
        else:
            texts = list(map(tokenize, item if text_count == 2 else [item]))
        if truncated_length is not None:
            side = body.truncation_side or "right"
            texts = truncate_longest_first(
                texts, truncated_length - layout.special_token_count, side
            )
        token_ids, token_type_ids = layout.assemble(texts)
        if not 0 < len(token_ids) <= max_model_len:
            hint = f"the valid range is 1 to {max_model_len}; see truncate_prompt_tokens"
            raise ApiError(400, f"input {index} has {len(token_ids)} tokens; {hint}")
        encoded.append((token_ids, token_type_ids))
    return encoded


async def _run_pooling(
    service: Service, body: PoolingBody, task: str, inputs: Sequence[Any]
) -> tuple[list[bytes], Json]:
    service.resolve_adapter(body.model)
    if service.engine_info.task != task:
        raise ApiError(
            400, f"this model does not {task}: its task is {service.engine_info.task}", "model"
        )
    encoded = await run_in_thread(_encode_inputs, service, body, inputs)
    token_count = sum(len(token_ids) for token_ids, _ in encoded)
    response_fields = {
        "id": generate_id(f"{task}-", body),
        "model": body.model or service.model_name,
    }
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return await service.run_pooling(encoded), response_fields | {"usage": usage}


async def create_embeddings(service: Service, body: EmbeddingBody) -> Json:
    vectors, response_fields = await _run_pooling(service, body, "embed", body.input)
    if body.dimensions not in (None, size := len(vectors[0]) // 4):
        raise ApiError(
            400, f"dimensions must equal the model's embedding size, {size}", "dimensions"
        )

    def format_embedding(vector: bytes) -> Any:
        as_floats = body.encoding_format == "float"
        return array("f", vector).tolist() if as_floats else base64.b64encode(vector).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": format_embedding(vector)}
        for index, vector in enumerate(vectors)
    ]
    return response_fields | {"object": "list", "data": data}


async def rerank_documents(service: Service, body: RerankBody) -> Json:
    texts = [
        document if isinstance(document, str) else document.text for document in body.documents
    ]
    scores, response_fields = await _run_pooling(
        service, body, "score", [(body.query, text) for text in texts]
    )
    results: list[Json] = [
        {"index": index, "relevance_score": array("f", score)[0]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in enumerate(scores)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return response_fields | {"results": results[: body.top_n or None]}


async def score_pairs(service: Service, body: ScoreBody) -> Json:
    first_texts = body.text_1 * len(body.text_2) if len(body.text_1) == 1 else body.text_1
    if len(first_texts) != len(body.text_2):
        raise ApiError(400, "text_1 must have length 1 or the length of text_2", "text_1")
    scores, response_fields = await _run_pooling(
        service, body, "score", list(zip(first_texts, body.text_2, strict=True))
    )
    data = [
        {"object": "score", "index": index, "score": array("f", score)[0]}
        for index, score in enumerate(scores)
    ]
    return response_fields | {"object": "list", "data": data}
