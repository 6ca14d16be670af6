"""The KV pages: who holds each, and which of them hold a prefix that another request could use."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple


class Filled(NamedTuple):
    page: int
    prefix: int  # stands for all that the page and those before it hold. Never given out twice, unlike `page`


class PagePool:
    """A page is empty, held by some sequences, or idle: held by none, but kept until its room is needed."""

    def __init__(self, pages: int) -> None:
        self._empty = list(reversed(range(pages)))  # a stack, so that touched memory is used again
        self._holders = Counter[int]()
        self._idle = OrderedDict[int, None]()  # the longest unused first
        self._filled: dict[Hashable, Filled] = {}
        self._contents: dict[int, Hashable] = {}
        self._prefixes = count()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def reusable(self) -> int:
        return len(self._filled)

    def freed_by(self, pages: list[int]) -> int:
        """Returns how many pages would be free after these were released, and are not now."""
        return sum(self._holders[page] == holders for page, holders in Counter(pages).items())

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._filled[self._contents.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, contents: Hashable) -> Filled | None:
        return self._filled.get(contents)

    def share(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def fill(self, page: int, contents: Hashable) -> int:
        """Offers a full page to others, unless its like is on offer already. Returns its `prefix`."""
        if contents not in self._filled:
            self._filled[contents], self._contents[page] = Filled(page, next(self._prefixes)), contents
        return self._filled[contents].prefix

    def release(self, pages: list[int]) -> None:
        """The last page goes first, and so is the first to be overwritten: it is of no use without the others."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._contents:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._empty.append(page)
