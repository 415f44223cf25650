"""GGUF tokenizers, compared with a real tokenizer.json and a reference SentencePiece encoder."""

# ruff: noqa: RUF001  (token texts contain fullwidth characters)

import itertools
import json
import random

import llguidance
import pytest
import transformers
from gguf import TokenType
from gguf_files import BYTE_TOKENS, build_bpe_metadata, write_metadata
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SMALL_MODEL_NAME
from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel
from transformers.utils import cached_file

from cpullm_ipex.options import EngineOptions
from cpullm_ipex.plugin.checkpoints.gguf_pre_tokenizers import PRE_TOKENIZERS
from cpullm_ipex.serving.errors import EngineError
from cpullm_ipex.serving.processing.tokenizer import load_tokenizer

ADDED_TOKENS = {
    "<｜User｜>": TokenType.CONTROL,
    "<｜end▁of▁sentence｜>": TokenType.CONTROL,
    "<é>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "«a.b»": TokenType.USER_DEFINED,
}


def build_piece_scores():
    pieces = [
        "".join(characters)
        for size in (2, 3, 4)
        for characters in itertools.product("▁ab", repeat=size)
    ]
    pieces = [piece for piece in pieces if piece.strip("▁")]
    pieces = [*random.Random(0).sample(pieces, 70), *"▁abé"]
    # As in Llama 2, all runs of spaces share the lowest score.
    space_scores = {"▁" * size: -1e9 for size in range(2, 7)}
    return {piece: -float(rank) for rank, piece in enumerate(pieces)} | space_scores


PIECE_SCORES = build_piece_scores()


def build_sentencepiece_metadata(**overrides):
    types = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    types |= ADDED_TOKENS | dict.fromkeys(PIECE_SCORES, TokenType.NORMAL)
    values = {"model": "llama", "tokens": list(types), "token_type": list(map(int, types.values()))}
    values |= {"scores": [PIECE_SCORES.get(text, 0.0) for text in types]} | overrides
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def encode_sentencepiece_reference(text):
    """Merge the adjacent pair with the highest score, leftmost first, until none is a piece."""
    symbols = list(text.replace(" ", "▁"))
    while candidates := [
        (-PIECE_SCORES[left + right], index)
        for index, (left, right) in enumerate(itertools.pairwise(symbols))
        if left + right in PIECE_SCORES
    ]:
        _, index = min(candidates)
        symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
    return [
        piece
        for symbol in symbols
        for piece in (
            [symbol] if symbol in PIECE_SCORES else map("<0x{:02X}>".format, symbol.encode())
        )
    ]


def load_from_metadata(directory, metadata):
    return load_tokenizer(EngineOptions(write_metadata(directory / "model.gguf", metadata)))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load_from_metadata(tmp_path_factory.mktemp("spm"), build_sentencepiece_metadata())


@pytest.fixture(params=["bpe", "sentencepiece"])
def metadata(request):
    """Both tokenizer models, configured to add nothing to the text."""
    if request.param == "bpe":
        return build_bpe_metadata(ADDED_TOKENS, bos_token_id=256, eos_token_id=257)
    return build_sentencepiece_metadata(add_space_prefix=False, add_bos_token=False)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"aabb é\n中", "  ", " " * 7]), min_size=1).map("".join))
def test_sentencepiece_matches_reference_and_round_trips(sentencepiece, text):
    token_ids = sentencepiece.encode(text)
    expected = ["<s>", *encode_sentencepiece_reference(" " + text)]
    assert sentencepiece.convert_ids_to_tokens(token_ids) == expected
    assert sentencepiece.decode(token_ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("overrides", "first", "second"),
    [
        ({}, " ab", " ba"),
        ({"add_space_prefix": False}, "ab", "ba"),
        ({"metaspace.prepend_scheme": "first"}, " ab", "ba"),
    ],
)
def test_sentencepiece_space_prefix_follows_metadata(overrides, first, second, tmp_path):
    tokenizer = load_from_metadata(tmp_path, build_sentencepiece_metadata(**overrides))
    first_pieces, second_pieces = map(encode_sentencepiece_reference, (first, second))
    assert tokenizer.tokenize("ab</s>ba") == [*first_pieces, "</s>", *second_pieces]


def test_phi3_added_tokens_consume_trailing_whitespace(tmp_path):
    metadata = build_sentencepiece_metadata(add_space_prefix=False) | {"general.name": "Phi-3"}
    tokenizer = load_from_metadata(tmp_path, metadata)
    token_ids = tokenizer.encode("</s>\na<s>\n", add_special_tokens=False)
    assert tokenizer.convert_ids_to_tokens(token_ids) == ["</s>", "a", "<s>", "<0x0A>"]


def test_bpe_matches_original_tokenizer(tmp_path):
    original = Tokenizer.from_file(cached_file(SMALL_MODEL_NAME, "tokenizer.json"))
    tokens = [original.id_to_token(index) for index in range(original.get_vocab_size())]
    added = original.get_added_tokens_decoder()
    metadata = build_bpe_metadata(pre="smollm", tokens=tokens) | {
        "tokenizer.ggml.merges": list(
            map(" ".join, json.loads(original.to_str())["model"]["merges"])
        ),
        "tokenizer.ggml.token_type": [3 if index in added else 1 for index in range(len(tokens))],
    }
    tokenizer, generator = load_from_metadata(tmp_path, metadata), random.Random(0)
    fragments = [*" \n\t.!1é中😀", "  ", "'s", "'LL", "Hello", " world", "2048", "<|im_end|>"]
    for _ in range(300):
        text = "".join(generator.choices(fragments, k=12))
        assert (token_ids := tokenizer.encode(text)) == original.encode(text).ids
        assert tokenizer.decode(token_ids) == text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", "myVar|'|S| |123|45|  |(|x|)|\n| 中文"),
        ("gpt-2", "myVar|'|S| 12345| | (|x|)|\n| 中文"),
        ("starcoder", "myVar|'|S| |1|2|3|4|5| | (|x|)|\n| 中文"),
        ("llama-bpe", "myVar|'S| |123|45| | (|x|)\n| 中文"),
        ("qwen2", "myVar|'S| |1|2|3|4|5| | (|x|)\n| 中文"),
        ("tekken", "my|Var|'S| |1|2|3|4|5| | (|x|)\n| 中文"),
        ("gpt-4o", "my|Var'S| |123|45| | (|x|)\n| 中文"),
        ("deepseek-coder", "myVar|'|S| |1|2|3|4|5| | (|x|)|\n| |中文"),
        ("deepseek-v3", "myVar|'S| |123|45| | (|x|)\n| |中文"),
    ],
)
def test_pre_tokenizer_splits_words(name, expected, tmp_path):
    tokenizer = load_from_metadata(tmp_path, build_bpe_metadata(pre=name, add_bos_token=False))
    words = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(expected.replace("|", ""))
    assert "|".join(ByteLevel().decode([word]) for word, _ in words) == expected


def test_pre_tokenizers_all_round_trip(tmp_path):
    text = " It's  12345 e\u0301Ж中文。\r\n\t😀 ?! "
    for name in PRE_TOKENIZERS:
        tokenizer = load_from_metadata(tmp_path, build_bpe_metadata(pre=name, add_bos_token=False))
        assert tokenizer.decode(tokenizer.encode(text)) == text, name


@pytest.mark.parametrize(("name", "expected"), [("llama-bpe", ["<s>", "xyz"]), ("dbrx", [*"xyz"])])
def test_llama3_adds_bos_and_ignores_merges(name, expected, tmp_path):
    tokens = {"<s>": TokenType.CONTROL, "xyz": TokenType.NORMAL}
    tokenizer = load_from_metadata(tmp_path, build_bpe_metadata(tokens, pre=name, bos_token_id=256))
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("xyz")) == expected


def test_added_tokens_keep_id_type_and_text(metadata, tmp_path):
    tokenizer, tokens = load_from_metadata(tmp_path, metadata), metadata["tokenizer.ggml.tokens"]
    assert len(tokenizer) == len(tokens)
    for text, token_type in ADDED_TOKENS.items():
        token_ids = tokenizer.encode(f"a{text}b")
        assert token_ids == [tokens.index(token) for token in ("a", text, "b")]
        assert tokenizer.decode(token_ids) == f"a{text}b"
        expected = "ab" if token_type == TokenType.CONTROL else f"a{text}b"
        assert tokenizer.decode(token_ids, skip_special_tokens=True) == expected


def test_token_types_are_corrected_only_for_known_texts(tmp_path):
    tokens = dict.fromkeys(["<|im_end|>", "<fim_prefix>"], TokenType.NORMAL)
    metadata = build_bpe_metadata(tokens, bos_token_id=BYTE_TOKENS.index("a"))
    tokenizer = load_from_metadata(tmp_path, metadata)
    assert tokenizer.bos_token == "a"
    assert tokenizer.tokenize("ab<|im_end|><fim_prefix>") == ["ab", *tokens]


@pytest.mark.parametrize(("add_bos", "add_eos"), [(False, True), (True, False), (True, True)])
def test_bos_and_eos_follow_metadata(add_bos, add_eos, metadata, tmp_path):
    metadata |= {"tokenizer.ggml.add_bos_token": add_bos, "tokenizer.ggml.add_eos_token": add_eos}
    metadata |= {"tokenizer.ggml.bos_token_id": 258, "tokenizer.ggml.eos_token_id": 259}
    expected = [258] * add_bos + [metadata["tokenizer.ggml.tokens"].index("a")] + [259] * add_eos
    assert load_from_metadata(tmp_path, metadata).encode("a") == expected


def test_chat_templates_are_loaded_by_name(tmp_path):
    tokenizer = load_from_metadata(
        tmp_path,
        build_sentencepiece_metadata()
        | {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"}
        | {"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"},
    )
    messages = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "<s>hi</s>"
    assert tokenizer.apply_chat_template(messages, [{"name": "f"}], tokenize=False) == "f"


@pytest.mark.parametrize(
    "metadata",
    [
        build_bpe_metadata(ADDED_TOKENS, eos_token_id=257),
        build_sentencepiece_metadata(),
        build_sentencepiece_metadata(**{"metaspace.prepend_scheme": "first"}),
    ],
)
def test_llguidance_accepts_tokenizer(metadata, tmp_path):
    tokenizer, text = load_from_metadata(tmp_path, metadata), "ab  é中\n"
    serialized = tokenizer.backend_tokenizer.to_str()
    vocabulary = llguidance.LLTokenizer(serialized, eos_token=tokenizer.eos_token_id)
    assert vocabulary.decode_str(vocabulary.tokenize_str(text)) == text
    assert vocabulary.is_special_token(tokenizer.convert_tokens_to_ids("<｜User｜>"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_saved_tokenizer_reloads_unchanged(model_type, metadata, tmp_path):
    metadata["tokenizer.ggml.add_bos_token"] = True
    tokenizer, text = load_from_metadata(tmp_path, metadata), " ab  12e\u0301<｜User｜><think>ba"
    tokenizer.save_pretrained(tmp_path / "saved")
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "saved")
    reloaded = load_tokenizer(EngineOptions(str(tmp_path / "saved")))
    assert reloaded.encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pre": "unknown-name"}, "tokenizer.ggml.pre='unknown-name'"),
        ({"model": "bert"}, "tokenizer.ggml.model='bert'"),
        ({"model": None}, "no tokenizer.ggml.model"),
        ({"tokens": ["a", "a"]}, "duplicate 'a'"),
        ({"token_type": [1]}, "1 values in tokenizer.ggml.token_type"),
        ({"add_bos_token": True, "bos_token_id": 999}, "no valid tokenizer.ggml.bos_token_id"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme='first'"),
    ],
)
def test_unsupported_metadata_is_rejected_by_name(overrides, message, tmp_path):
    with pytest.raises(EngineError, match=message):
        load_from_metadata(tmp_path, build_bpe_metadata(**overrides))
