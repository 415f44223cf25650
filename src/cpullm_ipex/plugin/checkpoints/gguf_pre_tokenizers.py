"""How each value of `tokenizer.ggml.pre` splits text before byte-level BPE."""

from typing import NamedTuple


class PreTokenizerSpec(NamedTuple):
    patterns: tuple[str, ...]  # applied in order; matches and the text between them are kept
    ignore_merges: bool = False  # a word that is in the vocabulary becomes one token
    add_bos_token: bool = False  # the default of `tokenizer.ggml.add_bos_token`


_CONTRACTION = r"'(?:[sS]|[tT]|[rR][eE]|[vV][eE]|[mM]|[lL][lL]|[dD])"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _DIGIT_GROUP, _DIGIT_TRIPLE = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", "[0-9]{3}"
_NEWLINE = r"[\r\n]"
_GPT2 = rf"'(?:s|t|re|ve|m|ll|d)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# Cased letters, without the ranges that DeepSeek's character class omits.
_DEEPSEEK_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}\u0295&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d"
    r"\ua790-\uab68\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _build_gpt4_pattern(number: str) -> str:
    return rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|{number}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"


def _build_cased_pattern(word_suffix: str, number: str) -> str:
    """Build a pattern that also splits at case changes. llama.cpp considers only ASCII case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{upper}*{lower}+", f"{upper}+{lower}*")
    alternatives = [f"{_WORD_PREFIX}{word}{word_suffix}" for word in words]
    return "|".join([*alternatives, number, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE])


_LLAMA3 = _build_gpt4_pattern(_DIGIT_GROUP)
_SPECS_BY_NAMES = {
    ("default",): PreTokenizerSpec((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, _DIGIT_TRIPLE)),
    ("falcon",): PreTokenizerSpec((r"[\p{P}$+<=>^~|`]+", _GPT2, _DIGIT_TRIPLE)),
    (
        *("gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "a.x-4.0", "mellum", "trillion"),
        *("exaone4", "granite-docling"),
    ): PreTokenizerSpec((_GPT2,)),
    (
        *("starcoder", "refact", "command-r", "smollm", "codeshell", "exaone", "minerva-7b"),
        "mellum2",
    ): PreTokenizerSpec((_DIGIT, _GPT2)),
    ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2"): (
        PreTokenizerSpec((_LLAMA3,), ignore_merges=True, add_bos_token=True)
    ),
    ("dbrx", "smaug-bpe"): PreTokenizerSpec((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan"): PreTokenizerSpec(
        (_build_gpt4_pattern(_DIGIT),)
    ),
    ("qwen35",): PreTokenizerSpec(
        (
            rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+|{_DIGIT}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",
        )
    ),
    ("tekken", "pixtral"): PreTokenizerSpec(
        (_build_cased_pattern("", _DIGIT),), ignore_merges=True, add_bos_token=True
    ),
    ("gpt-4o", "llama4", "kanana2"): PreTokenizerSpec(
        (_build_cased_pattern(f"(?:{_CONTRACTION})?", _DIGIT_GROUP),)
    ),
    ("deepseek-llm",): PreTokenizerSpec(
        (
            _NEWLINE,
            rf"\s?{_DEEPSEEK_LETTER}+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            _DIGITS,
        )
    ),
    ("deepseek-coder",): PreTokenizerSpec(
        (_NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
    ),
    ("deepseek-v3", "hunyuan-dense"): PreTokenizerSpec(
        (
            _DIGIT_GROUP,
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE}",
        )
    ),
    ("seed-coder",): PreTokenizerSpec(
        (rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|{_DIGIT}|{_SYMBOLS}|{_WHITESPACE}",)
    ),
}
PRE_TOKENIZERS = {name: spec for names, spec in _SPECS_BY_NAMES.items() for name in names}
