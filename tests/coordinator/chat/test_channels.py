"""Answers in the harmony format: how their messages are sorted, and what a client of a server gets."""

import anthropic
import openai
import pytest

from rapidmoe.coordinator.chat.channels import ChannelParser
from rapidmoe.coordinator.chat.parser import Ending
from rapidmoe.coordinator.chat.tools import FORMATS
from rapidmoe.protocols.api import Tool

from support import parrot
from support.floats import convert_quietly
from support.launch import Server
from support.qwen35_chat import parsed

NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.time <|constrain|>json<|message|>"


def however_cut(text, stops=(), constrained=False):
    results = []
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = ChannelParser("channels", stops, FORMATS["harmony"], [Tool("time")], constrained)
        results.append(parsed([*map(parser.push, pieces), parser.push("", Ending.FINISHED)]))
    assert results == [results[0]] * len(results)
    return results[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL} Yes <b>", ("Hm.", " Yes <b>", [])),
        (
            f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>commentary<|message|>C{NEXT}{FINAL}D",
            ("A\n\nB", "C\n\nD", []),
        ),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", ("Hm.", "", [])),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.", ("Hm.", "", [])),
        ("No header at all.", ("", "No header at all.", [])),
        (
            f'{ANALYSIS}Say to=functions.time{NEXT}{CALL}{{"a": "<|end|>"}}',
            ("Say to=functions.time", "", [("time", {"a": "<|end|>"})]),
        ),
        (" to=functions.time<|channel|>analysis<|message|>{}", ("", "", [("time", {})])),
        ("<|channel|>commentary to=time json<|message|>{}", ("", "", [("time", {})])),
        (f"{CALL}{{}}{NEXT}{CALL}{{}}", ("", "", [("time", {})] * 2)),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        (f'{CALL}{{"a": 1}}, "b": 2}}', ("", 'to=functions.time <|constrain|>json<|message|>{"a": 1}, "b": 2}', [])),
    ],
)
def test_messages_are_sorted_by_their_headers_wherever_the_stream_is_cut(text, expected):
    assert however_cut(text) == expected


def test_a_stop_string_applies_to_the_answer_and_not_to_the_reasoning():
    assert however_cut(f"{ANALYSIS}A. B{NEXT}{FINAL}C. D", stops=["."]) == ("A. B", "C", [])


def test_constrained_json_may_spell_out_the_end_of_a_message():
    assert however_cut(f'{FINAL}"<|end|>"', constrained=True) == ("", '"<|end|>"', [])


TEMPLATE = """{# <|channel|>analysis <|call|> #}{{ tools | tojson }}
{%- for message in messages %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>{% endfor -%}
<|start|>assistant{{ '<|asked|>' if tools and messages[-1].role == 'user' else '<|told|>' }}"""
# A token has only one successor, so ordinary tokens spell out the markers that come again.
SCRIPTS = [
    [
        "<|told|>",
        "<|channel|>",
        "analysis",
        "<|message|>",
        "Hm.",
        "<|end|>",
        "<|start|>",
        f"assistant{FINAL}Hi",
        "<|return|>",
    ],
    ["<|asked|>", f"{ANALYSIS}Ask.<|e", f"nd|><|start|>assistant{CALL}", '{"zone": 1}', "<|call|>"],
]
SPECIAL_TOKENS = ["<|asked|>", "<|told|>", "<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]


@pytest.mark.slow
def test_a_server_answers_both_apis_in_the_harmony_format(tmp_path, calibration):
    """The checkpoint's files name `<|end|>` as its only end token."""
    checkpoint = parrot.write_scripted(tmp_path / "parrot", TEMPLATE, SCRIPTS, SPECIAL_TOKENS)
    question = {"model": "any", "max_tokens": 99, "messages": [{"role": "user", "content": "Hello"}]}
    parameters = {"type": "object", "additionalProperties": False}
    with Server(convert_quietly(checkpoint, tmp_path / "bundle", calibration), http=0) as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            (choice,) = client.chat.completions.create(**question).choices
            assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Hi")
            assert choice.finish_reason == "stop"

            tools = [{"type": "function", "function": {"name": "time", "parameters": parameters}}]
            with client.chat.completions.stream(**question, tools=tools) as stream:
                (choice,) = stream.get_final_completion().choices
            assert (choice.message.reasoning_content, choice.finish_reason) == ("Ask.", "tool_calls")
            assert choice.message.tool_calls[0].function.arguments == '{"zone":1}'

            forced = {"tools": tools, "tool_choice": "required", "extra_body": {"thinking_budget": 0}}
            (choice,) = client.chat.completions.create(**question, **forced).choices
            assert choice.message.tool_calls[0].function.arguments == "{}"

        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
            tools = [{"name": "time", "input_schema": parameters}]
            thinking, call = client.messages.create(**question, tools=tools).content
            assert (thinking.thinking, call.name, call.input) == ("Ask.", "time", {"zone": 1})

            result = {"type": "tool_result", "tool_use_id": call.id, "content": "Noon"}
            question["messages"] += [
                {"role": "assistant", "content": [thinking, call]},
                {"role": "user", "content": [result]},
            ]
            with client.messages.stream(**question, tools=tools) as stream:
                thinking, text = stream.get_final_message().content
            assert (thinking.thinking, text.text) == ("Hm.", "Hi")
