"""All that the scheduler sees of a request: the tokens that are known, and how many are computed."""

import math
import time
from dataclasses import dataclass, field

from tokenmill.cache.interface import Lease


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(Lease):
    """Its tokens are the prompt, then the output."""

    prompt_tokens: int
    next_logits: int  # The position whose logits are needed next. Earlier ones may come from the cache.
    deadline: float = math.inf  # When it stops waiting for its first turn.
    cached: int = 0  # How many tokens it did not have to compute, before any preemption.
    preempted: bool = False  # Whether it ever was.
    arrived: float = field(default_factory=time.monotonic)
    admitted: float | None = None
    in_line_since: float = field(default_factory=time.monotonic)  # For a turn at prefill.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed
