"""What the engine needs from a graph, whatever its layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.session import Provider
from tokenmill.store.manifest import Geometry
from tokenmill.store.spec import ModelSpec

Logits = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens to append to one cache row. Whatever the row held from `start` on is overwritten."""

    row: int
    start: int
    tokens: Sequence[int]
    logits: int  # How many of the last tokens need logits.

    def followed_by(self, guesses: Sequence[int]) -> "Span":
        return Span(self.row, self.start, [*self.tokens, *guesses], self.logits + len(guesses))


@dataclass(frozen=True)
class RunnerConfig:
    """What a Decoder is opened with. Its limits may turn out tighter."""

    graph: Path
    geometry: Geometry
    rows: int
    context: int
    provider: Provider = "cpu"
    device_bytes: int | None = None  # For a cache on a GPU. By default, a share of what is free.
    repeatable: bool = False  # What the export's check found.
    exact: bool = True  # Whether the graph computes in fp32 throughout.

    @staticmethod
    def of(
        spec: ModelSpec, rows: int, context: int, provider: Provider = "cpu", device_bytes: int | None = None
    ) -> "RunnerConfig":
        repeatable = provider == "cpu" and bool(spec.verification and spec.verification.repeatable)
        context, exact = min(context, spec.geometry.context), spec.precision == "fp32"
        return RunnerConfig(
            spec.graph, spec.geometry, rows, context, provider, device_bytes, repeatable, exact
        )


@dataclass(frozen=True)
class Limits:
    rows: int
    context: int  # The most tokens in one row.
    max_prefill_span: int  # The most tokens in a step's longest span.
    max_decode_span: int  # The most tokens in each of its other spans.
    token_bytes: int  # Cache memory per token.
    row_slack: int  # Tokens' worth of memory that a row in use takes beyond its length.
    padded: bool = False  # Whether every short span costs `max_decode_span` tokens, so that guesses are free.
    repeatable: bool = False  # Whether logits are the same bits under any schedule.

    def row_bytes(self, length: int) -> int:
        return (length + self.row_slack) * self.token_bytes if length else 0


class Decoder(Protocol):
    """Owns the cache: one row per request, written in place."""

    @property
    def limits(self) -> Limits: ...

    def run(self, spans: Sequence[Span]) -> Logits:
        """The logits that the spans ask for, in order. The caller may change them, until the next run."""

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        """Extends a row that holds another's first `start` tokens to its first `end`."""

    def truncate(self, row: int, length: int) -> None:
        """Gives back the memory of all but a row's first `length` tokens."""


class GraphDecoder(Decoder, Protocol):
    """One for each layout."""

    def read(self, row: int, length: int) -> Sequence[NDArray[np.floating]]:
        """A row's keys and values, layer by layer, each `[kv_heads, length, head_size]`. For diagnosis."""
