"""Whose prompt is computed next."""

import time
from collections.abc import Hashable
from itertools import chain, zip_longest
from operator import attrgetter

from tokenmill.engine.sequence import Sequence


class PrefillTurns:
    """Keys take turns. A key's turns go alternately to its oldest prompt and its shortest.

    So a huge prompt neither starves nor starves others, and few prompts are half done at once.
    """

    def __init__(self) -> None:
        self._shortest_next: dict[Hashable, bool] = {}  # By key, in the order of their turns.

    def order(self, prompts: list[Sequence]) -> list[Sequence]:
        lines: dict[Hashable, list[Sequence]] = {client: [] for client in self._shortest_next}
        for sequence in prompts:
            lines.setdefault(sequence.client, []).append(sequence)
        self._shortest_next = {
            key: self._shortest_next.get(key, False) for key, line in lines.items() if line
        }
        for client, shortest in self._shortest_next.items():
            lines[client].sort(key=attrgetter("pending" if shortest else "in_line_since"))
        return list(filter(None, chain.from_iterable(zip_longest(*lines.values()))))

    def record(self, served: list[Sequence]) -> None:
        for client in dict.fromkeys(sequence.client for sequence in served):
            self._shortest_next[client] = not self._shortest_next.pop(client)

    def finished(self, sequence: Sequence, running: list[Sequence]) -> None:
        """A request with many prompts goes to the back of its key's line after each."""
        now = time.monotonic()
        for other in running:
            if other.request == sequence.request:
                other.in_line_since = now
