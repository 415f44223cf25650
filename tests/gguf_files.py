"""Helpers that write GGUF metadata with the gguf package."""

import gguf
from tokenizers.pre_tokenizers import ByteLevel

BYTE_TOKENS = sorted(ByteLevel.alphabet())


def add_metadata(writer, metadata):
    """A value of None removes the key."""
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            is_unsigned = type(value) is int and value >= 0
            value_type = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_unsigned else value_type
            )


def write_metadata(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    add_metadata(writer, metadata)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return str(path)


def build_bpe_metadata(added_tokens=None, merges=("a b",), **overrides):
    """Tokens are the 256 bytes, then `added_tokens` (text -> type), then the merge results."""
    types = dict.fromkeys(BYTE_TOKENS, gguf.TokenType.NORMAL) | (added_tokens or {})
    types |= {merge.replace(" ", ""): gguf.TokenType.NORMAL for merge in merges}
    values = {"model": "gpt2", "pre": "gpt-2", "tokens": list(types), "merges": list(merges)}
    values |= {"token_type": list(map(int, types.values()))} | overrides
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
