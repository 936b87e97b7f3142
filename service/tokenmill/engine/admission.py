"""Which waiting sequence runs next, and which running ones are preempted to let it."""

from dataclasses import dataclass

from tokenmill.cache.budget import CacheBudget, Claim
from tokenmill.cache.interface import Cache, Lease
from tokenmill.engine.fairness import Shares, memory_shares, row_shares
from tokenmill.engine.sequence import Sequence

# Tokens of memory left for each running sequence when another joins, so that none is preempted at once.
_HEADROOM = 16


@dataclass(frozen=True)
class Decision:
    """With no victims, the sequence fits now. Otherwise, ask again once they are preempted."""

    sequence: Sequence
    victims: list[Lease]


class Admission:
    """One for each model. Rows are the model's own, and memory is shared with all others."""

    def __init__(self, rows: int, cache: Cache, budget: CacheBudget) -> None:
        self._rows, self._cache, self._budget = rows, cache, budget
        self._favoured: Sequence | None = None  # Others were preempted for it, so it stays first in line.
        self._lacks_rows = False  # Then nothing changes until a sequence comes or goes.
        self._demands: dict[Sequence, int] = {}  # Of those refused, since finding one walks the whole prompt.

    def reconsider(self) -> None:
        """For when a sequence has come or gone."""
        self._lacks_rows = False
        self._demands.clear()
        self._budget.claims.pop(self, None)

    def decide(self, waiting: list[Sequence], running: list[Sequence]) -> Decision | None:
        if self._lacks_rows:
            return None
        self._budget.claims.pop(self, None)
        rows, memory = row_shares(running), memory_shares(self._budget.holders)
        sequence = self._first_in_line(waiting, rows, memory)
        victims: list[Lease] = []
        if len(running) == self._rows:
            if not (victim := rows.victim_for(sequence, 1)):
                self._lacks_rows = True
                return None
            victims.append(victim)
            memory.remove(victim)
        if not self._find_memory(sequence, running, memory, victims):
            return None
        self._favoured = sequence if victims else None
        return Decision(sequence, victims)

    def _first_in_line(self, waiting: list[Sequence], rows: Shares, memory: Shares) -> Sequence:
        """The oldest of the request that holds least, of the key that holds least."""
        if self._favoured and self._favoured in waiting:
            return self._favoured
        row_bytes = (
            self._budget.capacity // self._rows
        )  # Makes a share of the rows comparable to one of memory.

        def rank(sequence: Sequence) -> tuple[int, int, int]:
            client, request = sequence.client, sequence.request
            return (
                max(rows.clients[client] * row_bytes, memory.clients[client]),
                max(rows.requests[request] * row_bytes, memory.requests[request]),
                sequence.id,
            )

        return min(waiting, key=rank)

    def _find_memory(
        self, sequence: Sequence, running: list[Sequence], memory: Shares, victims: list[Lease]
    ) -> bool:
        """Adds to the victims. If that is not enough, claims the next memory that any model frees."""
        budget = self._budget
        claim = budget.claims[self] = Claim(
            memory.clients[sequence.client], memory.requests[sequence.request], sequence.id
        )
        if min(budget.claims.values()) < claim:
            return False
        remembered = self._demands.pop(sequence, 0)
        demand = remembered or self._cache.demand(sequence, sequence.next_logits)
        wanted = demand + self._cache.bytes_for(_HEADROOM * (len(running) - len(victims)))
        while wanted > budget.available + sum(victim.held_bytes for victim in victims):
            if not (victim := memory.victim_for(sequence, demand)):
                # A prompt in progress may yet compute its prefix, which would lower the demand.
                if all(other.pending == 1 for other in running):
                    self._demands[sequence] = demand
                return False
            victims.append(victim)
            memory.remove(victim)
        if remembered:  # It may have risen since. The next step asks the cache again.
            return False
        del budget.claims[self]
        return True
