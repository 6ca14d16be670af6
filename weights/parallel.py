"""Spreads numpy work over the cores. numpy releases the GIL, but has no threads of its own."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from numpy.typing import NDArray

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Array = TypeVar("_Array", bound=NDArray[Any])

_THREAD_NAME = "on-all-cores"
_MAX_SERIAL_TASKS = 4  # This many tasks take less time than starting threads does.
# A task of this size keeps its temporaries in the cache, and its calls are long enough not to queue for the GIL.
_TASK_BYTES = 1 << 20
# This bounds the temporaries of all threads together. Twenty of the largest models' experts fit, at 4 bits.
_MAX_TEMPORARY_BYTES = 512 << 20


def on_all_cores(work: Callable[[_Item], _Result], items: Iterable[_Item], item_bytes: int = 0) -> list[_Result]:
    """Returns the result of `work` for each item, in order. A nested call runs serially, as the cores are taken.

    `item_bytes` is the memory that `work` needs while it runs. If that is large, fewer items run at once.
    """
    items = list(items)
    threads = min(thread_count(item_bytes), len(items))
    if threads <= 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads, thread_name_prefix=_THREAD_NAME) as pool:
        return list(pool.map(work, items))


def prefetched(work: Callable[[_Item], _Result], items: Iterable[_Item], item_bytes: int) -> Iterator[_Result]:
    """Yields what `on_all_cores` would return, but works only as far ahead of the caller as it has threads."""
    threads = thread_count(item_bytes)
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix=_THREAD_NAME) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def thread_count(item_bytes: int) -> int:
    """Returns how many items may be worked on at once, if each needs this much memory meanwhile."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return 1
    items_that_fit = _MAX_TEMPORARY_BYTES // max(item_bytes, 1)
    return max(min(len(os.sched_getaffinity(0)), items_that_fit), 1)


def fill_rows(out: _Array, make_rows: Callable[[slice], NDArray[Any]]) -> _Array:
    """Sets out[rows] = make_rows(rows) for a few rows at a time, on all cores. Returns `out`."""
    row_bytes = max(out[:1].nbytes, 1)
    rows_per_task = max(1, _TASK_BYTES // row_bytes)

    def fill(first_row: int) -> None:
        rows = slice(first_row, min(first_row + rows_per_task, len(out)))
        out[rows] = make_rows(rows).reshape(out[rows].shape)

    first_rows = range(0, len(out), rows_per_task)
    if len(first_rows) <= _MAX_SERIAL_TASKS:
        for first_row in first_rows:
            fill(first_row)
    else:
        on_all_cores(fill, first_rows)
    return out
