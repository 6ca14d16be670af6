"""Each SDK runs its examples from docs/clients.md against the scripted model."""

import socket

import pytest

from support import parrot
from support.clients import Clients
from support.floats import convert_quietly
from support.launch import Server

pytestmark = pytest.mark.clients

# All five SDKs are built on these two, except for LiteLLM's anthropic/ provider.
VALIDATE_EVERY_REPLY = """
import anthropic._base_client, openai._base_client

for module in anthropic._base_client, openai._base_client:
    module.BaseClient._strict_response_validation = property(lambda _: True, lambda *_: None)
"""
# Some SDKs make their tools strict. The grammar then spells the call in small tokens, up to the argument's quote.
END_OF_STRICT_CALL = ['"', 'Zürich"}}\n', "</tool_call>"]
END_OF_EXAMPLE = "-- end of an example --"
TOO_LONG = """
import litellm

for model in "openai/local", "anthropic/local":
    for stream in False, True:
        try:
            litellm.completion(model=model, messages=[{"role": "user", "content": "7 " * 2000}], stream=stream)
        except litellm.ContextWindowExceededError as error:
            print("raised:", model, stream, "prompt is too long" in str(error))
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory, calibration):
    """The scripted model, with a context so short that an answer which leaves the script soon ends."""
    folder = tmp_path_factory.mktemp("parrot")
    checkpoint = parrot.write_checkpoint(folder / "parrot", more_scripts=[END_OF_STRICT_CALL])
    with Server(convert_quietly(checkpoint, folder / "bundle", calibration), context=1024, http=0) as server:
        yield server.port


@pytest.fixture
def clients(port, tmp_path, guard):
    return Clients(port, tmp_path, guard)


def assert_round_trips(clients, examples):
    """Runs the examples in one process. Each must call the tool once, and then print the model's answer."""
    script = VALIDATE_EVERY_REPLY + "".join(f"{example}\nprint({END_OF_EXAMPLE!r})\n" for example in examples)
    outputs = clients.run("python", "-c", script).split(END_OF_EXAMPLE)[:-1]
    assert len(outputs) == len(examples)
    for output in outputs:
        _, *after_calls = output.split("Looking up Zürich\n")
        assert [text.strip() for text in after_calls] == [parrot.SUNNY]


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "OpenAI Agents SDK"])
def test_an_sdk_makes_a_tool_round_trip_whole_and_streamed(clients, sdk):
    whole, streamed = clients.examples(sdk, "python")
    assert_round_trips(clients, [whole, streamed])


@pytest.mark.parametrize(
    ("sdk", "models"),
    [
        ("pydantic-ai", ["openai:local", "openai-chat:local", "anthropic:local"]),
        ("LiteLLM", ["openai/local", "anthropic/local", "openai/responses/local"]),
    ],
    ids=["pydantic-ai", "LiteLLM"],
)
def test_an_sdk_with_several_providers_makes_the_round_trips_through_all_three_apis(clients, sdk, models):
    whole, streamed = clients.examples(sdk, "python")
    assert models[0] in whole
    examples = [example.replace(models[0], model) for model in models for example in (whole, streamed)]
    assert_round_trips(clients, examples)


def test_litellm_recognizes_a_prompt_that_is_too_long_on_either_api(clients):
    raised = [line for line in clients.run("python", "-c", TOO_LONG).splitlines() if line.startswith("raised:")]
    assert raised == [
        f"raised: {provider}/local {stream} True" for provider in ("openai", "anthropic") for stream in (False, True)
    ]


@pytest.mark.parametrize(("host", "attempt"), [("127.0.0.1", "connect to"), ("localhost", "look up")])
def test_a_client_that_tries_another_connection_fails_even_if_it_hides_the_error(clients, host, attempt):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        script = f"import socket\ntry: socket.create_connection(({host!r}, {port}))\nexcept OSError: pass"
        with pytest.raises(AssertionError, match=f"tried to {attempt} {host}:{port}"):
            clients.run("python", "-c", script)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
