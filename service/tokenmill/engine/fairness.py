"""Who gives way when rows or memory run short: shares are evened out among keys, then among requests."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter

from tokenmill.cache.interface import Lease


class Shares:
    """How much of one resource each key and each request holds."""

    def __init__(self, holders: Iterable[Lease], size: Callable[[Lease], int]) -> None:
        self._size = size
        self.clients: Counter[Hashable] = Counter()
        self.requests: Counter[Hashable] = Counter()
        self._members: dict[Hashable, list[Lease]] = {}  # By request, oldest first.
        for lease in sorted(holders, key=attrgetter("id")):
            self.clients[lease.client] += size(lease)
            self.requests[lease.request] += size(lease)
            self._members.setdefault(lease.request, []).append(lease)

    def victim_for(self, claimant: Lease, demand: int) -> Lease | None:
        """A sequence whose key, or else whose request under the same key, holds more than its share.

        Even without the victim, its side must hold as much as the claimant's will. So the victim has no claim
        to strike back with, and no side loses its last sequence.
        """
        offers: dict[Hashable, Lease] = {}  # What each key would give up first.
        for lease in sorted((members[-1] for members in self._members.values()), key=self._request_left):
            offers[lease.client] = lease
        own = offers.pop(claimant.client, None)
        other = max(offers.values(), key=self._client_left, default=None)
        if other and self._client_left(other)[0] >= max(1, self.clients[claimant.client] + demand):
            return other
        if own and self._request_left(own)[0] >= max(1, self.requests[claimant.request] + demand):
            return own
        return None

    def remove(self, lease: Lease) -> None:
        self.clients[lease.client] -= self._size(lease)
        self.requests[lease.request] -= self._size(lease)
        self._members[lease.request].remove(lease)
        if not self._members[lease.request]:
            del self._members[lease.request]

    def _client_left(self, lease: Lease) -> tuple[int, int]:
        """What its key holds without it. Of equals, the newest gives way."""
        return self.clients[lease.client] - self._size(lease), lease.id

    def _request_left(self, lease: Lease) -> tuple[int, int]:
        return self.requests[lease.request] - self._size(lease), lease.id


def row_shares(holders: Iterable[Lease]) -> Shares:
    return Shares(holders, lambda _: 1)


def memory_shares(holders: Iterable[Lease]) -> Shares:
    return Shares(holders, attrgetter("held_bytes"))
