"""Convert a stream of tokens to a stream of text, up to a stop string."""

import codecs
import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

CONTEXT_TOKENS = 8  # prompt tokens to decode: one UTF-8 character and the token before it
REPLACEMENT_CHARACTER = "\ufffd"

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE encodes printable bytes as themselves, and the rest as code points from 256 up.
_BYTE_LEVEL_ALPHABET = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}


class TokenDecoder:
    """The bytes that each token adds to a text. A token may hold part of a UTF-8 character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoders strip the first token's leading space, so tokens are decoded after this one.
        self.anchor_ids = tokenizer.encode("a", add_special_tokens=False).ids[-1:]

    def decode_token(
        self, token_id: int, previous_ids: Sequence[int]
    ) -> tuple[bytes, Sequence[int]]:
        """Return the token's bytes after `previous_ids`, and the next call's `previous_ids`."""
        if (
            name := self._tokenizer.id_to_token(token_id)
        ) is None:  # a padding row of the embedding
            return b"", previous_ids
        prefix = self._tokenizer.decode(previous_ids, skip_special_tokens=False)
        text = self._tokenizer.decode([*previous_ids, token_id], skip_special_tokens=False)[
            len(prefix) :
        ]
        if REPLACEMENT_CHARACTER in text:
            if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name):
                return bytes.fromhex(match[1]), self.anchor_ids
            if _BYTE_LEVEL_ALPHABET.keys() >= set(name):
                return bytes(map(_BYTE_LEVEL_ALPHABET.__getitem__, name)), self.anchor_ids
        return text.encode(), [token_id]

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the token's bytes in the middle of a text."""
        return self.decode_token(token_id, self.anchor_ids)[0]

    def get_token_text(self, token_id: int) -> str:
        """Return the token's text, or for part of a character OpenAI's `bytes:` notation."""
        data = self.get_token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class IncrementalDetokenizer:
    def __init__(
        self,
        decoder: TokenDecoder,
        stop_strings: Sequence[str],
        context_token_ids: Sequence[int],
        skipped_token_ids: Collection[int] = (),
        include_stop_string: bool = False,
    ) -> None:
        """The text continues `context_token_ids`. `skipped_token_ids` produce no text."""
        self._decoder, self._stop_strings, self._skipped_token_ids = (
            decoder,
            stop_strings,
            skipped_token_ids,
        )
        self._include_stop_string = include_stop_string
        self._previous_ids: Sequence[int] = ()
        self._partial_character = b""
        self._context_owns_partial = False
        self._character_count = 0  # decoded so far, including the pending text
        self.token_offset = 0  # of the character in which the latest token starts
        for token_id in context_token_ids[-CONTEXT_TOKENS:]:
            self._decode_next(token_id, is_last=False)
        self._character_count = 0
        self._context_owns_partial = bool(self._partial_character)
        self._pending_text = ""  # a possible prefix of a stop string
        self.matched_stop_string: str | None = None  # the stop string that matched

    def _decode_next(self, token_id: int | None, is_last: bool) -> str:
        data = partial = self._partial_character
        if token_id is not None and token_id not in self._skipped_token_ids:
            token_bytes, self._previous_ids = self._decoder.decode_token(
                token_id, self._previous_ids
            )
            data += token_bytes
        text, consumed = codecs.utf_8_decode(data, "replace", is_last)
        self._partial_character = data[consumed:]
        self.token_offset = self._character_count
        if (
            partial
            and text.startswith(REPLACEMENT_CHARACTER)
            and not data.startswith(REPLACEMENT_CHARACTER.encode())
        ):
            if self._context_owns_partial:  # earlier bytes that this token did not complete
                text = text[1:]
            else:
                self.token_offset += 1
        self._context_owns_partial &= not consumed
        self._character_count += len(text)
        return text

    def add_token(self, token_id: int | None, is_last: bool) -> str:
        """Return the text that is now final. With `is_last`, flush the pending text too."""
        text = self._pending_text + self._decode_next(token_id, is_last)
        if matches := [(text.find(stop), stop) for stop in self._stop_strings if stop in text]:
            index, self.matched_stop_string = min(matches)
            return text[
                : index + len(self.matched_stop_string) if self._include_stop_string else index
            ]
        starts = (
            i
            for i in range(len(text))
            if any(stop.startswith(text[i:]) for stop in self._stop_strings)
        )
        final_length = len(text) if is_last else next(starts, len(text))
        self._pending_text = text[final_length:]
        return text[:final_length]
