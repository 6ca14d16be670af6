"""The official client, which here also checks every reply against its own types."""

import json

import anthropic
import pytest

from support import parrot

HELLO = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Hello"}]}
IMAGE_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]}
TOOLS = [{"name": "weather", "input_schema": parrot.WEATHER, "cache_control": {"type": "ephemeral"}}]


@pytest.fixture
def official(scripted):
    with anthropic.Anthropic(
        base_url=scripted.url, api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, official):
    def streamed(**options):
        with official.messages.stream(**HELLO | options) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else lambda **options: official.messages.create(**HELLO | options)


def said(message):
    return [getattr(block, block.type) for block in message.content]


def test_thinking_comes_in_a_block_before_the_text(ask):
    message = ask(thinking={"type": "enabled", "budget_tokens": 1024}, metadata={"user_id": "u"})
    assert said(message) == [parrot.REASONING, parrot.GREETING]
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", 11)


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        ({"type": "disabled"}, [parrot.PLAIN]),
        ({"type": "enabled", "budget_tokens": 1}, ["I should", parrot.GREETING]),
        ({"type": "adaptive", "display": "omitted"}, ["", parrot.GREETING]),
    ],
)
def test_thinking_can_be_switched_off_cut_short_or_left_out(ask, thinking, expected):
    assert said(ask(thinking=thinking)) == expected


def test_each_ending_is_named(ask):
    stopped = ask(stop_sequences=["END"])
    assert (said(stopped)[1], stopped.stop_reason, stopped.stop_sequence) == ("Привет 🦆 and ", "stop_sequence", "END")
    assert ask(max_tokens=2).stop_reason == "max_tokens"


def test_a_begun_answer_is_continued(ask):
    assert said(ask(messages=[*HELLO["messages"], {"role": "assistant", "content": "Hi "}])) == ["there."]


def test_a_tool_round_trip_and_its_token_count(ask, official, scripted):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = ask(tools=TOOLS, system=system)
    thought, text, use = asked.content
    assert (asked.stop_reason, thought.thinking, text.text) == ("tool_use", "Weather, then.", "Let me look.")
    assert (use.name, use.input) == ("weather", {"city": "Zürich"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun"}]}
    again = {
        "tools": TOOLS,
        "system": system,
        "messages": [*HELLO["messages"], {"role": "assistant", "content": asked.content}, result],
    }
    reply = ask(**again)
    assert said(reply) == [parrot.SUNNY]
    turns = [{"role": "system", "content": "Be brief."}, *HELLO["messages"]]
    turns += [{"role": "assistant", "content": text.text, "tool_calls": [{"name": use.name, "arguments": use.input}]}]
    with scripted.client() as client:
        tools = [{"name": "weather", "parameters": parrot.WEATHER}]
        expected = len(client.tokenize(messages=[*turns, {"role": "tool", "content": "Sun"}], tools=tools))
    assert official.messages.count_tokens(model="any", **again).input_tokens == expected
    assert reply.usage.cache_read_input_tokens == expected - reply.usage.input_tokens >= 96


def test_an_agents_bookkeeping_neither_reaches_the_model_nor_spoils_reuse(ask):
    def with_header(number):
        texts = f"x-anthropic-billing-header: cch={number};", "You are an agent. " * 9
        edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
        tools = [TOOLS[0] | {"defer_loading": False, "input_examples": [{"city": "Oslo"}]}]
        system = [{"type": "text", "text": text} for text in texts]
        return ask(system=system, tools=tools, extra_body={"context_management": {"edits": edits}}).usage

    with_header(1)
    assert with_header(2).input_tokens <= 32


def test_a_forced_tool_and_an_output_format_are_enforced(ask):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    tools, off = [*TOOLS, {"name": "count", "input_schema": schema}], {"type": "disabled"}
    (use,) = ask(tools=tools, tool_choice={"type": "tool", "name": "count"}, thinking=off).content
    assert (use.name, use.input) == ("count", {"n": 7})
    thought, text = said(ask(output_config={"format": {"type": "json_schema", "schema": schema}}))
    assert (thought, json.loads(text)) == (parrot.REASONING, {"n": 7})


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "only text.*image"),
        ({"messages": [{"role": "user", "content": [IMAGE_RESULT]}]}, "only text.*image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"container": "a"}, "`container` is not supported"),
        ({"tool_choice": {"type": "any"}}, "not in `tools`"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(ask, fields, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint) as caught:
        ask(extra_body=fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
