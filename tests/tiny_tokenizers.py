"""Small tokenizers of each type that language models use, trained on a fixed text."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = ["It is late, and the late train is later: café 日本語 translate plate."] * 4


def _train_tokenizer(tokenizer, trainer):
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


@functools.cache
def build_byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=285, initial_alphabet=alphabet, show_progress=False)
    return _train_tokenizer(tokenizer, trainer)


@functools.cache
def build_sentencepiece():
    """Mimic Llama 2's tokenizer: a leading metaspace that decoding strips, and byte fallback."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    _train_tokenizer(
        tokenizer, trainers.BpeTrainer(special_tokens=byte_tokens, show_progress=False)
    )
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


@functools.cache
def build_unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    options = {"special_tokens": ["<unk>", "</s>"], "initial_alphabet": list("</s>")}
    return _train_tokenizer(
        tokenizer, trainers.UnigramTrainer(unk_token="<unk>", show_progress=False, **options)
    )


@functools.cache
def build_word_suffix():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    return _train_tokenizer(
        tokenizer, trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    )
