"""Build a tokenizer from GGUF metadata that produces the same token ids as llama.cpp."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import TokenizersBackend

from .gguf_header import GgufError, GgufHeader
from .gguf_pre_tokenizers import PRE_TOKENIZERS
from .gguf_special_tokens import SpecialTokens, TokenType

METASPACE = "▁"
ESCAPED_METASPACE = "\ufdd0"  # a Unicode noncharacter, used only between two decoder stages
PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
FROM_GGUF_KEY = "from_gguf"  # in `init_kwargs`, which `save_pretrained` stores
TOKEN_ATTRIBUTES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


def build_tokenizer(header: GgufHeader) -> Any:
    """Return a transformers tokenizer with the file's special tokens and chat templates."""
    builders = {"llama": _build_sentencepiece_backend, "gpt2": _build_byte_level_backend}
    build_backend = builders.get(header.get_required("tokenizer.ggml.model"))
    if build_backend is None:
        reason = f"supported values are {', '.join(builders)}"
        raise header.build_value_error("tokenizer.ggml.model", reason)
    tokens = [
        text or f"[EMPTY_{index}]"
        for index, text in enumerate(header.get_required("tokenizer.ggml.tokens"))
    ]
    vocabulary = {text: index for index, text in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        duplicate = next(text for index, text in enumerate(tokens) if vocabulary[text] != index)
        raise GgufError(f"{header.path} has the duplicate {duplicate!r} in tokenizer.ggml.tokens")

    special_tokens = SpecialTokens(header)
    added_tokens = _build_added_tokens(header, tokens, special_tokens)
    backend, add_bos_default = build_backend(header, vocabulary, added_tokens)
    backend.add_tokens(added_tokens)
    backend.post_processor = _build_post_processor(header, tokens, special_tokens, add_bos_default)
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        chat_template=_get_chat_templates(header),
        clean_up_tokenization_spaces=False,
    )
    tokenizer.init_kwargs[FROM_GGUF_KEY] = True
    # As constructor arguments these would become added tokens, even if their type is NORMAL.
    for role, attribute in TOKEN_ATTRIBUTES.items():
        if (token_id := special_tokens.get_token_id(role)) is not None:
            setattr(tokenizer, f"{attribute}_token", tokens[token_id])
    return tokenizer


def _get_token_array(header: GgufHeader, key: str, token_count: int, default: Any) -> list[Any]:
    values = header.metadata.get(key, [default] * token_count)
    if len(values) < token_count:
        raise GgufError(f"{header.path} has {len(values)} values in {key} for {token_count} tokens")
    return values[:token_count]


def _build_added_tokens(
    header: GgufHeader, tokens: list[str], special_tokens: SpecialTokens
) -> list[AddedToken]:
    types = _get_token_array(header, "tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    for token_id in special_tokens.get_control_token_ids():
        types[token_id] = TokenType.CONTROL
    # Phi-3's added tokens consume trailing whitespace. GGUF has no key for that.
    is_phi3 = bool(re.search("phi-?3", header.metadata.get("general.name", ""), re.IGNORECASE))
    added_types = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    return [
        AddedToken(
            text,
            special=token_type != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, token_type in zip(tokens, types, strict=True)
        if token_type in added_types
    ]


def _build_sentencepiece_backend(
    header: GgufHeader, vocabulary: dict[str, int], added_tokens: list[AddedToken]
) -> tuple[Tokenizer, bool]:
    """Return the tokenizer and the default of `tokenizer.ggml.add_bos_token`."""
    scores = _get_token_array(header, "tokenizer.ggml.scores", len(vocabulary), 0.0)
    special_texts = {token.content for token in added_tokens if token.special}
    # SentencePiece merges the pair whose concatenation has the highest score, and the leftmost on
    # a tie. BPE ranks cannot tie: preferring the longer left side extends the leftmost merge.
    ranked_merges = sorted(
        (-scores[token_id], -split, text[:split], text[split:])
        for text, token_id in vocabulary.items()
        if text not in special_texts
        for split in range(1, len(text))
        if text[:split] in vocabulary and text[split:] in vocabulary
    )
    merges = [(left, right) for _, _, left, right in ranked_merges]
    unknown_id = SpecialTokens(header).get_token_id("unknown")
    unknown_token = next((text for text, index in vocabulary.items() if index == unknown_id), None)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown_token, byte_fallback=True))

    add_space_prefix = header.metadata.get("tokenizer.ggml.add_space_prefix", True)
    normalizer_stages: list[Any] = [normalizers.Replace(" ", METASPACE)]
    if add_space_prefix and header.metadata.get(PREPEND_SCHEME_KEY) == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(METASPACE, "first", split=False)
    elif add_space_prefix:  # at the start of the text and after each added token
        normalizer_stages.insert(0, normalizers.Prepend(METASPACE))
    backend.normalizer = normalizers.Sequence(normalizer_stages)
    backend.decoder = decoders.Sequence(
        [
            *_build_escapes(added_tokens, lambda text: text.replace(METASPACE, ESCAPED_METASPACE)),
            decoders.Replace(METASPACE, " "),
            decoders.Replace(ESCAPED_METASPACE, METASPACE),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *([decoders.Strip(" ", left=1)] if add_space_prefix else []),
        ]
    )
    return backend, True


def _build_byte_level_backend(
    header: GgufHeader, vocabulary: dict[str, int], added_tokens: list[AddedToken]
) -> tuple[Tokenizer, bool]:
    """Return the tokenizer and the default of `tokenizer.ggml.add_bos_token`."""
    spec = PRE_TOKENIZERS.get(header.metadata.get("tokenizer.ggml.pre") or "default")
    if spec is None:
        reason = f"supported values are {', '.join(sorted(PRE_TOKENIZERS))}"
        raise header.build_value_error("tokenizer.ggml.pre", reason)
    if header.metadata.get(PREPEND_SCHEME_KEY, "never") != "never":
        raise header.build_value_error(PREPEND_SCHEME_KEY, "byte-level BPE requires 'never'")
    # The first occurrence of a merge defines its rank.
    pairs = (
        merge.partition(" ")
        for merge in dict.fromkeys(header.get_required("tokenizer.ggml.merges"))
    )
    merges = [
        (left, right)
        for left, _, right in pairs
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=spec.ignore_merges))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in spec.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])

    # The decoder maps a token to bytes only if all its characters are in the byte alphabet.
    alphabet = set(byte_level.alphabet())
    escapes = _build_escapes(
        (token for token in added_tokens if alphabet.issuperset(token.content)),
        lambda text: byte_level.pre_tokenize_str(text)[0][0],
    )
    decoder = decoders.ByteLevel()
    backend.decoder = decoders.Sequence([*escapes, decoder]) if escapes else decoder
    return backend, spec.add_bos_token


def _build_escapes(added_tokens: Iterable[AddedToken], escape: Callable[[str], str]) -> list[Any]:
    """Build decoder stages that protect added tokens, which are literal text, from later stages."""
    return [
        decoders.Replace(Regex(rf"\A{re.escape(token.content)}\z"), escaped)
        for token in added_tokens
        if (escaped := escape(token.content)) != token.content
    ]


def _build_post_processor(
    header: GgufHeader, tokens: list[str], special_tokens: SpecialTokens, add_bos_default: bool
) -> TemplateProcessing:
    definitions = {}
    for role, default in (("bos", add_bos_default), ("eos", False)):
        if header.metadata.get(f"tokenizer.ggml.add_{role}_token", default):
            if (token_id := special_tokens.get_token_id(role)) is None:
                raise GgufError(f"{header.path} has no valid tokenizer.ggml.{role}_token_id")
            definitions[role] = {"id": role, "ids": [token_id], "tokens": [tokens[token_id]]}
    first, second = (
        [piece for piece in ("bos", sequence, "eos") if piece == sequence or piece in definitions]
        for sequence in ("$A", "$B")
    )
    return TemplateProcessing(first, first + second, list(definitions.values()))


def _get_chat_templates(header: GgufHeader) -> str | dict[str, str] | None:
    default, prefix = header.metadata.get(CHAT_TEMPLATE_KEY), f"{CHAT_TEMPLATE_KEY}."
    named_templates = {
        key.removeprefix(prefix): template
        for key, template in header.metadata.items()
        if key.startswith(prefix)
    }
    if not named_templates:
        return default
    return named_templates | ({"default": default} if default else {})
