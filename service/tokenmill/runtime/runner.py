"""What the engine and the caches need from a graph, whatever its layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.session import Provider
from tokenmill.store.spec import ModelSpec
from tokenmill.store.state import ModelShape

Logits = NDArray[np.float32]
NO_PAGE = -1


@dataclass(slots=True)
class Span:
    """Tokens to append to one row. Whatever the row held from `start` on is overwritten."""

    row: int
    start: int
    tokens: list[int]
    logits: int  # How many of the last tokens need logits.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class RunnerConfig:
    """What a runner is opened with. Its limits may turn out tighter."""

    graph: Path
    shape: ModelShape
    rows: int
    context: int
    provider: Provider = "cpu"
    device_bytes: int | None = None  # For rows on a GPU. By default, a share of what is free.
    repeatable: bool = False  # What the export's check found.
    exact: bool = True  # Whether the graph computes in fp32 throughout.
    budget_bytes: int | None = None  # The cache budget. None where nothing is cached but the rows in use.

    @staticmethod
    def of(spec: ModelSpec, rows: int, context: int, provider: Provider = "cpu") -> "RunnerConfig":
        return RunnerConfig(
            spec.graph,
            spec.shape,
            rows,
            min(context, spec.shape.context),
            provider,
            repeatable=provider == "cpu" and bool(spec.verification and spec.verification.repeatable),
            exact=spec.precision == "fp32",
        )

    def row_pages(self, page_tokens: int) -> int:
        """The columns of a page table."""
        return -(-self.context // page_tokens)

    def pool_pages(self, page_tokens: int, page_bytes: int) -> int:
        """How many pages a group needs address space for. Any one group may come to fill the budget."""
        if self.budget_bytes is None:
            return self.rows * self.row_pages(page_tokens)
        return self.budget_bytes // page_bytes


@dataclass(frozen=True)
class Limits:
    rows: int
    context: int  # The most tokens in one row.
    max_prefill_span: int  # The most tokens in a step's longest span.
    max_decode_span: int  # The most tokens in each of its other spans, and in a span with draft tokens.
    mixed_spans: bool = False  # Whether a step may hold several long spans, and none is padded to another.
    padded: bool = False  # Whether every short span costs `max_decode_span` tokens, so that drafts are free.
    repeatable: bool = False  # Whether logits are the same bits under any schedule.


class Runner(Protocol):
    """Runs steps. It owns the memory of the keys and values, and a cache decides what goes where."""

    @property
    def limits(self) -> Limits: ...

    def run(self, spans: list[Span]) -> Logits:
        """The logits that the spans ask for, in order. The caller may change them, until the next run."""

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        """A row's keys and values, layer by layer, each `[kv_heads, length, size]`. For diagnosis."""


@dataclass(frozen=True)
class RowSize:
    token_bytes: int
    slack: int  # Tokens' worth of memory that a row in use takes beyond its length.

    def bytes_for(self, length: int) -> int:
        return (length + self.slack) * self.token_bytes if length else 0


@runtime_checkable
class RowRunner(Runner, Protocol):
    """Each row has memory of its own, which can be copied and cut anywhere."""

    @property
    def row_size(self) -> RowSize: ...

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        """Extends a row that holds another's first `start` tokens to its first `end`."""

    def truncate(self, row: int, length: int) -> None:
        """Gives back the memory of all but a row's first `length` tokens."""


@dataclass(frozen=True, eq=False)
class PageGroup:
    """The layers that have one sliding window. Their pages are numbered from 0, apart from other groups'."""

    window: int  # The query at position p sees p - window + 1 to p. 0 for full attention.
    page_bytes: int  # Of all the group's layers together.
    # `[rows, row_pages]`, indexed by `position // page_tokens`. The cache writes it, and the graph reads it.
    # It starts out as NO_PAGE, which also stands for a page that has left the window.
    table: NDArray[np.int32]


@runtime_checkable
class PagedRunner(Runner, Protocol):
    """A row is a line of each group's page table, so rows can share pages.

    A token's entry depends only on the tokens up to it. Entries can be overwritten from any position, and
    those past the end of a span are never read, whatever they hold. A run writes only its spans' positions.
    """

    @property
    def page_tokens(self) -> int: ...

    @property
    def groups(self) -> list[PageGroup]: ...

    def copy_page(self, group: int, source: int, target: int) -> None: ...

    def release_page(self, group: int, page: int) -> None:
        """Gives a page's real memory back. It may be written again later."""
