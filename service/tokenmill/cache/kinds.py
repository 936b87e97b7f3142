"""Pairs a runner with the kind of cache that its memory allows."""

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import Cache
from tokenmill.cache.paged import PagedCache
from tokenmill.cache.rows import RowCache
from tokenmill.runtime.runner import PagedRunner, RowRunner, Runner


def open_cache(runner: Runner, budget: CacheBudget, keep: bool = True) -> Cache:
    """`keep` leaves the tokens of finished requests cached."""
    if isinstance(runner, PagedRunner):
        return PagedCache(runner, budget, keep)
    assert isinstance(runner, RowRunner)
    return RowCache(runner, budget, keep)
