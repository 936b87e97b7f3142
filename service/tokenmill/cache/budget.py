"""The memory that all of a process's caches share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import NamedTuple, Protocol

from tokenmill.cache.interface import Lease


class Worth(IntEnum):
    """Of memory that no request holds. All of a lower worth is evicted before any of a higher one."""

    EMPTY = 0  # Still resident, but holding no tokens.
    UNLIKELY = 1  # Tokens that only a rare prompt could use.
    LIKELY = 2


class Evictable(Protocol):
    @property
    def size(self) -> int: ...

    def evict(self) -> None:
        """Gives its memory back, or is kept again at a lower worth."""


class Claim(NamedTuple):
    """Of a sequence that waits for memory. The lowest is served first."""

    client_bytes: int
    request_bytes: int
    sequence: int


class CacheBudget:
    """One for the process. What no request holds stays cached until its memory is wanted."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # In bytes, as are the next three.
        self.used = 0
        self.evictable = 0  # The part of `used` that no request holds.
        self.reserved = 0  # Promised to prompts that are not yet computed.
        # For sharing fairly across models: what preempts each running sequence, and who is waiting.
        self.holders: dict[Lease, Callable[[], None]] = {}
        self.claims: dict[Hashable, Claim] = {}
        self._idle: list[OrderedDict[Evictable, None]] = [OrderedDict() for _ in Worth]  # Oldest first.

    @property
    def available(self) -> int:
        return self.capacity - self.used + self.evictable - self.reserved

    def idle(self) -> list[Evictable]:
        """In the order of eviction."""
        return [item for items in self._idle for item in items]

    def keep(self, item: Evictable, worth: Worth = Worth.LIKELY) -> None:
        """As the most recently used of its worth. Its size must not change until it is revived."""
        self._idle[worth][item] = None
        self.evictable += item.size

    def revive(self, item: Evictable) -> bool:
        """Takes it out of eviction's reach. False if it already was."""
        for items in self._idle:
            if item in items:
                del items[item]
                self.evictable -= item.size
                return True
        return False

    def take(self, size: int) -> None:
        """Evicts whatever it must. A negative size gives memory back."""
        while self.used + size > self.capacity:
            self.evict_one()
        self.used += size

    def evict_one(self) -> None:
        next(item for items in self._idle for item in items).evict()
