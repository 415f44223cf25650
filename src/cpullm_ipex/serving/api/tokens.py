"""vLLM's /tokenize and /detokenize."""

from typing import Annotated

from ..errors import ApiError
from ..processing.cancellation import run_in_thread
from ..processing.conversation import Conversation, Message
from ..processing.schema import MAX_MESSAGES, Json, ModelBody, TokenIds, limit_length
from ..service import Service


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], limit_length(MAX_MESSAGES)] = []
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: TokenIds


async def tokenize(service: Service, body: TokenizeBody) -> Json:
    service.resolve_adapter(body.model)
    input_processor, add_special_tokens = service.input_processor, body.add_special_tokens
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "exactly one of prompt and messages is required", "prompt")
    if body.prompt is None:
        token_ids = await run_in_thread(input_processor.tokenize_chat, body)
    else:
        add_special_tokens = add_special_tokens or "add_special_tokens" not in body.model_fields_set
        token_ids = (
            await run_in_thread(
                input_processor.encode, body.prompt, add_special_tokens, allow_overflow=True
            )
        ).ids
    token_strings = None
    if body.return_token_strs:
        token_strings = await run_in_thread(
            lambda: [input_processor.tokenizer.id_to_token(token_id) for token_id in token_ids]
        )
    return {
        "count": len(token_ids),
        "tokens": token_ids,
        "token_strs": token_strings,
        "max_model_len": service.engine_info.max_model_len,
    }


async def detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.resolve_adapter(body.model)
    service.input_processor.check_token_ids(body.tokens)
    decode = service.input_processor.tokenizer.decode_batch  # unlike `decode`, it releases the GIL
    return {"prompt": (await run_in_thread(decode, [body.tokens], False))[0]}
