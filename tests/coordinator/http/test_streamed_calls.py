"""The official clients follow a model that writes a file as an argument between tags."""

import json

import anthropic
import openai
import pytest
from tokenizers import pre_tokenizers

from support import parrot, tiny
from support.call_pieces import checked_answer
from support.floats import convert_quietly
from support.launch import Server

pytestmark = pytest.mark.slow

TEMPLATE = """{# <tool_call> <function= #}{{ tools | tojson }}
{%- for message in messages %}<|role|>{{ message.content }}{% endfor -%}
{{ '<|slip|>' if messages[-1].content == 'Slip.' else '<|write|>' }}"""
LINES = [f'  print("{number} \\ < 2")\n' for number in range(30)]
FILE = "".join(LINES) + "🦆 "
DUCK = list(pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("🦆")[0][0])
BROKEN_CALL = "<tool_call>\n<function=save>\n<parameter=text>\nhalf\n</parameter>\nof it\n"
SECOND_CALL = "<tool_call>\n<function=save>\n<parameter=text>\n12\n</parameter>\n</function>\n</tool_call>"
SCRIPTS = [
    [
        *("<|write|>", "I will save it.\n<tool_", "call>\n<function=save>\n<parameter=te", "xt>\n", *LINES, *DUCK),
        *(" \n</param", "eter>\n</function>\n</tool_call>\n", SECOND_CALL, tiny.CONTROLS[0]),
    ],
    ["<|slip|>", BROKEN_CALL, SECOND_CALL],
]
ARGUMENTS = [{"text": FILE}, {"text": "12"}]
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
CUT_TOKENS = 8  # This ends the answer after five lines of the file.


def question(content="Write.", max_tokens=99):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}


@pytest.fixture(scope="module")
def writer(tmp_path_factory, calibration):
    folder = tmp_path_factory.mktemp("writer")
    checkpoint = parrot.write_scripted(folder / "parrot", TEMPLATE, SCRIPTS, ["<|write|>", "<|slip|>"])
    # A lone worker would run ahead, and the tokens of each burst would share a fragment.
    with Server(convert_quietly(checkpoint, folder / "bundle", calibration), devices="cpu,cpu", http=0) as server:
        yield server


@pytest.fixture
def chat(writer):
    """Returns the whole choice, the one that the client accumulates from a stream, and that stream's fragments."""

    def ask(**fields):
        fields |= {
            "model": "any",
            "tools": [{"type": "function", "function": {"name": "save", "parameters": PARAMETERS}}],
        }
        with client.chat.completions.stream(**fields) as stream:
            fragments = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
            (streamed,) = stream.current_completion_snapshot.choices
        (whole,) = client.chat.completions.create(**fields).choices
        assert (streamed.message.content, streamed.finish_reason) == (whole.message.content, whole.finish_reason)
        return whole, streamed, fragments

    with openai.OpenAI(base_url=f"{writer.url}/v1", api_key="none", max_retries=0) as client:
        yield ask


@pytest.fixture
def official(writer):
    with anthropic.Anthropic(base_url=writer.url, api_key="none", max_retries=0) as client:
        yield client


def arguments_of(choice):
    return [call.function.arguments for call in choice.message.tool_calls or []]


def test_the_wire_has_a_piece_for_each_line(writer):
    with writer.client() as client:
        stream = client.stream(**question(), tools=[{"name": "save", "parameters": PARAMETERS}])
        deltas = list(stream)
    assert [call.arguments for call in stream.completion.tool_calls] == ARGUMENTS
    assert checked_answer(deltas).tool_calls == stream.completion.tool_calls == deltas[-1].tool_calls
    assert sum(bool(delta.call_pieces) for delta in deltas) > len(LINES)


def test_openais_client_joins_the_fragments_to_the_whole_replys_arguments(chat):
    whole, streamed, fragments = chat(**question())
    assert arguments_of(streamed) == arguments_of(whole)
    assert list(map(json.loads, arguments_of(whole))) == ARGUMENTS
    assert [(call.function.name, len(call.id)) for call in streamed.message.tool_calls] == [("save", 9)] * 2
    assert len(fragments) > len(LINES) / 2


def test_openais_client_gets_no_valid_json_for_an_unfinished_call(chat):
    whole, streamed, _ = chat(**question(max_tokens=CUT_TOKENS))
    assert (whole.finish_reason, arguments_of(whole)) == ("length", [])
    assert whole.message.content.endswith(LINES[4])
    assert json.loads(arguments_of(streamed)[0] + '\\n"}') == {"text": "".join(LINES[:5])}

    whole, streamed, _ = chat(**question("Slip."))
    assert (whole.message.content, arguments_of(whole)) == (BROKEN_CALL.rstrip(), ['{"text":"12"}'])
    assert arguments_of(streamed) == ['{"text":"half', '{"text":"12"}']


def test_anthropics_client_joins_the_fragments_to_the_whole_replys_input(official):
    fields = question() | {"model": "any", "tools": [{"name": "save", "input_schema": PARAMETERS}]}
    with official.messages.stream(**fields) as stream:
        fragments = [event.partial_json for event in stream if event.type == "input_json"]
        streamed = stream.get_final_message()
    for message in (streamed, official.messages.create(**fields)):
        text, *calls = message.content
        assert (text.text, [call.input for call in calls]) == ("I will save it.", ARGUMENTS)
        assert message.stop_reason == "tool_use"
    assert len(fragments) > len(LINES) / 2


@pytest.mark.parametrize("fields", [question(max_tokens=CUT_TOKENS), question("Slip.")], ids=["cut", "malformed"])
def test_anthropics_tool_runner_never_runs_an_unfinished_call(official, fields):
    saved = []

    @anthropic.beta_tool
    def save(text: str = "") -> str:
        """Saves a text."""
        saved.append(text)
        return "Saved."

    runner = official.beta.messages.tool_runner(
        model="any", tools=[save], stream=True, run_tools_eagerly=True, max_iterations=1, **fields
    )
    message = runner.until_done()
    assert message.stop_reason == "max_tokens"
    assert "tool_use" in [block.type for block in message.content]
    assert set(saved) <= {"12"}
