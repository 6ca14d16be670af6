"""Counts the references to KV pages and to the slots of recurrent state. It knows nothing of what they hold."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """Hands out KV pages.

    A page is empty, held by some sequences, or idle. No sequence holds an idle page, but the prefix cache can still use
    it, so it is overwritten only when no page is empty.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(reversed(range(size)))  # It is a stack, so that memory that was touched is used again.
        self._idle = OrderedDict[int, None]()  # The least recently used page comes first.
        self._holders = Counter[int]()

    @property
    def free(self) -> int:
        """Returns how many pages no sequence holds. That includes idle pages, which the prefix cache still lists."""
        return len(self._empty) + len(self._idle)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def freed_by(self, pages: Iterable[int]) -> int:
        """Returns how many more pages would be free if these references were released. A page may appear repeatedly."""
        return sum(self._holders[page] == references for page, references in Counter(pages).items())

    def allocate(self) -> int:
        """Takes an empty page, or else the least recently used idle one, and gives the caller a reference to it.

        The caller must check `free` first, and afterwards evict the page from the prefix cache.
        """
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Adds a reference to a page that is idle or held."""
        self._holders[page] += 1
        self._idle.pop(page, None)

    def release(self, page: int, *, cached: bool) -> None:
        """Drops one reference. After the last one, the page is idle if it is `cached`, and otherwise empty."""
        self._holders[page] -= 1
        if self._holders[page] > 0:
            return
        if cached:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def touch(self, page: int) -> None:
        """Marks a page as recently used."""
        if page in self._idle:
            self._idle.move_to_end(page)


class SlotPool:
    """Counts the sequences that hold each slot of recurrent state."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size

    @property
    def free(self) -> int:
        """Returns how many slots no sequence holds. They may contain snapshots."""
        return self._holders.count(0)

    def free_slots(self) -> list[int]:
        """Returns the slots that no sequence holds. They may contain snapshots."""
        return [slot for slot, holders in enumerate(self._holders) if holders == 0]

    def hold(self, slot: int) -> None:
        self._holders[slot] += 1

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
