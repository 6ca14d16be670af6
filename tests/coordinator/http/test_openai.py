"""The official client, which here also checks every reply against its own types."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support import parrot, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": parrot.WEATHER}}]


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    degrees: int = pydantic.Field(ge=-9, le=40)


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=["whole", "streamed"])
def chat(request, scripted):
    def ask(**options):
        if request.param == "whole":
            return client.chat.completions.create(**HELLO | options)
        with client.chat.completions.stream(**HELLO | options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    with connect(scripted) as client:
        yield ask


def test_reasoning_that_the_prompt_opened_is_apart_and_split_characters_are_whole(chat):
    reply = chat()
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == (parrot.REASONING, parrot.GREETING)
    assert (reply.model, choice.message.role, choice.finish_reason) == ("parrot", "assistant", "stop")
    assert reply.usage.total_tokens - reply.usage.prompt_tokens == reply.usage.completion_tokens == 11


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_switched_off(chat, switch):
    message = chat(extra_body=switch).choices[0].message
    assert (message.content, getattr(message, "reasoning_content", None)) == (parrot.PLAIN, None)


def test_a_stop_string_that_is_split_across_tokens_is_never_shown(chat):
    (choice,) = chat(stop=["END", "greet"]).choices
    assert (choice.message.content, choice.finish_reason) == ("Привет 🦆 and ", "stop")


def test_a_tool_round_trip(chat):
    (asked,) = chat(tools=TOOLS).choices
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, asked.message.content) == ("tool_calls", "Let me look.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Sun"}]}
    reply = chat(tools=TOOLS, messages=[*HELLO["messages"], asked.message.model_dump(), result])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (parrot.SUNNY, "stop")
    assert reply.usage.prompt_tokens_details.cached_tokens >= 96
    assert chat(tools=TOOLS, tool_choice="none").choices[0].message.content == parrot.GREETING


def test_a_round_trip_with_legacy_functions(chat):
    functions = [TOOLS[0]["function"]]
    (asked,) = chat(functions=functions, function_call="auto").choices
    call = asked.message.function_call
    assert (asked.finish_reason, asked.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    messages = [*HELLO["messages"], asked.message.model_dump(), {"role": "function", "name": "weather", "content": ""}]
    assert chat(functions=functions, messages=messages).choices[0].message.content == parrot.SUNNY


def test_a_named_tool_is_called_with_arguments_of_its_type(chat):
    choice = {"type": "function", "function": {"name": "Forecast"}}
    tools = [*TOOLS, openai.pydantic_function_tool(Forecast)]
    (call,) = chat(tools=tools, tool_choice=choice, reasoning_effort="none").choices[0].message.tool_calls
    assert call.function.name == "Forecast"
    Forecast.model_validate_json(call.function.arguments)


def test_logprobs_spell_the_text_even_where_a_token_is_part_of_a_character(chat):
    drawn = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in drawn).decode().endswith(f"</think>\n\n{parrot.GREETING}")
    assert all(each.top_logprobs[0].token == each.token and len(each.top_logprobs) == 2 for each in drawn)


def test_a_random_model_is_held_to_a_schema(server):
    with connect(server) as client:
        found = [client.chat.completions.parse(**HELLO, response_format=Forecast, seed=seed) for seed in range(8)]
    assert len({reply.choices[0].message.parsed.degrees for reply in found}) > 1


@pytest.mark.parametrize("prompt", ["the river", ["the river"], "ids", ["ids"]])
def test_completions_are_those_of_the_wire_streamed_or_not(server, client, prompt):
    ids = tiny.make_tokenizer().encode("the river").ids
    prompt = ids if prompt == "ids" else [ids] if prompt == ["ids"] else prompt
    common = {
        "seed": 3,
        "temperature": 1.5,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
        "logprobs": 2,
    }
    own = {"refine": tiny.MAX_REFINE, "top_k": 50, "ignore_eos": True}
    expected = client.generate(tokens=ids, max_tokens=16, **common, **own)
    with connect(server) as official:
        reply = official.completions.create(model="any", prompt=prompt, extra_body=own, **common)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as lax:  # its own type forbids unfinished chunks
        chunks = list(lax.completions.create(model="any", prompt=prompt, extra_body=own, stream=True, **common))
    for choices in (reply.choices, [chunk.choices[0] for chunk in chunks]):
        assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (expected.text, "length")
        assert [p for choice in choices for p in choice.logprobs.token_logprobs] == [
            d.logprob for d in expected.logprobs
        ]
    assert reply.usage.mean_refined == pytest.approx(tiny.FULL_REFINE)


def test_a_stream_can_carry_the_usage_so_far_in_every_piece(server):
    request = {"model": "any", "prompt": [5, 6, 7], "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def usages(**options):
            stream = client.completions.create(**request, stream=True, stream_options={"include_usage": True} | options)
            return [chunk.usage for chunk in stream if chunk.usage]

        assert len(usages()) == 1
        running = usages(continuous_usage_stats=True)
    counts = [usage.completion_tokens for usage in running]
    assert 0 < counts[0] < counts[-1] == 200
    assert counts == sorted(counts)
    assert all(usage.prompt_tokens == 3 and usage.mean_refined > 0 for usage in running)


def test_the_one_model_is_listed_and_answers_to_any_name(server):
    with connect(server) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("a/b").id] == ["tiny"]


def test_fields_that_cannot_change_the_answer_are_accepted(chat):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "n": 1, "logit_bias": {}, "seed": None}
    assert chat(**harmless, response_format={"type": "text"}).choices[0].message.content == parrot.GREETING


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"n": 129}, "128 choices"),
        ({"echo": True}, "`echo` is not supported.*/v1/completions"),
        ({"mirostat": 2}, "`mirostat` is not supported"),
        ({"functions": [{"name": "a"}], "tools": TOOLS}, "`functions` is not supported.*in `tools`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only.*messages.0.*an image"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "`messages` is required"),
        ({"tools": [{"type": "custom"}]}, "custom"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "b"}}}, "not in `tools`"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 10**30}, "seed"),
        ({"top_k": 10**30}, "top_k"),
        ({"refine": 9}, "from 0 to 6"),
        ({"reasoning_effort": "high", "thinking": False}, "both on and off"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ],
)
def test_anything_else_is_refused_by_name_before_a_stream_begins(chat, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        chat(extra_body=fields)


def test_a_prompt_longer_than_the_pool_is_refused_with_both_numbers(server):
    with connect(server) as client, pytest.raises(openai.BadRequestError, match=r"5000 tokens.*4096") as caught:
        client.completions.create(model="any", prompt=[4] * 5000, stream=True)
    assert caught.value.code == "context_length_exceeded"
