"""The cache for runners whose rows own their memory. A prefix is copied from the row that holds it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import NO_ROW, Lease, common_length
from tokenmill.runtime.runner import RowRunner

# Taking an idle row over saves a copy, but loses the rest of it, which may be someone's conversation.
# That is accepted while the rest is at most this share of the common prefix.
_EXPENDABLE_SHARE = 1 / 8


@dataclass(eq=False)
class _Row:
    index: int
    on_eviction: Callable[["_Row"], None]
    owner: Lease | None = None
    tokens: list[int] = field(default_factory=list)  # The owner's own list, or what the last one left.
    scope: Hashable = None
    allocated: int = 0
    size: int = 0  # In bytes.

    @property
    def length(self) -> int:
        return self.owner.computed if self.owner else len(self.tokens)

    def evict(self) -> None:
        self.on_eviction(self)


class RowCache:
    def __init__(self, runner: RowRunner, budget: CacheBudget, keep: bool = True) -> None:
        """`keep` leaves the tokens of finished requests cached."""
        self._runner, self._budget, self._keep = runner, budget, keep
        self._size = runner.row_size
        self._rows = [_Row(index, self._evict) for index in range(runner.limits.rows)]
        self._idle: dict[_Row, None] = {}  # Least recently used first.
        self.max_rewind = runner.limits.context

    def bytes_for(self, length: int) -> int:
        return self._size.bytes_for(length)

    def demand(self, lease: Lease, reusable: int) -> int:
        return self.bytes_for(len(lease.tokens))

    def admit(self, lease: Lease, reusable: int) -> None:
        row = self._choose(lease, reusable)
        kept = self._longest_prefix(lease, reusable, [row])[1]
        self._revive(row)
        row.owner, row.tokens, row.scope = lease, lease.tokens, lease.scope
        lease.row, lease.computed = row.index, kept
        self._resize(row, len(lease.tokens))
        self.match(lease, reusable)

    def match(self, lease: Lease, reusable: int) -> None:
        source, length = self._longest_prefix(lease, reusable, self._rows)
        if source:
            self._runner.copy(source.index, lease.row, lease.computed, length)
            lease.computed = length
            self._touch(source)

    def allocate(self, lease: Lease, length: int) -> bool:
        row = self._rows[lease.row]
        if length > row.allocated:
            if self.bytes_for(length) - row.size > self._budget.available:
                return False
            self._resize(row, length)
        return True

    def rewind(self, lease: Lease, length: int) -> int:
        return length  # The next run overwrites the rest.

    def commit(self, lease: Lease, length: int) -> None:
        lease.computed = length

    def free(self, lease: Lease, keep: bool = True) -> None:
        row = self._rows[lease.row]
        row.owner, row.tokens = None, lease.tokens[: lease.computed]
        lease.row, lease.computed, lease.allocated, lease.held_bytes = NO_ROW, 0, 0, 0
        if keep and self._keep and row.tokens:
            self._retire(row)
        else:
            self._evict(row)

    def clear(self) -> None:
        for row in list(self._idle):
            self._evict(row)

    def _choose(self, lease: Lease, reusable: int) -> _Row:
        """The row to use. The idle row with the longest prefix is either taken over or safe from eviction."""
        source, common = self._longest_prefix(lease, reusable, self._idle)
        if source:
            both_fit = self.demand(lease, reusable) + source.size <= self._budget.available
            if source.length - common <= common * _EXPENDABLE_SHARE or not both_fit:
                return source
            self._touch(source)
        empty = (row for row in self._rows if not row.owner and row not in self._idle)
        return next(empty, None) or next(iter(self._idle))

    def _longest_prefix(self, lease: Lease, reusable: int, rows: Iterable[_Row]) -> tuple[_Row | None, int]:
        best, longest = None, lease.computed
        for row in rows:
            limit = min(row.length, reusable)
            if limit > longest and row.tokens[longest] == lease.tokens[longest] and row.scope == lease.scope:
                common = min(limit, common_length(row.tokens, lease.tokens))
                if common > longest:
                    best, longest = row, common
        return best, longest

    def _resize(self, row: _Row, length: int) -> None:
        if length < row.allocated:
            self._runner.truncate(row.index, length)
        size = self.bytes_for(length)
        self._budget.take(size - row.size)
        row.allocated, row.size = length, size
        if row.owner:
            row.owner.allocated, row.owner.held_bytes = length, size

    def _retire(self, row: _Row) -> None:
        self._idle[row] = None
        self._budget.keep(row)

    def _revive(self, row: _Row) -> bool:
        self._idle.pop(row, None)
        return self._budget.revive(row)

    def _touch(self, row: _Row) -> None:
        if self._revive(row):
            self._retire(row)

    def _evict(self, row: _Row) -> None:
        self._revive(row)
        self._resize(row, 0)
        row.tokens = []
