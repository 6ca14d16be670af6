from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNAL_BYTES: int
STAGED_EXPERTS: int

def bind_to_node(region: NDArray[np.uint8], node: int) -> None: ...

class Signal:
    @staticmethod
    def at(region: NDArray[np.uint8]) -> Signal: ...
    def store(self, value: int) -> None: ...
    def reaches(self, count: int, own_core: bool, timeout_s: float) -> bool: ...

class MailboxShape:
    rows: int
    top_k: int
    width: int
    hidden: int
    slices: int
    def __init__(
        self, rows: int, top_k: int, width: int, hidden: int, slices: int = 1, staging_bytes: int = 0
    ) -> None: ...
    @property
    def bytes(self) -> int: ...

class Tray:
    parts: dict[str, NDArray[Any]]
    requested: list[int]
    answered: list[int]
    staged: NDArray[np.uint8]
    busy_ns: int
    def post(self) -> None: ...
    def ask_for_weights(self, layer: int, experts: Sequence[int], residuals: bool) -> None: ...
    def await_answer(self, spin: bool) -> None: ...
    def check_refusal(self) -> None: ...
    def answer(self) -> None: ...

class Mailbox:
    shape: MailboxShape
    region: NDArray[np.uint8]
    refining: Tray
    missing: Tray
    staging: list[Tray]
    def __init__(self, shape: MailboxShape, region: NDArray[np.uint8], doorbells: tuple[Signal, ...]) -> None: ...
    def expect(self, requests: bool) -> None: ...
