"""Translates a request's reasoning effort into the one that a chat template knows, or else into a budget."""

from functools import cache
from typing import NamedTuple, get_args

from rapidmoe.protocols.api import ReasoningEffort
from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.chat_template import EFFORT_VARIABLE, ChatTemplate, reasoning_variables

_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
_BUDGET_TOKENS_BY_EFFORT = {"minimal": 256, "low": 1024, "medium": 4096}  # The higher efforts have no limit.
_USUAL_EFFORTS: tuple[ReasoningEffort, ...] = ("low", "medium", "high")
_UNKNOWN_EFFORT = "unknown_effort"


class _Levels(NamedTuple):
    """Describes the efforts that a template tells apart."""

    named: tuple[ReasoningEffort, ...]  # These are in ascending order.
    default_is_lowest: bool  # Without an effort, the template has a further level below the named ones.


def effort_budget(template: ChatTemplate, effort: ReasoningEffort | None) -> int | None:
    """Returns the tokens of reasoning that an effort allows. There is no limit if the model is told the effort."""
    if effort is None or _levels(template).named:
        return None
    return _BUDGET_TOKENS_BY_EFFORT.get(effort)


def template_effort(template: ChatTemplate, effort: ReasoningEffort | None) -> ReasoningEffort | None:
    """Returns the template's lowest effort that is at least `effort`, or else its highest. None means its default.

    An effort cannot be passed on as it is, since templates refuse an unknown one, or take it for their highest.
    """
    if effort is None:
        return None
    named, default_is_lowest = _levels(template)
    if not named or (default_is_lowest and _EFFORTS.index(effort) < _EFFORTS.index(named[0])):
        return None
    sufficient = [level for level in named if _EFFORTS.index(level) >= _EFFORTS.index(effort)]
    return sufficient[0] if sufficient else named[-1]


@cache
def _levels(template: ChatTemplate) -> _Levels:
    """Finds a template's efforts among its string constants, and tries them on a short conversation."""
    if EFFORT_VARIABLE not in template.variables:
        return _Levels(named=(), default_is_lowest=False)
    if _UNKNOWN_EFFORT in _sample_prompt(template, _UNKNOWN_EFFORT).lower():  # It copies any word into the prompt.
        return _Levels(named=_USUAL_EFFORTS, default_is_lowest=False)
    prompts = {effort: _sample_prompt(template, effort) for effort in _EFFORTS if effort in template.strings}
    return _Levels(
        named=tuple(effort for effort, prompt in prompts.items() if prompt),
        default_is_lowest=_sample_prompt(template, None) not in prompts.values(),
    )


def _sample_prompt(template: ChatTemplate, effort: str | None) -> str:
    """Renders a question with reasoning switched on. Returns the empty string if the template refuses the effort."""
    variables = reasoning_variables(thinking=True, effort=effort)
    try:
        return template.render([{"role": "user", "content": "Why?"}], **variables)
    except RequestError:
        return ""
