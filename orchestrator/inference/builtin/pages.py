"""Keeps track of which pages of a GPU's KV cache hold which tokens. It touches no tensor."""

from collections import OrderedDict
from dataclasses import dataclass, field

from orchestrator.inference.builtin import gpu_memory
from orchestrator.inference.builtin.gpu_memory import page_count


@dataclass(eq=False, slots=True)
class Page:
    """Consecutive slots of the cache. A slot holds one token's keys and values."""

    start: int
    filled: int = 0
    readers: int = 0
    """How many running sequences include it."""


@dataclass(slots=True)
class PageTable:
    """One sequence, as the first `lengths[i]` slots of each of its `pages[i]`.

    Any page may be used in part. So sequences share a prefix of any length without a copy: the
    first to continue fills the rest of the last page, and the others start new ones.
    """

    pages: list[Page] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(self.lengths)

    @property
    def room(self) -> int:
        """How many tokens it can add without another page."""
        if not self.pages or self.pages[-1].filled > self.lengths[-1]:
            return 0
        return gpu_memory.PAGE_TOKENS - self.lengths[-1]

    @property
    def last_slot(self) -> int:
        return self.pages[-1].start + self.lengths[-1] - 1

    def slots(self) -> list[int]:
        slots: list[int] = []
        for page, length in zip(self.pages, self.lengths, strict=True):
            slots += range(page.start, page.start + length)
        return slots

    def new_pages(self, tokens: int) -> int:
        """How many pages it takes to add this many tokens."""
        return page_count(max(0, tokens - self.room))

    def copy(self) -> "PageTable":
        return PageTable(self.pages.copy(), self.lengths.copy())


class PagePool:
    """A page that nobody reads is free, but keeps its tokens until it is needed again, longest
    unread first. So an episode's cache between turns takes no room from the running requests."""

    def __init__(self, count: int) -> None:
        starts = range(0, count * gpu_memory.PAGE_TOKENS, gpu_memory.PAGE_TOKENS)
        self._pages = {start: Page(start) for start in starts}
        self._free = OrderedDict.fromkeys(starts)
        self._reads = 0

    @property
    def tokens(self) -> int:
        return len(self._pages) * gpu_memory.PAGE_TOKENS

    def has_room(self, new_pages: int, joining: PageTable | None = None) -> bool:
        """Whether that many pages could be added, after `hold(joining)`."""
        shared = joining.pages if joining else []
        return (
            new_pages + sum(not page.readers for page in shared) <= len(self._free)
            and self._reads + new_pages + len(shared) <= gpu_memory.MAX_PAGE_READS
        )

    def prefix(self, table: PageTable, tokens: int) -> PageTable:
        """Returns as much of the table's first `tokens` as the cache still has."""
        prefix = PageTable()
        for page, length in zip(table.pages, table.lengths, strict=True):
            if tokens <= 0 or self._pages.get(page.start) is not page:
                break
            prefix.pages.append(page)
            prefix.lengths.append(min(length, tokens))
            tokens -= length
        # Computing a few tokens again costs less than reading one more page at every step.
        if prefix and not prefix.room and prefix.lengths[-1] < gpu_memory.PAGE_TOKENS // 8:
            del prefix.pages[-1], prefix.lengths[-1]
        return prefix

    def hold(self, table: PageTable) -> None:
        for page in table.pages:
            page.readers += 1
            self._free.pop(page.start, None)
        self._reads += len(table.pages)

    def extend(self, table: PageTable, tokens: int) -> None:
        """Adds slots to a table that is held."""
        while tokens:
            if not (room := table.room):
                start, _ = self._free.popitem(last=False)
                self._pages[start] = Page(start, readers=1)
                self._reads += 1
                table.pages.append(self._pages[start])
                table.lengths.append(0)
                continue
            table.lengths[-1] += min(room, tokens)
            table.pages[-1].filled = table.lengths[-1]
            tokens -= min(room, tokens)

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):  # the end of a sequence is useless without its start
            page.readers -= 1
            if not page.readers:
                self._free[page.start] = None
        self._reads -= len(table.pages)
