"""Who holds which cache row, which prefixes the rows can lend, and the memory that they take."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.sequence import Sequence, common_length
from tokenmill.runtime.decoder import Decoder


@dataclass(eq=False)
class Row:
    index: int
    owner: Sequence | None = None
    tokens: list[int] = field(default_factory=list)  # The owner's own list, or what the last one left.
    scope: Hashable = None
    held: int = 0  # Tokens' worth of memory.

    @property
    def length(self) -> int:
        return self.owner.computed if self.owner else len(self.tokens)


class Rows:
    def __init__(self, decoder: Decoder, budget: CacheBudget, keep: bool = True) -> None:
        """`keep` leaves the tokens of finished requests cached."""
        self._decoder, self._budget, self._limits = decoder, budget, decoder.limits
        self._keep = keep
        self._rows = [Row(index) for index in range(self._limits.rows)]

    @property
    def usage(self) -> float:
        """The share of the budget that this model's running sequences hold."""
        return (
            sum(self._limits.row_bytes(row.held) for row in self._rows if row.owner) / self._budget.capacity
        )

    def acquire(self, sequence: Sequence, headroom: int) -> bool:
        """Gives a sequence a row, if there is memory for its known tokens and `headroom` more."""
        self.stop_waiting()
        if all(row.owner for row in self._rows):
            return False
        needed = self._limits.row_bytes(len(sequence.tokens) + headroom)
        if needed > self._budget.available or any(id < sequence.id for id in self._budget.starved.values()):
            self._budget.starved[self] = sequence.id  # Other models let it have the next memory.
            return False
        row, kept = self._choose(sequence)
        self._wake(row)
        row.owner, row.tokens, row.scope = sequence, sequence.tokens, sequence.scope
        sequence.row, sequence.computed = row.index, 0
        self._resize(row, len(sequence.tokens))
        self._credit(sequence, kept)
        return True

    def stop_waiting(self) -> None:
        self._budget.starved.pop(self, None)

    def catch_up(self, sequence: Sequence) -> None:
        """Copies as much of what the sequence still has to compute as any other row holds."""
        if sequence.computed < sequence.read:
            source, length = self._longest_prefix(sequence, self._rows)
            if source:
                self._decoder.copy(source.index, sequence.row, sequence.computed, length)
                self._credit(sequence, length)
                if source in self._budget.idle:
                    self._budget.idle[source] = self._budget.idle.pop(source)

    def grow(self, sequence: Sequence) -> bool:
        """Takes memory for all of the sequence's known tokens."""
        row, length = self._rows[sequence.row], len(sequence.tokens)
        if self._limits.row_bytes(length) - self._limits.row_bytes(row.held) > self._budget.available:
            return False
        self._resize(row, length)
        return True

    def release(self, sequence: Sequence, keep: bool) -> None:
        row = self._rows[sequence.row]
        row.owner, row.tokens = None, sequence.tokens[: sequence.computed]
        sequence.row, sequence.computed = -1, 0
        if keep and self._keep and row.tokens:
            self._budget.idle[row] = partial(self._evict, row)
            self._budget.evictable += self._limits.row_bytes(row.held)
        else:
            self._evict(row)

    def evict_all(self) -> None:
        for row in self._rows:
            if row in self._budget.idle:
                self._evict(row)

    def _choose(self, sequence: Sequence) -> tuple[Row, int]:
        """The row to use, and how many of its tokens are already the right ones."""
        free = [row for row in self._rows if not row.owner]
        best, common = self._longest_prefix(sequence, free)
        # Taking a row over saves a copy, but loses the rest of it, which may be someone's conversation.
        if best and best.length - common <= common // 8:
            return best, common
        empty = (row for row in free if not row.held)
        row = next(empty, None) or next(r for r in self._budget.idle if isinstance(r, Row) and r in free)
        return row, self._longest_prefix(sequence, [row])[1]

    def _longest_prefix(self, sequence: Sequence, rows: list[Row]) -> tuple[Row | None, int]:
        best, longest = None, sequence.computed
        for row in rows:
            limit = min(row.length, sequence.read)
            if limit > longest and row.tokens[longest] == sequence.tokens[longest]:  # Rules most rows out.
                common = min(limit, common_length(row.tokens, sequence.tokens))
                if common > longest and row.scope == sequence.scope:
                    best, longest = row, common
        return best, longest

    def _credit(self, sequence: Sequence, length: int) -> None:
        if not sequence.preempted:
            sequence.cached += length - sequence.computed
        sequence.computed = length

    def _resize(self, row: Row, length: int) -> None:
        if length < row.held:
            self._decoder.truncate(row.index, length)
        self._budget.take(self._limits.row_bytes(length) - self._limits.row_bytes(row.held))
        row.held = length

    def _wake(self, row: Row) -> None:
        if self._budget.idle.pop(row, None):
            self._budget.evictable -= self._limits.row_bytes(row.held)

    def _evict(self, row: Row) -> None:
        self._wake(row)
        self._resize(row, 0)
        row.tokens = []
