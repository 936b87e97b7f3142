"""For protocols that stream a reply as blocks, each of which opens, grows and closes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tokenmill.serving.stream import Update
from tokenmill.text.parts import Part


class BlockReply(ABC):
    def __init__(self) -> None:
        self._blocks: list[Part] = []  # So far. The last one is open.
        self._started = False

    def events(self, update: Update) -> Iterator[bytes]:
        if not self._started:
            self._started = True
            yield from self.start()
        blocks = self._blocks
        for part in update.parts:
            if not blocks or blocks[-1].block != part.block:
                yield from self._close_last()
                blocks.append(replace(part, text=""))
                yield from self.open(len(blocks) - 1, blocks[-1])
            if part.text:
                blocks[-1] = replace(part, text=blocks[-1].text + part.text)
                yield from self.grow(len(blocks) - 1, part)
        if update.finish:
            yield from self._close_last()
            yield from self.finish(replace(update, parts=blocks))

    def _close_last(self) -> Iterable[bytes]:
        return self.close(len(self._blocks) - 1, self._blocks[-1]) if self._blocks else ()

    @abstractmethod
    def start(self) -> Iterator[bytes]: ...

    @abstractmethod
    def open(self, index: int, empty: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def grow(self, index: int, piece: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def close(self, index: int, whole: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def finish(self, whole: Update) -> Iterator[bytes]: ...
