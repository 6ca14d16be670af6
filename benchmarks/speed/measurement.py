"""Defines what each part of the benchmark is given, and what it yields."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from peers import Peer

from rapidmoe.weights.kinds import Kind

RAPIDMOE = "RapidMoE"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the command line's settings."""

    parts: list[str]
    peers: list[Peer]
    gguf: Path | None  # The peers run Granite from this file, and so does RapidMoE in the `gguf` part.
    text: Path | None  # Granite's prompts are cut from this file.
    model: str
    cpus: tuple[int, ...]  # Every engine runs one thread on each of these.
    rounds: int
    type_rounds: int  # This and the rest are for the `types` part.
    types: list[Kind]
    experts: int
    prompt_tokens: int

    @property
    def threads(self) -> int:
        return len(self.cpus)


class Timing(NamedTuple):
    """Holds the time that one engine took over a piece of work, in one round."""

    work: str
    engine: str
    seconds: float


class Figure(NamedTuple):
    """Holds a result that is not a time, such as a bandwidth. It is compared with no peer."""

    work: str
    unit: str
    value: float


class TypeTiming(NamedTuple):
    """Holds the times that one engine took in experts of one type, in one round."""

    kind: Kind
    engine: str
    token_s: float
    prompt_s: float


class AttentionPart(StrEnum):
    """Names what is timed for a form of sparse attention."""

    SPARSE = "Sparse"  # This is the attention itself, once the tokens are chosen.
    SCAN = "Indexer"
    DENSE = "Dense"  # The same heads attend to every token.


class AttentionTiming(NamedTuple):
    """Holds the time that one token took in one layer, in one round."""

    form: str
    part: AttentionPart
    context_tokens: int
    seconds: float


Measurement = Timing | Figure | TypeTiming | AttentionTiming


def warm_mean(sample: Callable[[], float], count: int) -> float:
    """Returns the mean of `count` samples, after one more that warms up and is not counted."""
    sample()
    return statistics.mean(sample() for _ in range(count))
