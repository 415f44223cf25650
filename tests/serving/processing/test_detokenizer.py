"""The incremental detokenizer, compared with the tokenizer's decoding of the whole sequence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import build_byte_level, build_sentencepiece, build_unigram, build_word_suffix

from cpullm_ipex.serving.processing.detokenizer import IncrementalDetokenizer, TokenDecoder

TEXTS = st.lists(st.sampled_from([*"ab é日🙂\ufffd\n", " late", "late"]), max_size=16).map("".join)
BYTE_TOKENIZERS = st.sampled_from([build_byte_level, build_sentencepiece])
TOKENIZERS = BYTE_TOKENIZERS | st.sampled_from([build_unigram, build_word_suffix])


def stream_text(tokenizer, tokens, stop_strings=(), context=()):
    """Return the text and each token's offset."""
    detokenizer, text, offsets = (
        IncrementalDetokenizer(TokenDecoder(tokenizer), stop_strings, context),
        "",
        [],
    )
    for count, token in enumerate(tokens, 1):
        text += detokenizer.add_token(token, is_last=count == len(tokens))
        offsets.append(detokenizer.token_offset)
        if detokenizer.matched_stop_string:
            break
    return text, offsets


@settings(max_examples=400)
@given(build=TOKENIZERS, text=TEXTS, stop=st.text("ab é日🙂", min_size=1, max_size=3))
def test_stream_equals_whole_text_up_to_stop(build, text, stop):
    tokens = build().encode(text).ids
    expected = build().decode(tokens, skip_special_tokens=False).partition(stop)[0]
    assert stream_text(build(), tokens, [stop])[0] == expected


@settings(max_examples=300)
@given(tokens=st.lists(st.integers(0, 300), max_size=12))
def test_stream_replaces_invalid_utf8_as_tokenizer_does(tokens):
    tokenizer = build_byte_level()
    assert stream_text(tokenizer, tokens)[0] == tokenizer.decode(tokens)


@settings(max_examples=400)
@given(build=BYTE_TOKENIZERS, text=TEXTS, split=st.integers(1, 20))
def test_continuation_starts_at_first_character_that_prompt_leaves_incomplete(build, text, split):
    encoding = build().encode(text)
    if split < len(encoding):
        actual, _ = stream_text(build(), encoding.ids[split:], context=encoding.ids[:split])
        assert actual == text[encoding.offsets[split][0] :]


@settings(max_examples=300)
@given(build=BYTE_TOKENIZERS, text=TEXTS)
def test_offsets_equal_encoding_offsets(build, text):
    encoding = build().encode(text)
    assert stream_text(build(), encoding.ids)[1] == [start for start, _ in encoding.offsets]


@pytest.mark.parametrize("build", [build_byte_level, build_sentencepiece])
@pytest.mark.parametrize(("prompt", "drop_count"), [("secret caf\ufffd", 0), ("secret 🙂", 1)])
def test_prompt_is_not_repeated_and_cannot_trigger_stop(build, prompt, drop_count):
    context = build().encode(prompt).ids
    tokens = build().encode("a late").ids[-1:]
    actual, _ = stream_text(build(), tokens, ["secret", "\ufffd"], context[: -drop_count or None])
    assert actual == " late"


@pytest.mark.parametrize(
    ("fragments", "expected"), [(["ok E", "ND", "!x"], "ok "), (["ok E"], "ok E")]
)
def test_stop_string_matches_across_tokens(fragments, expected):
    tokenizer = build_byte_level()
    tokens = [token for fragment in fragments for token in tokenizer.encode(fragment).ids]
    assert stream_text(tokenizer, tokens, ["END!", "never"])[0] == expected


def test_token_text_keeps_leading_space_and_distinguishes_bytes():
    tokenizer = build_sentencepiece()
    tokens = map(tokenizer.token_to_id, ["▁late", "late", "<0xC3>", "<0xA9>"])
    actual = list(map(TokenDecoder(tokenizer).get_token_text, tokens))
    assert actual == [" late", "late", r"bytes:\xc3", r"bytes:\xa9"]
