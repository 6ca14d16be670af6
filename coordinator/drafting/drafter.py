"""Chooses one sequence's drafts for each step, from how often its earlier guesses were right."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidmoe.coordinator.drafting.lookup import PromptLookup
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.steps import MAX_GRAPH_ROWS

MAX_DRAFTS = 15
# A guess is first taken to be right this often. Lookups go by their match: under 4 tokens, under 8, 16, 32, and more.
_LOOKUP_PRIORS = (0.25, 0.45, 0.7, 0.88, 0.95)
# The MTP head's go by their depth, given that those before were right.
_MTP_PRIORS = (0.8, 0.65, 0.55)
_PRIOR_WEIGHT = 4  # A prior counts as this many guesses.
_MEMORY = 0.99  # Every token shrinks the weight of earlier guesses by this factor.
_MIN_SPEEDUP = 1.05  # Drafts are left out unless they promise this, as their chances and costs are only estimates.


class DraftSettings(NamedTuple):
    """Says which drafts a server uses, and whether a rejection makes the accepted tokens run again."""

    by_lookup: bool = False
    by_mtp: bool = False
    reruns: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "DraftSettings":
        return cls(by_lookup=plan.drafts_by_lookup, by_mtp=plan.drafts_by_mtp, reruns=plan.state_slots > 0)


class Load(NamedTuple):
    """Describes the next step: it has about so many decoding `sequences`, and takes rows ** `cost_exponent`."""

    sequences: int
    cost_exponent: float


class _HitRates:
    """Estimates, for each kind of guess, the chance that it is right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits = [0.0] * len(priors)
        self._guesses = [0.0] * len(priors)

    def chances(self) -> list[float]:
        counts = zip(self._priors, self._hits, self._guesses, strict=True)
        return [(hits + _PRIOR_WEIGHT * prior) / (guesses + _PRIOR_WEIGHT) for prior, hits, guesses in counts]

    def count(self, kind: int, is_right: bool) -> None:
        self._hits = [_MEMORY * hits for hits in self._hits]
        self._guesses = [_MEMORY * guesses for guesses in self._guesses]
        self._hits[kind] += is_right
        self._guesses[kind] += 1


class _Choice(NamedTuple):
    """Holds a number of drafts, and the factor by which they are expected to raise the server's speed."""

    speedup: float
    drafts: int


class Drafter:
    """Drafts for one sequence. It scores every guess against the token that comes, whether the guess was sent or not.

    So it notices when drafts begin to pay again, at no cost.
    """

    def __init__(self, prompt: Iterable[int], settings: DraftSettings) -> None:
        self._settings = settings
        self._lookup = PromptLookup(prompt) if settings.by_lookup else None
        self._lookup_rates = _HitRates(_LOOKUP_PRIORS)
        self._mtp_rates = _HitRates(_MTP_PRIORS)
        self._from_mtp: Sequence[int] = ()

    def follow(self, tokens: Sequence[int], from_mtp: Sequence[int]) -> None:
        """Takes the tokens that a step has sampled, and the MTP head's guesses at those that follow."""
        for depth, (guess, token) in enumerate(zip(self._from_mtp, tokens, strict=False)):
            self._mtp_rates.count(depth, guess == token)
            if guess != token:
                break
        self._from_mtp = from_mtp
        if lookup := self._lookup:
            for token in tokens:
                if lookup.matched:
                    self._lookup_rates.count(_kind_of_match(lookup.matched), lookup.continuation(1) == [token])
                lookup.append(token)

    def propose(self, load: Load, most: int) -> Sequence[int]:
        """Returns the drafts that promise the most speed, of which there are at most `most` and often none."""
        most = min(most, MAX_DRAFTS, MAX_GRAPH_ROWS // load.sequences - 1)
        best = _Choice(speedup=1.0, drafts=0)
        guesses = self._from_mtp
        if guesses:
            best = self._choose(self._mtp_rates.chances()[: min(len(guesses), most)], load)
        if self._lookup and self._lookup.matched:
            looked_up = self._lookup.continuation(most)
            by_kind = self._lookup_rates.chances()
            chances = [by_kind[_kind_of_match(self._lookup.matched + index)] for index in range(len(looked_up))]
            if (choice := self._choose(chances, load)).speedup > best.speedup:
                return looked_up[: choice.drafts]
        return guesses[: best.drafts]

    def wanted_from_mtp(self, load: Load) -> int:
        """Returns how many tokens the MTP head is to guess next. It guesses one even if that will only be scored."""
        return max(self._choose(self._mtp_rates.chances(), load).drafts, 1) if self._settings.by_mtp else 0

    def _choose(self, chances: Sequence[float], load: Load) -> _Choice:
        """Returns how many drafts to check, if each is right with its chance once those before it are."""
        best = _Choice(speedup=1.0, drafts=0)
        reached = 1.0  # This is the chance that all the drafts so far are right.
        tokens = float(load.sequences)
        rows = float(load.sequences)
        for count, chance in enumerate(chances, 1):
            rows += 1
            if self._settings.reruns:
                rows += reached * (1 - chance) * count
            reached *= chance
            tokens += reached
            speedup = (tokens / load.sequences) / (rows / load.sequences) ** load.cost_exponent
            # The other sequences of the step add their own gains.
            if speedup > best.speedup and speedup**load.sequences >= _MIN_SPEEDUP:
                best = _Choice(speedup=speedup, drafts=count)
        return best


def _kind_of_match(matched: int) -> int:
    return min(matched.bit_length() - 2, len(_LOOKUP_PRIORS) - 1)
