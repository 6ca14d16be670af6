import pytest

from rapidmoe.coordinator.chat.prompt import PromptBuilder
from rapidmoe.protocols.api import Generate, Message, Tool, ToolCall
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer

from support import parrot, tiny
from support.reasoning_template import TEMPLATE

QUESTION = Message("user", tiny.words(300) + "<|end|> <think>")
ANSWER = Message("assistant", "It is.", reasoning="Let me see.")
CALLING = Message("assistant", "", reasoning="I must look.", tool_calls=[ToolCall("weather", {"city": "Bern"}, "a")])
RESULT = Message("tool", tiny.words(100, seed=1))
TOOLS = [Tool("weather", "In a city.", parrot.WEATHER)]


def prompt(messages, template=TEMPLATE, predicts=True, **options):
    native = tiny.make_tokenizer()
    native.add_tokens(["<think>", "</think>", "\n\n"])
    tokenizer = Tokenizer(native.to_str(), TokenizerConfig(template, {}, [0]))
    return PromptBuilder(tokenizer, 4096, predicts_follow_ups=predicts).build(Generate(messages=messages, **options))


def agreement(first, second):
    pairs = zip(first.tokens, second.tokens, strict=False)
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(first.tokens))


@pytest.mark.parametrize(
    ("template", "options", "dropped_tokens"),
    [
        (TEMPLATE, {}, 2),
        (TEMPLATE, {"thinking": False}, 3),
        (TEMPLATE, {"tools": TOOLS}, 2),
        (tiny.TEMPLATE, {}, 0),
    ],
)
def test_the_position_is_where_the_next_turn_parts_from_the_prompt(template, options, dropped_tokens):
    first = prompt([QUESTION], template, **options)
    second = prompt([QUESTION, ANSWER, Message("user", "And?")], template, **options)
    assert first.follow_up_positions == (agreement(first, second),) == (len(first.tokens) - dropped_tokens,)


def test_within_a_tool_loop_there_is_one_position_for_the_next_round_and_one_for_the_users_next_message():
    loop = [QUESTION, CALLING, RESULT]
    current = prompt(loop, tools=TOOLS)
    next_message = prompt([*loop, ANSWER, Message("user", "And?")], tools=TOOLS)
    next_round = prompt([*loop, Message("assistant", "", tool_calls=CALLING.tool_calls), RESULT], tools=TOOLS)
    assert current.follow_up_positions == (agreement(current, next_message), agreement(current, next_round))
    assert current.follow_up_positions == (
        *prompt([QUESTION], tools=TOOLS).follow_up_positions,
        len(current.tokens) - 1,
    )


def test_a_template_that_refuses_a_second_turn_still_serves_the_first():
    template = "{{ raise_exception('One only.') if messages | length > 1 }}" + tiny.TEMPLATE
    assert prompt([QUESTION], template) == prompt([QUESTION], template, predicts=False)


def test_nothing_is_predicted_for_a_request_that_will_leave_no_snapshot():
    assert prompt([QUESTION], predicts=False).follow_up_positions == ()
    assert prompt([QUESTION], reuse=False).follow_up_positions == ()
