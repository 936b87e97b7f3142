"""Marks the control tokens that a chat template writes, so that they differ from a client's look-alikes.

A mark is a lone surrogate in place of the token's first character. Chats that hold a lone surrogate are
refused, so no client can type a mark. A mark travels with its token through whatever the template does to
the string, and changes no length.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_FIRST_MARK = 0xD800
MOST_MARKS = 2048  # There are no more surrogates.
_MARK = re.compile("([\ud800-\udfff])")


class OwnToken(NamedTuple):
    start: int
    content: str


@dataclass(frozen=True)
class ChatText:
    """A rendered chat. Everything outside `own` is text, even if it spells a control token."""

    text: str
    own: list[OwnToken]


@dataclass(frozen=True)
class Marks:
    tokens: tuple[str, ...] = ()  # The control tokens that the template may write.
    reply_tokens: tuple[str, ...] = ()  # Those of them that also count in an assistant's message.
    built: tuple[str, ...] = ()  # Put together, as in `'<|' + role + '|>'`. Longest first.
    stems: tuple[str, ...] = ()  # The literals with which it starts them: here `<|`.

    def own(self, literal: str) -> str:
        """Marks text that the template, or Tokenmill, wrote."""
        return self._in_literals.sub(self._mark, literal)

    def reply(self, content: str) -> str:
        """Marks text that the model wrote."""
        return self._in_replies.sub(self._mark, content)

    def read(self, marked: str) -> ChatText:
        first, *rest = _MARK.split(marked)
        pieces, own, start = [first], [], len(first)
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            string = self._strings[ord(mark) - _FIRST_MARK]
            pieces.append(piece := string[0] + following)
            for token in self.built if string in self.stems else (string,):
                if piece.startswith(token):
                    own.append(OwnToken(start, token))
                    break
            start += len(piece)
        return ChatText("".join(pieces), own)

    @cached_property
    def _strings(self) -> tuple[str, ...]:
        return self.tokens + self.stems

    @cached_property
    def _in_literals(self) -> re.Pattern[str]:
        # A stem ends its literal, or is followed by a placeholder of `str.format` or `%`.
        return re.compile(rf"{_any_of(self.tokens)}|(?:{_any_of(self.stems)})(?=\Z|[{{%])")

    @cached_property
    def _in_replies(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.reply_tokens))

    def _mark(self, found: re.Match[str]) -> str:
        return chr(_FIRST_MARK + self._strings.index(found[0])) + found[0][1:]


def _any_of(strings: tuple[str, ...]) -> str:
    """The longest wins, as in a tokenizer."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
