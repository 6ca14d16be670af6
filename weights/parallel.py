"""Spreads numpy work, which releases the GIL but has no threads of its own, over the cores."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from numpy.typing import NDArray

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Array = TypeVar("_Array", bound=NDArray[Any])

_THREADS = "on-all-cores"
_FEW_TASKS = 4  # take less time than starting threads
_TASK_BYTES = 1 << 20  # its temporaries stay in the cache, and its calls are long enough not to queue for the GIL


def on_all_cores(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    if threading.current_thread().name.startswith(_THREADS):  # the cores are taken already
        return list(map(work, items))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), _THREADS) as pool:
        return list(pool.map(work, items))


def fill_rows(out: _Array, make: Callable[[slice], NDArray[Any]]) -> _Array:
    """out[rows] = make(rows), for a few rows at a time."""

    def fill(first: int) -> None:
        rows = slice(first, min(first + step, len(out)))
        out[rows] = make(rows).reshape(out[rows].shape)

    step = max(1, _TASK_BYTES // max(out[:1].nbytes, 1))
    if len(firsts := range(0, len(out), step)) <= _FEW_TASKS:
        for first in firsts:
            fill(first)
    else:
        on_all_cores(fill, firsts)
    return out
