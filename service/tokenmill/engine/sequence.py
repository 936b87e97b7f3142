"""All that the scheduler sees of a request: the tokens that are known, and how many are computed."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # The prompt, then the output.
    read: int  # The position whose logits are needed next. Earlier ones may come from another row.
    scope: Hashable = None  # Only sequences of one scope share cached tokens.
    client: Hashable = None  # The API key that it came with.
    request: Hashable = None  # The same for all choices of one request.
    deadline: float = math.inf  # When it stops waiting for its first turn.
    id: int = field(default_factory=count().__next__)
    row: int = -1
    computed: int = 0  # How many of the tokens are in its row.
    cached: int = 0  # How many of them it did not have to compute, before any pause.
    preempted: bool = False
    arrived: float = field(default_factory=time.monotonic)
    admitted: float | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


def common_length(a: list[int], b: list[int]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
