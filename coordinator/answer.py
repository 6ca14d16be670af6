"""One answer as it grows: what each drawn token adds, which tokens may come next, and when it ends."""

from collections import deque

from msgspec.structs import asdict, replace

from rapidmoe.coordinator.chat.grammar import Constraint, Vocabulary
from rapidmoe.coordinator.chat.parser import END_THINK, THINK, Parser
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.text import TextStream
from rapidmoe.protocols.api import Candidate, Completion, Delta, Drawn, FinishReason, Generate, Usage
from rapidmoe.protocols.steps import Outcome


class Answer:
    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt, limit: int) -> None:
        """May take a second, for a grammar."""
        self.length = 0
        self.reason: FinishReason | None = None
        self._request, self._limit, self._tokenizer = request, limit, vocabulary.tokenizer
        self._piece = vocabulary.piece
        if request.logprobs is not None:
            _ = vocabulary.guide  # or it refuses only after the first token
        self._constraint = Constraint(vocabulary, request, prompt) if request.constrained else None
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        self._parser = Parser(prompt.reasoning, stops, prompt.format, request.tools)
        markers = {THINK, END_THINK} if prompt.reasoning != "no" else set()
        markers |= prompt.format.markers if prompt.format else set()
        self._text = TextStream(self._tokenizer, prompt.tokens[-4:], markers)
        self._forced = deque[int]()
        self._deltas: list[Delta] = []

    def allowed(self) -> bytes | None:
        """See `Draw`. Once the thinking budget is spent, only the tokens that end the reasoning are."""
        spent = self._request.thinking_budget is not None and self.length >= self._request.thinking_budget
        if not self._parser.reasons:
            self._forced.clear()
        elif spent and not self._forced and not self._text.unfinished:
            self._forced += self._tokenizer.encode(END_THINK, framed=False)
        if self._forced:
            token = self._forced.popleft()
            return (1 << token).to_bytes(token // 8 + 1, "little")
        return self._constraint.allowed() if self._constraint else None

    def push(self, outcome: Outcome) -> Delta:
        (token,) = outcome.tokens
        self.length += 1
        if token in self._tokenizer.config.stop_tokens and not self._request.ignore_eos:
            self.reason = "stop"
            return self._keep(Delta(tokens=[token]))
        if self._constraint:
            self._constraint.advance(token)
        delta = self._parser.push(self._text.push(token))
        if self._parser.stop is not None or self.length == self._limit:
            self.reason = "length" if self._parser.stop is None else "stop"
        return self._keep(replace(delta, tokens=[token], logprobs=self._logprobs(outcome)))

    def flush(self) -> Delta:
        """What was held back. Calls beyond the one that was allowed are dropped."""
        delta = self._parser.push(self._text.rest(), final=True)
        return self._keep(delta if self._request.may_call_several else replace(delta, tool_calls=delta.tool_calls[:1]))

    def completion(self, usage: Usage) -> Completion:
        whole = Delta.joined(self._deltas)
        reason = "stop" if self._parser.stop is not None else self.reason or "cancelled"
        if reason == "stop" and whole.tool_calls:
            reason = "tool_calls"
        return Completion(**asdict(whole), finish_reason=reason, stop=self._parser.stop, usage=usage)

    def _keep(self, delta: Delta) -> Delta:
        self._deltas.append(delta)
        return delta

    def _logprobs(self, outcome: Outcome) -> list[Drawn]:
        if self._request.logprobs is None:
            return []
        top = [Candidate(token, self._piece(token), logprob) for token, logprob in outcome.likeliest]
        return [Drawn(outcome.tokens[0], self._piece(outcome.tokens[0]), outcome.logprobs[0], top)]
