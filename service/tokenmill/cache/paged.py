"""The cache for runners with page tables. Whole pages are shared by reference, and outlive their rows.

A lease writes only to pages of its own. Once one is full and committed, it is listed in the prefix tree and
never written again. A prefix that ends inside a page is copied from it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tokenmill.cache.budget import CacheBudget, Worth
from tokenmill.cache.interface import NO_ROW, Lease, common_length
from tokenmill.cache.pool import Page, PagePool
from tokenmill.cache.prefix_tree import Node, Tokens
from tokenmill.runtime.runner import NO_PAGE, PagedRunner


@dataclass(slots=True)
class _Row:
    lease: Lease
    tip: Node  # Of its last full page.
    prompt: int  # How many tokens it was admitted with.
    fork: int  # Where they left the tree.
    pages: list[dict[int, Page]]  # For each group, by column of the table.
    firsts: list[int]  # For each group, the first column inside the window.
    reserved: int = 0
    quiet_until: int = 0  # A commit below this length moves no page.


@dataclass(slots=True)
class _Match:
    length: int
    fork: int  # How far full nodes have the right tokens, whether or not their pages are still there.
    nodes: list[Node] = field(default_factory=list)  # To be shared.
    partial: list[Page] = field(default_factory=list)  # One for each group, to be copied.


class PagedCache:
    def __init__(self, runner: PagedRunner, budget: CacheBudget, keep: bool = True) -> None:
        """`keep` leaves the tokens of finished requests cached."""
        limits = runner.limits
        self._budget, self._keep = budget, keep
        self._page_tokens, self._groups = runner.page_tokens, runner.groups
        self._pools = [PagePool(runner, group, budget) for group in range(len(self._groups))]
        self._column_bytes = sum(group.page_bytes for group in self._groups)
        self._longest_span = max(limits.max_prefill_span, limits.max_decode_span)
        self._roots: dict[Hashable, Node] = {}
        self._rows: dict[int, _Row] = {}
        self._free_rows = list(reversed(range(limits.rows)))
        self.max_rewind = limits.context

    def bytes_for(self, length: int) -> int:
        total = self._column_bytes if length else 0  # A page that is being copied from.
        for group in self._groups:
            # A window and a span may start anywhere in a page.
            most = group.window + self._longest_span + self._page_tokens if group.window else length
            total += self._columns(min(length, most)) * group.page_bytes
        return total

    def demand(self, lease: Lease, reusable: int) -> int:
        demand = self.bytes_for(len(lease.tokens))
        if root := self._roots.get(lease.scope):
            match = self._find(lease, root, reusable)
            demand -= sum(page.size for _, _, page in self._shared_pages(match, 0) if page.users)
        return demand

    def admit(self, lease: Lease, reusable: int) -> None:
        if not (root := self._roots.get(lease.scope)):
            forget = partial(self._roots.pop, lease.scope)
            root = self._roots[lease.scope] = Node(None, (), len(self._groups), forget)
        match = self._find(lease, root, reusable)
        root.writers[lease] = None
        lease.row = self._free_rows.pop()
        pages: list[dict[int, Page]] = [{} for _ in self._groups]
        row = _Row(lease, root, len(lease.tokens), match.fork, pages, [0] * len(pages))
        self._rows[lease.row] = row
        self._adopt(row, match)

    def match(self, lease: Lease, reusable: int) -> None:
        row = self._rows[lease.row]
        match = self._find(lease, row.tip, reusable)
        if match.length > lease.computed:
            shared = self._shared_pages(match, lease.computed // self._page_tokens)
            pages = [*(page for _, _, page in shared), *match.partial]
            needed = sum(page.size for page in pages if not page.users)
            if match.partial and match.length > lease.allocated:
                needed += self._column_bytes
            if needed <= self._budget.available + row.reserved:
                self._adopt(row, match)

    def allocate(self, lease: Lease, length: int) -> bool:
        if length > lease.allocated:
            row = self._rows[lease.row]
            needed = self._columns(length - lease.allocated) * self._column_bytes
            if needed > self._budget.available + row.reserved:
                return False
            self._extend(row, length)
            self._reserve(row)
        return True

    def rewind(self, lease: Lease, length: int) -> int:
        return length  # Pages are listed and leave the window only on commit, so nothing is lost.

    def commit(self, lease: Lease, length: int) -> None:
        row, before = self._rows[lease.row], lease.computed
        lease.computed = length
        if length >= row.quiet_until:
            size = self._page_tokens
            for column in range(before // size, length // size):
                self._move_tip(row, self._list(row, column, self._tokens(lease, column, length)))
            self._settle(row)

    def free(self, lease: Lease, keep: bool = True) -> None:
        row, keep = self._rows.pop(lease.row), keep and self._keep
        last = lease.computed // self._page_tokens
        if keep and (tail := self._tokens(lease, last, lease.computed)):
            covering = (node for node in row.tip.closest(tail) if node.tokens[: len(tail)] == tail)
            if not any(all(node.pages) for node in covering):
                self._list(row, last, tail)
        # From the end, so that a page is evicted before the pages that lead to it.
        held = [(column, group) for group, pages in enumerate(row.pages) for column in pages]
        for column, group in sorted(held, reverse=True):
            self._drop(row, group, column, Worth.LIKELY if keep else Worth.EMPTY)
        del row.tip.writers[lease]
        row.tip.prune()
        self._budget.reserved -= row.reserved
        self._free_rows.append(lease.row)
        lease.row, lease.computed, lease.allocated, lease.held_bytes = NO_ROW, 0, 0, 0

    def clear(self) -> None:
        for pool in self._pools:
            pool.clear()

    def _find(self, lease: Lease, tip: Node, reusable: int) -> _Match:
        """The longest prefix past `tip` for which every group still has the pages inside its window."""
        size, column = self._page_tokens, lease.computed // self._page_tokens
        path: list[Node] = []
        gaps = [-1] * len(self._groups)  # For each group, the last column on the path that has no page.
        length, usable = lease.computed, 0
        while len(tokens := self._tokens(lease, column, reusable)) == size and tokens in tip.children:
            path.append(tip := tip.children[tokens])
            gaps = [gap if page else column for gap, page in zip(gaps, tip.pages, strict=True)]
            column += 1
            if self._can_resume(column * size, gaps):
                length, usable = column * size, len(path)
        match = _Match(length, column * size, path[:usable])
        for held, pages in self._partial_pages(tip, tokens, column):
            end = column * size + common_length(tokens, held)
            if end > max(match.length, column * size) and self._can_resume(end, gaps):
                match.length, match.nodes, match.partial = end, path, pages
        return match

    def _partial_pages(self, tip: Node, tokens: Tokens, column: int) -> Iterator[tuple[Tokens, list[Page]]]:
        """The pages after `tip` that may start as `tokens` do, cached or still being filled."""
        for node in tip.closest(tokens):
            if all(node.pages):
                yield node.tokens, list(filter(None, node.pages))
        for writer in tip.writers:
            if held := self._tokens(writer, column, writer.computed):
                yield held, [pages[column] for pages in self._rows[writer.row].pages]

    def _can_resume(self, length: int, gaps: list[int]) -> bool:
        return all(gap < self._first_column(group, length) for group, gap in enumerate(gaps))

    def _shared_pages(self, match: _Match, first: int) -> Iterator[tuple[int, int, Page]]:
        """Group, column and page. `first` is the column of the match's first node."""
        for group in range(len(self._groups)):
            skipped = max(0, self._first_column(group, match.length) - first)
            for column, node in enumerate(match.nodes[skipped:], first + skipped):
                if page := node.pages[group]:
                    yield group, column, page

    def _adopt(self, row: _Row, match: _Match) -> None:
        """Everything that the match needs is out of eviction's reach before the first new page is taken."""
        lease, first = row.lease, row.lease.computed // self._page_tokens
        for group, column, page in self._shared_pages(match, first):
            self._place(row, group, column, page)
        if match.nodes:
            self._move_tip(row, match.nodes[-1])
        last = first + len(match.nodes)
        lease.computed, lease.allocated = match.length, max(lease.allocated, last * self._page_tokens)
        if match.partial:
            idle = [page for page in match.partial if self._budget.revive(page)]
            self._extend(row, match.length)
            for source, pages in zip(match.partial, row.pages, strict=True):
                source.pool.copy(source, pages[last])
            for page in idle:
                self._budget.keep(page)
        self._settle(row)

    def _list(self, row: _Row, column: int, tokens: Tokens) -> Node:
        """Puts a column's pages in the tree. If an equal page is there already, the row shares it."""
        node = row.tip.child(tokens)
        for group, page in enumerate(node.pages):
            if page:
                self._place(row, group, column, page)
            else:
                node.list_page(group, row.pages[group][column])
        return node

    def _settle(self, row: _Row) -> None:
        """After `computed` has moved: lets go of pages behind the windows, and notes when more will be."""
        size, length = self._page_tokens, row.lease.computed
        changes = [(length // size + 1) * size, *([row.prompt] if length < row.prompt else [])]
        for group, pages in enumerate(row.pages):
            if window := self._groups[group].window:
                first = self._first_column(group, length)
                for column in range(row.firsts[group], first):
                    if column in pages:
                        self._drop(row, group, column, self._worth_behind(row, column, window))
                row.firsts[group] = first
                changes.append((first + 1) * size + window - 1)
        row.quiet_until = min(changes)
        self._reserve(row)

    def _worth_behind(self, row: _Row, column: int, window: int) -> Worth:
        """Later prompts tend to branch off where this one did, as after a system prompt, or near its end."""
        if not self._keep:
            return Worth.EMPTY
        start, reach = column * self._page_tokens, window + 2 * self._page_tokens
        likely = any(0 <= branch - start < reach for branch in (row.fork, row.prompt))
        return Worth.LIKELY if likely else Worth.UNLIKELY

    def _reserve(self, row: _Row) -> None:
        """Pages are taken only when a run needs them, so the rest of a prompt's are promised."""
        reserved = 0
        if row.lease.computed < row.prompt:
            held = sum(
                len(pages) * pool.page_bytes for pages, pool in zip(row.pages, self._pools, strict=True)
            )
            reserved = max(0, self.bytes_for(row.prompt) - held)
        self._budget.reserved += reserved - row.reserved
        row.lease.held_bytes += reserved - row.reserved
        row.reserved = reserved

    def _extend(self, row: _Row, length: int) -> None:
        for column in range(row.lease.allocated // self._page_tokens, self._columns(length)):
            for group, pool in enumerate(self._pools):
                self._place(row, group, column, pool.take())
            row.lease.allocated += self._page_tokens

    def _place(self, row: _Row, group: int, column: int, page: Page) -> None:
        if column in row.pages[group]:
            self._drop(row, group, column, Worth.EMPTY)
        page.pool.hold(page, row.lease)
        row.pages[group][column] = page
        self._groups[group].table[row.lease.row, column] = page.id

    def _drop(self, row: _Row, group: int, column: int, worth: Worth) -> None:
        self._groups[group].table[row.lease.row, column] = NO_PAGE
        self._pools[group].drop(row.pages[group].pop(column), row.lease, worth)

    def _move_tip(self, row: _Row, descendant: Node) -> None:
        del row.tip.writers[row.lease]
        descendant.writers[row.lease] = None
        row.tip = descendant

    def _tokens(self, lease: Lease, column: int, limit: int) -> Tokens:
        start = column * self._page_tokens
        return tuple(lease.tokens[start : min(start + self._page_tokens, limit)])

    def _columns(self, length: int) -> int:
        return -(-length // self._page_tokens)

    def _first_column(self, group: int, length: int) -> int:
        """Of those that the token at position `length` attends to."""
        window = self._groups[group].window
        return max(0, length - window + 1) // self._page_tokens if window else 0
