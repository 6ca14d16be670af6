"""Builds one answer from its sampled tokens: what each token adds, and when the answer ends."""

from collections import deque

from msgspec.structs import replace

from rapidmoe.coordinator.chat import channels
from rapidmoe.coordinator.chat.parser import Ending, Parser
from rapidmoe.coordinator.chat.prompt import Prompt
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.text import Detokenizer
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.replies import Candidate, Choice, Delta, FinishReason, SampledToken
from rapidmoe.protocols.steps import Outcome
from rapidmoe.tokenizer.chat_template import END_THINK, THINK
from rapidmoe.tokenizer.tokenizer import Tokenizer

_DETOKENIZER_CONTEXT_TOKENS = 4


class Answer:
    """Detokenizes an answer, and parses it into reasoning, text and tool calls.

    Attributes:
        token_count: So many tokens have been pushed.
        reasoning_token_count: So many of those were reasoning, or opened or closed it.
        finish_reason: It is set once no further token is wanted.
        written_calls: After `flush`, it has the tool calls as the model wrote them, if the client got them all.
    """

    def __init__(self, vocabulary: Vocabulary, request: Generate, prompt: Prompt, *, max_tokens: int) -> None:
        self.token_count = 0
        self.reasoning_token_count = 0
        self.finish_reason: FinishReason | None = None
        self.written_calls = ""
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._request = request
        self._max_tokens = max_tokens
        self._thinking_budget = _thinking_budget(request, prompt)
        if request.logprobs is not None:
            # Logprobs need each token's bytes. If the tokenizer cannot give them, this refuses before any work is done.
            _ = vocabulary.llguidance_tokenizer
        stops = _stop_strings(request)
        parser_class = channels.ChannelParser if prompt.reasoning == "channels" else Parser
        self._parser = parser_class(
            reasoning=prompt.reasoning,
            stops=stops,
            tool_format=prompt.tool_format,
            tools=request.tools,
            constrained=request.constrained,
            may_call_several=request.may_call_several,
        )
        self._detokenizer = Detokenizer(
            self._tokenizer,
            context=prompt.tokens[-_DETOKENIZER_CONTEXT_TOKENS:],
            keep=_markers_to_parse(self._tokenizer, prompt, stops),
        )
        self._forced_tokens = deque[int]()
        self._deltas: list[Delta] = []

    def next_forced_mask(self) -> bytes | None:
        """Once the thinking budget is spent, returns a mask that allows only the next token of the closing tag.

        It returns None if no token is forced. Each call moves on by one token of the tag, so it must be called once for
        each token that is sampled.
        """
        budget_is_spent = self._thinking_budget is not None and self.token_count >= self._thinking_budget
        if not self._parser.in_reasoning:
            self._forced_tokens.clear()
        elif budget_is_spent and not self._forced_tokens and not self._detokenizer.is_within_character:
            self._forced_tokens.extend(self._tokenizer.encode(self._parser.reasoning_closer, add_special_tokens=False))
        if not self._forced_tokens:
            return None
        token = self._forced_tokens.popleft()
        # The mask has a bit for each token id, lowest first, and ends with the byte of the one bit that is set.
        return (1 << token).to_bytes(token // 8 + 1, "little")

    @property
    def most_drafts(self) -> int:
        """Returns the most drafts that the next step may check without passing the answer's limit or budget."""
        end = self._max_tokens
        if self._thinking_budget is not None and self._parser.may_reason:
            end = min(end, self._thinking_budget)
        return max(end - self.token_count - 1, 0)

    def is_ended_by(self, token: int) -> bool:
        return token in self._tokenizer.config.stop_tokens and not self._request.ignore_eos

    def push(self, outcome: Outcome, index: int = 0) -> Delta:
        """Adds one of an outcome's sampled tokens, and returns what the client may be told of it."""
        token = outcome.tokens[index]
        self.token_count += 1
        if self.is_ended_by(token):
            self.finish_reason = "stop"
            # A client of `echo` finds the prompt's logprobs by counting from the end, so every token needs its entry.
            return self._record(
                Delta(tokens=[token], logprobs=self._logprobs(outcome, index) if self._request.echo else [])
            )
        was_in_reasoning = self._parser.in_reasoning
        delta = self._parser.push(self._detokenizer.push(token), may_stop=self._may_stop)
        if was_in_reasoning or self._parser.in_reasoning or delta.reasoning:
            self.reasoning_token_count += 1
        if self._parser.stop is not None:
            self.finish_reason = "stop"
        elif self.token_count == self._max_tokens:
            self.finish_reason = "length"
        return self._record(replace(delta, tokens=[token], logprobs=self._logprobs(outcome, index)))

    def finish_empty(self) -> None:
        """Ends an answer that may have no tokens, once its prompt has been computed."""
        self.finish_reason = "length"

    def flush(self) -> Delta:
        """Returns what was held back, which includes all the tool calls whole."""
        ending = Ending.FINISHED if self.finish_reason == "stop" else Ending.CUT_SHORT
        delta = self._parser.push(self._detokenizer.pending_text(), ending, may_stop=self._may_stop)
        self.written_calls = self._parser.written_calls
        return self._record(delta)

    def choice(self) -> Choice:
        """Returns the whole answer, once it has been flushed."""
        whole = Delta.joined(self._deltas)
        reason = self.finish_reason or "cancelled"
        if self._parser.stop is not None:  # The text that `flush` added may have completed a stop string.
            reason = "stop"
        if reason == "stop" and whole.tool_calls:
            reason = "tool_calls"
        return Choice.of(whole, finish_reason=reason, stop=self._parser.stop)

    @property
    def _may_stop(self) -> bool:
        """Tells whether a stop string that the newest token completes ends the answer."""
        return self.token_count > self._request.min_tokens

    def _record(self, delta: Delta) -> Delta:
        """Keeps a delta for `choice` to join, and returns it."""
        self._deltas.append(delta)
        return delta

    def _logprobs(self, outcome: Outcome, index: int) -> list[SampledToken]:
        """Returns the one entry for the sampled token and its top alternatives, or none if they were not asked for."""
        if self._request.logprobs is None:
            return []
        piece = self._vocabulary.piece
        likeliest = outcome.likeliest[index]
        top = [Candidate(token=token, piece=piece(token), logprob=logprob) for token, logprob in likeliest]
        sampled = outcome.tokens[index]
        return [SampledToken(token=sampled, piece=piece(sampled), logprob=outcome.logprobs[index], top=top)]


def _thinking_budget(request: Generate, prompt: Prompt) -> int | None:
    """Returns the number of tokens after which the reasoning is closed, or None if it has no limit."""
    if request.thinking is False:
        return 0  # A template without a switch cannot keep the model from opening its reasoning.
    return prompt.effort_budget if request.thinking_budget is None else request.thinking_budget


def _stop_strings(request: Generate) -> list[str]:
    if request.schema is not None:
        return []  # The text is one JSON value, which a stop string could only break.
    if isinstance(request.stop, str):
        return [request.stop]
    return request.stop or []


def _markers_to_parse(tokenizer: Tokenizer, prompt: Prompt, stops: list[str]) -> set[str]:
    """Returns the spellings of the special tokens that the parser has to see."""
    markers = {spelling for stop in stops for spelling in tokenizer.escaper.markers_in(stop)}
    if prompt.reasoning in ("maybe", "open"):
        markers |= {THINK, END_THINK}
    elif prompt.reasoning == "channels":
        markers.update(channels.MARKERS)
    if prompt.tool_format:
        markers |= prompt.tool_format.markers
    return markers
