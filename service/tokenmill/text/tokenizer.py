"""A model folder's tokenizer, without the seconds and memory that transformers' loader costs."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers
from llguidance import LLTokenizer

# `decode` holds the GIL, for under a millisecond up to here. `decode_batch` releases it, but costs more.
_SHORT_DECODE = 1000


class Tokenizer:
    def __init__(self, path: Path, end_tokens: Sequence[int] = ()) -> None:
        self.backend = tokenizers.Tokenizer.from_file(str(path))
        vocabulary = self.backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.end_tokens = [token for token in end_tokens if token < self.size]
        self.longest_token: int = max(map(len, vocabulary))  # No token covers more characters of text.
        self.added: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special: dict[int, str] = {
            id: token.content for id, token in self.added.items() if token.special
        }

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) > _SHORT_DECODE:
            return str(self.backend.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def name_of(self, id: int) -> str:
        """As the vocabulary spells it."""
        return self.backend.id_to_token(id) or ""

    def bytes_of(self, id: int) -> bytes:
        """A token may hold only part of a character."""
        if id in self.special:
            return self.special[id].encode()
        # llguidance starts its special tokens with 0xFF, so it decodes the token for that byte to nothing.
        return self.byte_level.decode_bytes([id]) or b"\xff"

    def label_of(self, id: int) -> str:
        """A token's text or, in OpenAI's spelling, its bytes."""
        raw = self.bytes_of(id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def characters_in(self, id: int) -> int:
        """How many characters start in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(id))

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        return bool(self.backend.get_vocab() == other.backend.get_vocab())

    def to_json(self) -> str:
        """What `byte_level` is built from, for a process that builds its own."""
        serialized: str = self.backend.to_str()
        return serialized

    @cached_property
    def byte_level(self) -> LLTokenizer:
        """The vocabulary as grammars see it. The first use takes most of a second."""
        return LLTokenizer(self.to_json(), n_vocab=self.size, eos_token=self.end_tokens or None)
