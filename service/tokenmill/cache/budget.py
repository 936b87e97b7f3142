"""The memory that all of a process's caches share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field


@dataclass
class CacheBudget:
    """One for the process. Rows that no request holds stay cached until their memory is wanted."""

    capacity: int  # In bytes.
    used: int = 0
    evictable: int = 0
    idle: dict[Hashable, Callable[[], None]] = field(default_factory=dict)  # Least recently used first.
    starved: dict[Hashable, int] = field(default_factory=dict)  # Each model's sequence that waits for memory.

    @property
    def available(self) -> int:
        return self.capacity - self.used + self.evictable

    def take(self, size: int) -> None:
        """At most `available`. A negative size gives memory back."""
        while self.used + size > self.capacity:
            next(iter(self.idle.values()))()
        self.used += size
