"""Runs spans that the caller chose through any runner and its cache, for checks and benchmarks."""

import sys
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import Lease
from tokenmill.cache.kinds import open_cache
from tokenmill.runtime.runner import Logits, Runner, Span


class Driver:
    """Itself a runner, whose rows share nothing and need no allocating.

    A span starts its row afresh at 0, or starts anywhere from the start to the end of the row's last span.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.limits = runner, runner.limits
        self._cache = open_cache(runner, CacheBudget(sys.maxsize), keep=False)
        self._leases = [self._admit() for _ in range(self.limits.rows)]

    def run(self, spans: list[Span]) -> Logits:
        return self.runner.run([self._prepare(span) for span in spans])

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        return self.runner.read(self._leases[row].row, length)

    def _admit(self) -> Lease:
        self._cache.admit(lease := Lease([], scope=object()), reusable=0)
        return lease

    def _prepare(self, span: Span) -> Span:
        cache, lease = self._cache, self._leases[span.row]
        if span.start == 0 and lease.tokens:
            cache.free(lease)
            lease = self._leases[span.row] = self._admit()
        reachable = lease.computed <= span.start <= len(lease.tokens)
        if not reachable or (span.start < len(lease.tokens) and cache.rewind(lease, span.start) < span.start):
            raise ValueError(f"Row {span.row} cannot go on from position {span.start}.")
        lease.tokens[span.start :] = span.tokens
        cache.commit(lease, span.start)
        cache.allocate(lease, span.end)
        return replace(span, row=lease.row)
