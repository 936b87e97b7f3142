"""What the engine tells a request."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    usage: Usage


@dataclass(frozen=True, slots=True)
class Delta:
    """New output. The one with a `finish` is a sequence's last."""

    sequence: int
    text: str
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    sequence: int
    message: str


Event = Delta | Failure
