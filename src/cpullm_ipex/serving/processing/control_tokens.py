"""Keep control tokens in a client's text from reaching the prompt as control tokens.

`escape` inserts a marker into each one, so that the tokenizer's added-token matching misses it.
The chat template renders the marker unchanged, and a normalizer deletes it after that matching.
"""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import Tokenizer

MARKER = "\ufdd0\ufdef\ufdd1"  # Unicode noncharacters, which are reserved for internal use


def _build_trie_pattern(strings: Iterable[str]) -> str:
    """Return a regex that matches where any string does, in time independent of their count."""
    strings = sorted(strings)
    if not strings[0]:
        return ""
    groups = itertools.groupby(strings, lambda string: string[0])
    branches = [
        re.escape(first) + _build_trie_pattern(string[1:] for string in group)
        for first, group in groups
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class ControlTokens:
    """The special tokens, and the other added tokens that `template_text` uses as markup."""

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._texts = {
            token_id: token.content
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if len(token.content) > 1
            and (token.special or (token.content[0] in "<[" and token.content in template_text))
        }
        self._get_pattern = functools.cache(self._build_pattern)

    def _build_pattern(self, allowed: frozenset[str]) -> re.Pattern[str]:
        texts = {*self._texts.values()} - allowed
        return re.compile(f"(?={_build_trie_pattern(texts)})(?s:.)" if texts else "(?!)")

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Return a JSON value with every control token escaped, other than those `allowed`."""
        if isinstance(value, str):
            return self._get_pattern(frozenset(allowed)).sub(rf"\g<0>{MARKER}", value)
        if isinstance(value, list):
            return [self.escape(item, allowed) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key, allowed): self.escape(item, allowed) for key, item in value.items()
            }
        return value

    @staticmethod
    def restore_markers(text: str) -> str:
        """Undo the ASCII escaping of markers by a template's `tojson`."""
        return text.replace(json.dumps(MARKER)[1:-1], MARKER)

    @functools.cached_property
    def unescaping_tokenizer(self) -> Tokenizer:
        """The tokenizer for a text that contains `MARKER`."""
        config = json.loads(self._tokenizer.to_str())
        for token in config["added_tokens"]:
            token["normalized"] &= token["id"] not in self._texts
        delete_marker = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
        normalizers = [delete_marker, *filter(None, [config["normalizer"]])]
        config["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        if config["model"]["type"] == "Unigram":  # its model would match the same pieces again
            for token_id in self._texts.keys() & range(len(config["model"]["vocab"])):
                config["model"]["vocab"][token_id][1] = -1e9
        return Tokenizer.from_str(json.dumps(config))
