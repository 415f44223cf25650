"""Token types, special token ids and stop tokens of a GGUF file, by llama.cpp's rules."""

# ruff: noqa: RUF001  (token texts contain fullwidth characters)

from enum import IntEnum

from .gguf_header import GgufHeader


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Converters often omit these tokens' ids or mislabel their types, so they are matched by text.
STOP_TEXTS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
}
# Fill-in-the-middle tokens, matched by text if the metadata has no id for the role.
ROLE_TEXTS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>"),
        *("<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>"),
        *("<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>"),
        *("<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


class SpecialTokens:
    """A file without a vocabulary is accepted: only the ids in its metadata then apply."""

    def __init__(self, header: GgufHeader) -> None:
        self._metadata = header.metadata
        tokens = header.metadata.get("tokenizer.ggml.tokens", [])
        self._token_count = len(tokens)
        texts = STOP_TEXTS.union(*ROLE_TEXTS.values())
        self._ids_by_text = {text: index for index, text in enumerate(tokens) if text in texts}

    def get_token_id(self, role: str) -> int | None:
        """Return `tokenizer.ggml.<role>_token_id`, or its default if absent or out of range."""
        token_id = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        if token_id is not None and (not self._token_count or 0 <= token_id < self._token_count):
            return token_id
        if role in ROLE_TEXTS:
            matches = (self._ids_by_text.get(text) for text in ROLE_TEXTS[role])
            return next((match for match in matches if match is not None), None)
        is_sentencepiece = self._metadata.get("tokenizer.ggml.model") == "llama"
        return SENTENCEPIECE_DEFAULT_IDS.get(role) if is_sentencepiece else None

    def get_stop_token_ids(self) -> list[int]:
        """Return the ids that end generation, with the EOS token first."""
        token_ids = dict.fromkeys([*map(self.get_token_id, STOP_ROLES), *self._match_stop_texts()])
        return [token_id for token_id in token_ids if token_id is not None]

    def get_control_token_ids(self) -> set[int]:
        """Return the ids that are control tokens regardless of `tokenizer.ggml.token_type`."""
        role_ids = {
            self.get_token_id(role)
            for role in ROLE_TEXTS
            if f"tokenizer.ggml.{role}_token_id" not in self._metadata
        }
        return {
            *self._match_stop_texts(),
            *(token_id for token_id in role_ids if token_id is not None),
        }

    def _match_stop_texts(self) -> list[int]:
        texts = STOP_TEXTS & self._ids_by_text.keys()
        if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
            texts.discard("<|end|>")  # in the Harmony format it separates messages within a turn
        return sorted(self._ids_by_text[text] for text in texts)
