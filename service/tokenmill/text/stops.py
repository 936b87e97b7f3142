"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._beginnings = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self.held = ""  # Text that may yet turn out to begin a stop string.
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """The text that is now safe to send."""
        text = self.held + piece
        # The stop that ends first wins, so the result does not depend on how the text was cut.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held, self.found = "", text[start:end]
            return text[:start]
        safe = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self.held = text[safe:]
        return text[:safe]
