"""Who holds which cache row, and how much of the process's one cache budget that takes."""

from dataclasses import dataclass

from tokenmill.engine.sequence import Sequence
from tokenmill.runtime.decoder import Decoder


@dataclass
class CacheBudget:
    capacity: int  # In bytes.
    used: int = 0

    @property
    def free(self) -> int:
        return self.capacity - self.used


class Rows:
    def __init__(self, decoder: Decoder, budget: CacheBudget) -> None:
        self._decoder, self._budget, self._limits = decoder, budget, decoder.limits
        self._held = [0] * self._limits.rows  # Tokens' worth of memory in each row. 0 for a free row.

    def acquire(self, sequence: Sequence, headroom: int) -> bool:
        """Gives a sequence a row, if there is memory for its known tokens and `headroom` more."""
        needed = self._limits.row_bytes(len(sequence.tokens) + headroom)
        if 0 not in self._held or needed > self._budget.free:
            return False
        sequence.row, sequence.computed = self._held.index(0), 0
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, length: int) -> bool:
        held = self._held[sequence.row]
        extra = self._limits.row_bytes(length) - self._limits.row_bytes(held)
        if extra > self._budget.free:
            return False
        if extra > 0:
            self._budget.used += extra
            self._held[sequence.row] = length
        return True

    def release(self, sequence: Sequence) -> None:
        self._decoder.truncate(sequence.row, 0)
        self._budget.used -= self._limits.row_bytes(self._held[sequence.row])
        self._held[sequence.row] = 0
        sequence.row, sequence.computed = -1, 0
