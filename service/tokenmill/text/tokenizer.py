"""A model folder's tokenizer, without the seconds and memory that transformers' loader costs."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(path))
        vocabulary = self._backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))  # In characters, at most.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of all but the special tokens."""
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text
