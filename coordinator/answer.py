"""One answer as it grows: what each drawn token adds, and when it ends."""

from collections import deque

from msgspec.structs import asdict, replace

from rapidmoe.coordinator.chat.parser import Ending, Parser
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.text import TextStream
from rapidmoe.protocols.api import Candidate, Completion, Delta, Drawn, FinishReason, Generate, Usage
from rapidmoe.protocols.steps import Outcome
from rapidmoe.tokenizer.chat_template import END_THINK, THINK


class Answer:
    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt, limit: int) -> None:
        self.length = 0
        self.reason: FinishReason | None = None
        self.written_calls = ""  # After `flush`, it has the calls as the model wrote them, if the client got them all.
        self._request = request
        self._limit = limit
        self._tokenizer = vocabulary.tokenizer
        self._piece = vocabulary.piece
        if request.logprobs is not None:
            _ = vocabulary.guide  # or it refuses only after the first token
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        if request.schema is not None:
            stops = []  # The text is one JSON value, which a stop string could only break.
        self._parser = Parser(prompt.reasoning, stops, prompt.format, request.tools, request.constrained)
        markers = {spelling for stop in stops for spelling in self._tokenizer.spellings_in(stop)}
        if prompt.reasoning != "no":
            markers |= {THINK, END_THINK}
        if prompt.format:
            markers |= prompt.format.markers
        self._text = TextStream(self._tokenizer, prompt.tokens[-4:], markers)
        self._forced = deque[int]()
        self._deltas: list[Delta] = []

    def forced(self) -> bytes | None:
        """Once the thinking budget is spent, returns a mask of the next token that ends the reasoning."""
        # A template without a switch cannot keep the model from opening its reasoning, but it can be closed at once.
        budget = 0 if self._request.thinking is False else self._request.thinking_budget
        spent = budget is not None and self.length >= budget
        if not self._parser.reasons:
            self._forced.clear()
        elif spent and not self._forced and not self._text.unfinished:
            self._forced += self._tokenizer.encode(END_THINK, framed=False)
        if not self._forced:
            return None
        token = self._forced.popleft()
        return (1 << token).to_bytes(token // 8 + 1, "little")

    def push(self, outcome: Outcome) -> Delta:
        (token,) = outcome.tokens
        self.length += 1
        if token in self._tokenizer.config.stop_tokens and not self._request.ignore_eos:
            self.reason = "stop"
            return self._keep(Delta(tokens=[token]))
        delta = self._parser.push(self._text.push(token))
        if self._parser.stop is not None or self.length == self._limit:
            self.reason = "length" if self._parser.stop is None else "stop"
        return self._keep(replace(delta, tokens=[token], logprobs=self._logprobs(outcome)))

    def flush(self) -> Delta:
        """Returns what was held back. If only one call is allowed, the answer ends with the first."""
        delta = self._parser.push(self._text.rest(), Ending.FINISHED if self.reason == "stop" else Ending.CUT_SHORT)
        if len(delta.tool_calls) > 1 and not self._request.may_call_several:
            return self._keep(replace(delta, tool_calls=delta.tool_calls[:1]))
        self.written_calls = self._parser.written_calls
        return self._keep(delta)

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
