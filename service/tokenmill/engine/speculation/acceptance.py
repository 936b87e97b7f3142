"""How often draft tokens have been accepted lately, by some measure of their strength."""

_LEARNING_RATE = 0.15  # An average over roughly the last seven outcomes, so that it follows a change of text.


class AcceptanceRate:
    def __init__(self, prior: tuple[float, ...]) -> None:
        """One chance for each level of strength. The last also stands for all higher levels."""
        self._chances = list(prior)

    def of(self, level: int) -> float:
        return self._chances[min(level, len(self._chances) - 1)]

    def record(self, level: int, accepted: bool) -> None:
        level = min(level, len(self._chances) - 1)
        self._chances[level] += _LEARNING_RATE * (accepted - self._chances[level])
