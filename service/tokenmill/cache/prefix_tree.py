"""Finds cached pages by their tokens. Each scope has a tree, and each node is one page's worth of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial

from tokenmill.cache.interface import Lease
from tokenmill.cache.pool import Page

Tokens = tuple[int, ...]


class Node:
    """Lasts while it has a page, a child or a writer. Only a leaf can have less than a page of tokens."""

    __slots__ = ("_keys", "_on_removal", "children", "pages", "parent", "tokens", "writers")

    def __init__(
        self,
        parent: "Node | None",
        tokens: Tokens,
        groups: int,
        on_removal: Callable[[], object] | None = None,
    ) -> None:
        self.parent, self.tokens, self._on_removal = parent, tokens, on_removal
        self.pages: list[Page | None] = [None] * groups  # Each group's is evicted on its own.
        self.children: dict[Tokens, Node] = {}
        self.writers: dict[Lease, None] = {}  # The leases that are filling the page after this one.
        self._keys: list[Tokens] = []  # Of the children, sorted.

    def child(self, tokens: Tokens) -> "Node":
        """Adds it if it is new. It then replaces a shorter child that it starts with."""
        if found := self.children.get(tokens):
            return found
        place = bisect_left(self._keys, tokens)
        self._keys.insert(place, tokens)
        node = self.children[tokens] = Node(self, tokens, len(self.pages))
        if place and (before := self._keys[place - 1]) == tokens[: len(before)]:
            for page in filter(None, list(self.children[before].pages)):
                page.evict()
        return node

    def closest(self, tokens: Tokens) -> Iterator["Node"]:
        """The neighbours of these tokens in sorted order. No child has more in common with them."""
        place = bisect_left(self._keys, tokens)
        return (self.children[key] for key in self._keys[max(place - 1, 0) : place + 1])

    def list_page(self, group: int, page: Page) -> None:
        self.pages[group], page.unlist = page, partial(self._unlist, group, page)

    def prune(self) -> None:
        """Removes this node if nothing needs it, and then each ancestor that nothing else needed."""
        node: Node | None = self
        while node and not (node.children or node.writers or any(node.pages)):
            if parent := node.parent:
                del parent.children[node.tokens]
                del parent._keys[bisect_left(parent._keys, node.tokens)]
            elif node._on_removal:
                node._on_removal()
            node = parent

    def _unlist(self, group: int, page: Page) -> None:
        self.pages[group] = page.unlist = None
        self.prune()
