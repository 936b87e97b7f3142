"""The pages of one group: which are in use, cached or empty, and what each costs the budget."""

from collections.abc import Callable

from tokenmill.cache.budget import CacheBudget, Worth
from tokenmill.cache.interface import Lease
from tokenmill.runtime.runner import PagedRunner


class Page:
    __slots__ = ("id", "pool", "size", "unlist", "users")

    def __init__(self, pool: "PagePool", id: int) -> None:
        self.pool, self.id, self.size = pool, id, pool.page_bytes
        self.users: dict[Lease, None] = {}  # The first one is charged for it.
        # Takes it out of the prefix tree. None for an unlisted page, the only kind that is written to.
        self.unlist: Callable[[], None] | None = None

    def evict(self) -> None:
        self.pool.evict(self)


class PagePool:
    """An emptied page stays resident for the next user, until the budget wants its memory elsewhere."""

    def __init__(self, runner: PagedRunner, group: int, budget: CacheBudget) -> None:
        self._runner, self._group, self._budget = runner, group, budget
        self.page_bytes = runner.groups[group].page_bytes
        self._empty: dict[Page, None] = {}  # Most recently emptied last.
        self._released: list[Page] = []
        self._created = 0

    def take(self) -> Page:
        """An empty page, for `hold`. The budget must have the memory available."""
        budget = self._budget
        while not self._empty and budget.used + self.page_bytes > budget.capacity:
            budget.evict_one()
        if self._empty:
            return self._empty.popitem()[0]
        budget.take(self.page_bytes)
        if self._released:
            return self._released.pop()
        self._created += 1
        return Page(self, self._created - 1)

    def hold(self, page: Page, lease: Lease) -> None:
        if not page.users:
            self._budget.revive(page)
            lease.held_bytes += page.size
        page.users[lease] = None

    def drop(self, page: Page, lease: Lease, worth: Worth) -> None:
        """`worth` is what its tokens are kept as, if this was its last user."""
        next(iter(page.users)).held_bytes -= page.size
        del page.users[lease]
        if page.users:
            next(iter(page.users)).held_bytes += page.size
        elif page.unlist and worth > Worth.EMPTY:
            self._budget.keep(page, worth)
        else:
            self._make_empty(page)

    def copy(self, source: Page, target: Page) -> None:
        self._runner.copy_page(self._group, source.id, target.id)

    def evict(self, page: Page) -> None:
        """A cached page becomes empty. An empty one gives its memory back."""
        self._budget.revive(page)
        if page.unlist:
            self._make_empty(page)
        else:
            del self._empty[page]
            self._runner.release_page(self._group, page.id)
            self._budget.take(-page.size)
            self._released.append(page)

    def clear(self) -> None:
        for page in self._budget.idle():
            if isinstance(page, Page) and page.pool is self and page.unlist:
                self.evict(page)
        for page in list(self._empty):
            self.evict(page)

    def _make_empty(self, page: Page) -> None:
        if page.unlist:
            page.unlist()
        self._empty[page] = None
        self._budget.keep(page, Worth.EMPTY)
