"""uvicorn's HTTP/1.1 connection, with a deadline for headers and a bound on the work of one read."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol  # httptools puts no limit on the size of headers.

HEADER_SECONDS = 30.0
_SLICE = 4096  # Bytes. In chunks of one byte each, they take h11 about 5 ms.
_MOST_LINES = 256  # In one read. Each chunk of a chunked body has two.


class Connection(H11Protocol):
    _deadline: asyncio.TimerHandle | None = None
    _backlog = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(running=True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._set_deadline(running=False)

    def data_received(self, data: bytes) -> None:
        if self._backlog:
            self._backlog += data
            self.transport.pause_reading()
        elif data.count(b"\n") > _MOST_LINES:
            self._backlog = data
            self.transport.pause_reading()
            self._feed_backlog()
        else:
            self._feed(data)

    def _feed_backlog(self) -> None:
        """A slice for each turn of the event loop."""
        if self.transport.is_closing():
            return
        data, self._backlog = self._backlog[:_SLICE], self._backlog[_SLICE:]
        self._feed(data)
        if self._backlog:
            self.loop.call_soon(self._feed_backlog)
        elif not (self.flow.read_paused or self.transport.is_closing()):
            self.transport.resume_reading()

    def _feed(self, data: bytes) -> None:
        super().data_received(data)
        # Bytes that come between requests are unfinished headers, or the rest of a body that was refused.
        self._set_deadline(running=self.cycle is None or self.cycle.response_complete)

    def _set_deadline(self, running: bool) -> None:
        if running and not self._deadline:
            self._deadline = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif self._deadline and not running:
            self._deadline.cancel()
            self._deadline = None
