"""Convert prompts and conversations to validated jobs. This can be slow, so call it in a thread."""

import dataclasses
import functools
import random
from collections.abc import Sequence
from typing import Any

from ...engine.scheduling.request import ReasoningConfig, SamplingConfig, check_request
from ...ops.runtime.bounds import check_indices
from ...options import ChatOptions
from ..errors import ApiError
from ..protocol import EngineReady, GenerateRequest
from .cancellation import raise_if_cancelled
from .chat_template import PLAIN_JSON_FORMAT, ChatTemplate
from .control_tokens import MARKER
from .conversation import Conversation, NamedChoice
from .detokenizer import IncrementalDetokenizer, TokenDecoder
from .grammars import GrammarBuilder
from .output_parser import REASONING_END, REASONING_START, OutputParserConfig
from .output_processor import GenerationJob
from .schema import MAX_CHOICES, Json, Settings, StructuredOutputs, Truncation
from .tokenizer import copy_backend_tokenizer, get_eos_token_ids

MAX_TRUNCATED_CHARACTERS = 1 << 20  # of a text that is tokenized only to truncate or count
MAX_PROMPT_LOGPROBS = 1 << 21  # per request, including the top alternatives
MAX_TOKEN_RULES = 1 << 19  # logit_bias, allowed_token_ids and bad_words tokens, times choices
BOUNDARY_TOKENS = 256  # at the end of a text's prefix, which may differ from the whole text's


class InputProcessor:
    def __init__(self, tokenizer: Any, engine_info: EngineReady, options: ChatOptions) -> None:
        self.engine_info = engine_info
        self.tokenizer = copy_backend_tokenizer(tokenizer)
        self._eos_token_ids = get_eos_token_ids(engine_info, tokenizer)
        self._template = ChatTemplate(tokenizer, self.tokenizer, options)
        self._grammar_builder = GrammarBuilder(
            self.tokenizer, engine_info.vocab_size, self._eos_token_ids
        )
        self._max_characters = engine_info.max_model_len * max(map(len, self.tokenizer.get_vocab()))
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        self._special_tokens = {
            token_id: added_token.content
            for token_id, added_token in added_tokens.items()
            if added_token.special
        }
        defaults = engine_info.sampling_defaults if options.use_checkpoint_defaults else {}
        self.sampling_defaults = defaults | options.sampling_defaults
        self._seed_generator = None if options.seed is None else random.Random(options.seed)
        self.decoder = TokenDecoder(self.tokenizer)
        self.get_token_text = functools.lru_cache(1 << 16)(self.decoder.get_token_text)
        self.get_token_bytes = functools.lru_cache(1 << 16)(self.decoder.get_token_bytes)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def decode_with_offsets(self, token_ids: Sequence[int]) -> tuple[str, list[int]]:
        """Return the text and each token's offset. An incomplete last character is omitted."""
        detokenizer, fragments, offsets = IncrementalDetokenizer(self.decoder, (), ()), [], []
        for token_id in token_ids:
            fragments.append(detokenizer.add_token(token_id, is_last=False))
            offsets.append(detokenizer.token_offset)
        return "".join(fragments), offsets

    def compute_token_offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return each token's offset in `text`. Tokens that the tokenizer adds have no width."""
        offsets, previous_end = [], 0
        [encoding] = self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        for start, end in encoding.offsets:
            offsets.append(min(start, previous_end) if end else previous_end)
            previous_end = max(previous_end, end)
        return offsets

    def encode(self, text: str, add_special_tokens: bool, allow_overflow: bool = False) -> Any:
        """Return an `Encoding`. With `allow_overflow`, it may exceed `max_model_len`."""
        tokenizer = self.tokenizer
        if MARKER in text:
            tokenizer = self._template.control_tokens.unescaping_tokenizer

        def encode_prefix(length: int) -> Any:
            raise_if_cancelled()
            # `encode` would hold the GIL.
            return tokenizer.encode_batch_fast(
                [text[:length]], add_special_tokens=add_special_tokens
            )[0]

        if not allow_overflow or len(text) > MAX_TRUNCATED_CHARACTERS:
            # Detect an overlong text from a short prefix, without tokenizing all of it.
            max_model_len = self.engine_info.max_model_len
            length, is_too_long = 8 * max_model_len, len(text) > self._max_characters
            while length < len(text) and not is_too_long:
                is_too_long = len(encode_prefix(length)) > max_model_len + BOUNDARY_TOKENS
                length *= 4
            if is_too_long and allow_overflow:
                limit = MAX_TRUNCATED_CHARACTERS
                raise ApiError(400, f"the text has {len(text)} characters; the limit is {limit}")
            if is_too_long:
                raise ApiError(400, f"the prompt exceeds the context length of {max_model_len}")
        return encode_prefix(len(text))

    def check_token_ids(self, token_ids: Sequence[int]) -> None:
        try:
            check_indices("token id", token_ids, self.engine_info.vocab_size)
        except IndexError as error:
            raise ApiError(400, str(error)) from error

    def tokenize_chat(self, chat: Conversation) -> list[int]:
        return self.encode(
            self._template.render(chat), chat.add_special_tokens, allow_overflow=True
        ).ids

    def build_chat_job(
        self, settings: Settings, chat: Conversation, adapter: int | None
    ) -> GenerationJob:
        text, template = self._template.render(chat), self._template.get_source(chat)
        job = self.build_job(settings, [text], adapter, chat.add_special_tokens)
        supports_reasoning = (
            REASONING_END in template or self.tokenizer.token_to_id(REASONING_END) is not None
        )
        starts_in_reasoning = supports_reasoning and text.rstrip().endswith(REASONING_START)
        parser_config, grammar = self._configure_tools(
            chat, template, settings.structured_outputs, job.request_template.grammar
        )
        start_token_id, end_token_id = map(
            self.tokenizer.token_to_id, (REASONING_START, REASONING_END)
        )
        budget, reasoning_config = settings.thinking_token_budget, None
        if (
            end_token_id is not None
            and start_token_id is not None
            and (grammar or budget is not None)
        ):
            reasoning_config = ReasoningConfig(
                start_token_id, end_token_id, starts_in_reasoning, budget
            )
        elif budget is not None:
            message = "thinking_token_budget requires a model with <think> and </think> tokens"
            raise ApiError(400, message, "thinking_token_budget")
        starts_in_reasoning &= bool(reasoning_config or not grammar)
        parser_config = dataclasses.replace(
            parser_config,
            supports_reasoning=supports_reasoning,
            starts_in_reasoning=starts_in_reasoning,
        )
        request = dataclasses.replace(
            job.request_template, grammar=grammar, reasoning=reasoning_config
        )
        if parser_config.tool_format and chat.tool_choice == "auto":
            request = dataclasses.replace(request, answer_grammar=job.request_template.grammar)
        return dataclasses.replace(
            job,
            request_template=request,
            skipped_token_ids={
                token_id
                for token_id in job.skipped_token_ids
                if self._special_tokens[token_id] not in parser_config.markers
            },
            parser_config=parser_config,
        )

    def _configure_tools(
        self,
        chat: Conversation,
        template: str,
        output_format: StructuredOutputs | None,
        grammar: str | None,
    ) -> tuple[OutputParserConfig, str | None]:
        tool_choice, functions = chat.tool_choice, [tool.function for tool in chat.tools]
        if tool_choice == "none" or (tool_choice == "auto" and not functions):
            return OutputParserConfig(), grammar
        single_call = not chat.parallel_tool_calls
        tool_format = self._template.get_tool_format(template)
        if isinstance(tool_choice, NamedChoice):
            functions = [
                function for function in functions if function.name == tool_choice.function.name
            ]
            single_call = True
        if not functions:
            raise ApiError(400, "tool_choice requires a tool that is not in tools", "tool_choice")
        if tool_choice == "auto" and not tool_format:
            message = (
                "this model has no known format for tool calls; "
                "set tool_choice or --tool-call-parser to select one"
            )
            raise ApiError(400, message, "tools")
        if output_format and (not output_format.schema_text or output_format.whitespace_pattern):
            raise ApiError(
                400,
                "with tools, the output format must be JSON without whitespace_pattern",
                "tools",
            )
        tool_format = tool_format or PLAIN_JSON_FORMAT
        if tool_choice != "auto" or output_format or any(function.strict for function in functions):
            answer_schema = output_format.schema_text if output_format else None
            grammar = self._grammar_builder.build_tool_grammar(
                functions, tool_format, tool_choice != "auto", single_call, answer_schema
            )
        names = {function.name for function in functions}
        config = OutputParserConfig(
            tool_format=tool_format, tool_names=names, single_call=single_call
        )
        return config, grammar

    def build_job(
        self,
        settings: Settings,
        prompts: Sequence[str | list[int]],
        adapter: int | None,
        add_special_tokens: bool = True,
    ) -> GenerationJob:
        if self.engine_info.task != "generate":
            raise ApiError(
                400, f"this model does not generate: its task is {self.engine_info.task}", "model"
            )
        if len(prompts) * settings.n > MAX_CHOICES:
            raise ApiError(400, f"the prompt count times n must be at most {MAX_CHOICES}", "n")
        words = [variant for word in settings.bad_words for variant in (word, " " + word.lstrip())]
        bad_words = {tuple(self.encode(word, False, allow_overflow=True).ids) for word in words}
        bad_words.discard(())
        rule_count = len(settings.logit_bias or ()) + len(settings.allowed_token_ids or ())
        if (rule_count + sum(map(len, bad_words))) * len(prompts) * settings.n > MAX_TOKEN_RULES:
            names = "logit_bias, allowed_token_ids and bad_words"
            raise ApiError(
                400,
                f"the token count of {names} times the choice count "
                f"must be at most {MAX_TOKEN_RULES}",
            )
        stop_token_ids = (
            *settings.stop_token_ids,
            *(() if settings.ignore_eos else self._eos_token_ids),
        )
        prompt_token_ids, should_truncate = [], settings.truncate_prompt_tokens is not None
        seed_params: Json = (
            {"seed": self._seed_generator.getrandbits(47)} if self._seed_generator else {}
        )
        try:
            params = SamplingConfig(
                **self.sampling_defaults | seed_params | settings.get_sampling_params(),
                stop_token_ids=stop_token_ids,
                bad_words=tuple(bad_words),
            )
            max_prompt_length = self.engine_info.max_model_len - (params.max_tokens or 1)
            for prompt in prompts:
                token_ids = (
                    self.encode(prompt, add_special_tokens, should_truncate).ids
                    if isinstance(prompt, str)
                    else prompt
                )
                prompt_token_ids.append(
                    _truncate_prompt(token_ids, settings, max_prompt_length, "left")
                )
                check_request(
                    prompt_token_ids[-1],
                    params,
                    self.engine_info.vocab_size,
                    self.engine_info.max_model_len,
                )
        except (ValueError, IndexError) as error:
            raise ApiError(400, str(error), getattr(error, "param", None)) from error
        if params.prompt_logprobs is not None and (
            sum(map(len, prompt_token_ids)) * settings.n * (1 + params.prompt_logprobs)
            > MAX_PROMPT_LOGPROBS
        ):
            raise ApiError(
                400, f"prompt_logprobs exceeds the limit of {MAX_PROMPT_LOGPROBS} values"
            )
        cache_salt = (settings.cache_salt or "").encode()
        grammar = None
        if output_format := settings.structured_outputs:
            grammar = self._grammar_builder.build_output_grammar(output_format, "the output format")
        request = GenerateRequest(0, [], params, cache_salt, settings.priority, adapter, grammar)
        return GenerationJob(
            prompt_token_ids,
            settings.n,
            request,
            stop_strings=settings.stop,
            include_stop_string=settings.include_stop_str_in_output,
            eos_token_ids=self._eos_token_ids,
            skipped_token_ids=self._special_tokens.keys() if settings.skip_special_tokens else (),
        )


def _truncate_prompt(
    token_ids: list[int], settings: Truncation, max_prompt_length: int, default_side: str
) -> list[int]:
    if (length := settings.truncate_prompt_tokens) is None:
        return token_ids
    length = max(max_prompt_length, 1) if length == -1 else length
    truncate_left = (settings.truncation_side or default_side) == "left"
    return token_ids[max(0, len(token_ids) - length) :] if truncate_left else token_ids[:length]
