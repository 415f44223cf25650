"""Tokenize and truncate the inputs of an embedding or rerank model.

The tokenizer's own truncation builds every combination of a pair's overflowing windows, which is
quadratic. So each text is tokenized alone, and the special tokens are added here.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer


class Segment(NamedTuple):
    """A special token, or the position of one of the input's texts."""

    text_index: int | None
    token_id: int | None
    type_id: int


class InputLayout:
    """How the tokenizer arranges one text, or a pair, among special tokens."""

    def __init__(self, tokenizer: Tokenizer, text_count: int, add_special_tokens: bool) -> None:
        pair = "a" if text_count == 2 else None
        sample = tokenizer.encode("a", pair, add_special_tokens=add_special_tokens)
        text_length = len(tokenizer.encode("a", add_special_tokens=False))
        text_positions = itertools.count()
        self._segments = []
        for token_id, type_id, is_special in zip(
            sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True
        ):
            if is_special:
                self._segments.append(Segment(None, token_id, type_id))
            elif (position := next(text_positions)) % text_length == 0:
                self._segments.append(Segment(position // text_length, None, type_id))
        token_ids = [segment.token_id for segment in self._segments]
        self.special_token_count = len(token_ids) - text_count
        self.prefix = token_ids[: token_ids.index(None)]
        self.suffix = token_ids[len(token_ids) - token_ids[::-1].index(None) :]

    def strip_special_tokens(self, token_ids: list[int]) -> list[int] | None:
        """Return `token_ids` without the special prefix and suffix, or None if it lacks them."""
        start, stop = len(self.prefix), len(token_ids) - len(self.suffix)
        if start > stop or (token_ids[:start], token_ids[stop:]) != (self.prefix, self.suffix):
            return None
        return token_ids[start:stop]

    def assemble(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Return the token ids and the token type ids."""
        token_ids: list[int] = []
        type_ids: list[int] = []
        for text_index, token_id, type_id in self._segments:
            part = [token_id or 0] if text_index is None else texts[text_index]
            token_ids += part
            type_ids += [type_id] * len(part)
        return token_ids, type_ids


def truncate_longest_first(
    texts: Sequence[list[int]], max_total: int, side: str
) -> list[list[int]]:
    """Truncate one text or a pair to `max_total` tokens, as the `longest_first` strategy does."""
    lengths = list(map(len, texts))
    order = sorted(range(len(texts)), key=lengths.__getitem__)
    for remaining_count, index in zip(range(len(texts), 0, -1), order, strict=True):
        lengths[index] = min(lengths[index], max_total // remaining_count)
        max_total -= lengths[index]
    return [
        text[len(text) - length :] if side == "left" else text[:length]
        for text, length in zip(texts, lengths, strict=True)
    ]
