"""What a reply is made of: text, reasoning and tool calls."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, Protocol

Kind = Literal["text", "reasoning", "arguments"]


@dataclass(frozen=True)
class Call:
    index: int
    name: str
    # Nine letters and digits, because Mistral's templates refuse any other id.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:9])


@dataclass(frozen=True, slots=True)
class Part:
    kind: Kind
    text: str
    call: Call | None = None  # Whose arguments these are.

    @property
    def block(self) -> tuple[Kind, Call | None]:
        """Neighbouring parts with the same block continue each other."""
        return self.kind, self.call


def joined(parts: Iterable[Part]) -> list[Part]:
    blocks = groupby(parts, lambda part: part.block)
    return [Part(kind, "".join(part.text for part in block), call) for (kind, call), block in blocks]


class Parser(Protocol):
    """Splits a reply as it arrives. The joined parts do not depend on how the text was cut."""

    def feed(self, text: str, last: bool) -> list[Part]: ...


class PlainParser:
    def feed(self, text: str, last: bool) -> list[Part]:
        return [Part("text", text)] if text else []
