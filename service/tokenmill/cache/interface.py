"""All that the engine knows of a cache, whether it is made of rows, pages or snapshots."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Protocol

NO_ROW = -1


@dataclass(eq=False, slots=True)
class Lease:
    """Some tokens' place in a cache. The owner appends to `tokens`. The cache keeps the last four fields."""

    tokens: list[int]
    scope: Hashable = None  # Only leases of one scope share cached tokens.
    client: Hashable = None  # The API key that it came with.
    request: Hashable = field(default_factory=object)  # The same for all choices of one request.
    id: int = field(default_factory=count().__next__)  # Rises with the time of arrival.
    row: int = NO_ROW  # What its spans name.
    computed: int = 0  # How many of the tokens are committed.
    allocated: int = 0  # How many positions a run may write.
    held_bytes: int = 0  # Its part of the budget. Shared memory counts for one of its leases.


class Cache(Protocol):
    """A lease is admitted, then allocates, runs and commits in each step, and is freed.

    `reusable` is how many of a lease's tokens may come from the cache. The rest are run, for logits.
    """

    @property
    def max_rewind(self) -> int:
        """How many of a run's last tokens `rewind` is sure to take back without losing earlier ones."""

    def bytes_for(self, length: int) -> int:
        """The most that a lease needs on its way to this length."""

    def demand(self, lease: Lease, reusable: int) -> int:
        """How much of the budget's available memory `admit` would take."""

    def admit(self, lease: Lease, reusable: int) -> None:
        """Gives it a row, its cached prefix and memory for its known tokens.

        The caller sees to it that a row is free, and that the demand is available.
        """

    def match(self, lease: Lease, reusable: int) -> None:
        """Raises `computed` over whatever more of its tokens the cache has come to hold."""

    def allocate(self, lease: Lease, length: int) -> bool:
        """Lets a run write the positions below `length`. False if memory is short."""

    def rewind(self, lease: Lease, length: int) -> int:
        """Forgets what runs wrote from `length` on, which is at least `computed`. A commit must follow.

        Says how many tokens are left. A cache that cannot stop at `length` goes back further.
        """

    def commit(self, lease: Lease, length: int) -> None:
        """The row holds exactly the first `length` tokens, which other leases may now match."""

    def free(self, lease: Lease, keep: bool = True) -> None:
        """`keep` leaves its committed tokens cached."""

    def clear(self) -> None:
        """Gives back all memory. No lease may be left."""


def common_length(a: list[int] | tuple[int, ...], b: list[int] | tuple[int, ...]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))
