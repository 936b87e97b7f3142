"""What the engine tells a request."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenmill.errors import TokenmillError

FinishReason = Literal["stop", "length"]


class Candidate(NamedTuple):
    id: int
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str = ""  # What it adds to the reply. Text that had to be held back comes with a later token.
    logprob: float | None = None
    top: tuple[Candidate, ...] = ()


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_string: str | None
    completion_tokens: int
    cached_tokens: int
    queue_seconds: float


@dataclass(frozen=True, slots=True)
class Delta:
    """New output. The one with a `finish` is a sequence's last."""

    sequence: int
    tokens: list[Token]
    prompt: list[Token]  # The scored prompt, in the first delta of a request that asks for it.
    finish: Finish | None


@dataclass(frozen=True, slots=True)
class Failure:
    sequence: int
    error: TokenmillError


Event = Delta | Failure
