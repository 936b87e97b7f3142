"""Runners without weights, one for each kind of cache. They enforce their limits.

A token's entry is a hash of the entry before it and the token, and logits are a hash of the last entry. So
all kinds give the same logits, and any wrong entry shows.
"""

import hashlib
from functools import reduce

import numpy as np

from tests import tiny
from tokenmill.cache.interface import NO_ROW
from tokenmill.runtime.runner import NO_PAGE, Limits, PageGroup, RowSize


def chained(entry, token):
    return hash((entry, token))


class FakeRunner:
    def __init__(self, rows=4, span=32, max_decode_span=4, context=400, mixed_spans=False):
        self.limits = Limits(rows, context, span, max_decode_span, mixed_spans)
        self.tokens_run = self.most_logits = 0

    def run(self, spans):
        limits, lengths = self.limits, sorted(len(span.tokens) for span in spans)
        assert 0 < lengths[0] <= lengths[-1] <= max(limits.max_prefill_span, limits.max_decode_span)
        assert limits.mixed_spans or all(length <= limits.max_decode_span for length in lengths[:-1])
        assert len({span.row for span in spans}) == len(spans)
        logits = []
        for span in spans:
            assert 0 <= span.row < limits.rows and span.end <= limits.context
            assert max(span.tokens) < tiny.TOKENS
            entries = list(zip(self.append(span), span.tokens, strict=True))
            logits += [self.logits(*entry) for entry in entries[len(entries) - span.logits :]]
        self.tokens_run += sum(lengths)
        self.most_logits = max(self.most_logits, len(logits))
        return np.array(logits, np.float32).reshape(len(logits), tiny.TOKENS)

    def logits(self, entry, token):
        logits = np.frombuffer(hashlib.shake_128(str(entry).encode()).digest(tiny.TOKENS), np.uint8) / 64
        logits[40 + (token + 1) % 5] += 3.9  # A habit, so that some drafts are accepted.
        return logits

    def read(self, row, length):
        raise NotImplementedError


def entries_after(entry, tokens):
    return [entry := chained(entry, token) for token in tokens]


class FakeRows(FakeRunner):
    def __init__(self, *limits, **named):
        super().__init__(*limits, **named)
        self.row_size = RowSize(token_bytes=1, slack=self.limits.max_decode_span)
        self.rows = [[] for _ in range(self.limits.rows)]

    @property
    def resident(self):
        return sum(map(len, self.rows))

    def append(self, span):
        row = self.rows[span.row]
        assert span.start <= len(row)
        row[span.start :] = span.tokens
        return entries_after(reduce(chained, row[: span.start], 0), span.tokens)

    def copy(self, source, target, start, end):
        assert len(self.rows[source]) >= end > start
        self.rows[target][start:] = self.rows[source][start:end]

    def truncate(self, row, length):
        del self.rows[row][length:]


class FakePages(FakeRunner):
    """A token takes a byte in each group. A slot holds its own entry and the one before."""

    def __init__(self, *limits, page_tokens=8, windows=(0,), mixed_spans=True, **named):
        super().__init__(*limits, mixed_spans=mixed_spans, **named)
        shape = (self.limits.rows, -(-self.limits.context // page_tokens))
        self.page_tokens = page_tokens
        self.groups = [
            PageGroup(window, page_tokens, np.full(shape, NO_PAGE, np.int32)) for window in windows
        ]
        self.pools = [{} for _ in windows]
        self.copies = self.releases = self.highest_page = 0

    @property
    def resident(self):
        return sum(map(len, self.pools)) * self.page_tokens

    def append(self, span):
        size, before = self.page_tokens, set()
        for group, pool in zip(self.groups, self.pools, strict=True):
            table = group.table[span.row].tolist()
            first = max(0, span.start - group.window + 1) if group.window else 0
            slots = [pool[table[at // size]][at % size] for at in range(first, span.start)]
            assert first or not slots or slots[0][0] == 0
            assert [entry for _, entry in slots[:-1]] == [previous for previous, _ in slots[1:]]
            before.add(slots[-1][1] if slots else 0)
        (previous,) = before
        entries = entries_after(previous, span.tokens)
        for group, pool in zip(self.groups, self.pools, strict=True):
            for column in range(span.start // size, (span.end - 1) // size + 1):
                page = int(group.table[span.row, column])
                assert page != NO_PAGE and (group.table == page).sum() == 1, (
                    "A write would reach another row."
                )
                self.highest_page = max(self.highest_page, page)
                slots = pool.setdefault(page, [None] * size)
                for at in range(max(span.start, column * size), min(span.end, (column + 1) * size)):
                    index = at - span.start
                    slots[at % size] = (entries[index - 1] if index else previous, entries[index])
        return entries

    def copy_page(self, group, source, target):
        self.pools[group][target] = list(self.pools[group][source])
        self.copies += 1

    def release_page(self, group, page):
        assert page not in self.groups[group].table
        self.pools[group].pop(page, None)
        self.releases += 1


class FakeRecurrent(FakeRunner):
    """A row is one state, which can only go on from where it is."""

    resident = 0

    def __init__(self, *limits, max_rewind=0, **named):
        super().__init__(*limits, **named)
        self.max_rewind = max_rewind
        self.states = {}  # By row: a length, and its last entry.

    def append(self, span):
        length, entry = self.states[span.row]
        assert length == span.start
        entries = entries_after(entry, span.tokens)
        self.states[span.row] = (span.end, entries[-1])
        return entries


class SnapshotCache:
    """Matches and rewinds only to snapshots, whatever `max_rewind` promises. It keeps none for idle rows."""

    STATE_BYTES, INTERVAL = 20, 6

    def __init__(self, runner, budget):
        self._runner, self._budget, self.max_rewind = runner, budget, runner.max_rewind
        self._snapshots = {}  # By lease, then by length.

    def bytes_for(self, length):
        return self.STATE_BYTES if length else 0

    def demand(self, lease, reusable):
        return self.STATE_BYTES

    def admit(self, lease, reusable):
        self._budget.take(self.STATE_BYTES)
        lease.row = min(set(range(self._runner.limits.rows)) - set(self._runner.states))
        lease.allocated, lease.held_bytes = self._runner.limits.context, self.STATE_BYTES
        self._snapshots[lease], self._runner.states[lease.row] = {0: 0}, (0, 0)
        self.match(lease, reusable)

    def match(self, lease, reusable):
        for other, snapshots in self._snapshots.items():
            for length, entry in list(snapshots.items()):
                same = other.scope == lease.scope and other.tokens[:length] == lease.tokens[:length]
                if same and lease.computed < length <= reusable:
                    self._runner.states[lease.row] = (length, entry)
                    self.commit(lease, length)

    def allocate(self, lease, length):
        return True

    def rewind(self, lease, length):
        nearest = max(at for at in self._snapshots[lease] if at <= length)
        self._runner.states[lease.row] = (nearest, self._snapshots[lease][nearest])
        return nearest

    def commit(self, lease, length):
        at, entry = self._runner.states[lease.row]
        assert at == length
        lease.computed = length
        if length >= max(self._snapshots[lease]) + self.INTERVAL:
            self._snapshots[lease][length] = entry

    def free(self, lease, keep=True):
        del self._snapshots[lease], self._runner.states[lease.row]
        self._budget.take(-self.STATE_BYTES)
        lease.row, lease.computed, lease.allocated, lease.held_bytes = NO_ROW, 0, 0, 0

    def clear(self):
        assert not self._snapshots
