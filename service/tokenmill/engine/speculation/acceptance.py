"""How often guesses have been right lately, by some measure of their strength."""

from collections.abc import Sequence

_LEARNING_RATE = 0.15


class AcceptanceRate:
    def __init__(self, prior: Sequence[float]) -> None:
        """One chance for each level of strength. The last also stands for all higher levels."""
        self._chances = list(prior)

    def of(self, level: int) -> float:
        return self._chances[min(level, len(self._chances) - 1)]

    def record(self, level: int, right: bool) -> None:
        level = min(level, len(self._chances) - 1)
        self._chances[level] += _LEARNING_RATE * (right - self._chances[level])
