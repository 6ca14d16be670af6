import asyncio
import subprocess
import sys

import pytest

from rapidmoe.client import AsyncClient, Client, RapidMoEError, RequestError

from support.launch import Server

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30, "seed": 1, "ignore_eos": True}
ENDLESS = {"tokens": [5], "ignore_eos": True}


def test_streams_and_calls_interleave_on_one_client(client):
    first, second = client.stream(**HELLO), client.stream(**HELLO)
    whole = client.generate(**HELLO)
    assert "".join(delta.text for delta in second) == "".join(delta.text for delta in first) == whole.text
    assert first.completion == whole


def test_cancelling_a_stream_completes_it_and_leaving_one_stops_it(client):
    stream = client.stream(**ENDLESS)
    for _ in stream:
        stream.cancel()
    assert stream.completion.finish_reason == "cancelled"
    for _ in client.stream(**ENDLESS):
        break
    client.generate(tokens=[5], max_tokens=2)
    assert client.status().running == 0


def test_the_async_client_runs_requests_at_once_and_a_cancelled_task_stops_its_request(server, client):
    async def main():
        async with AsyncClient(server.endpoint) as llm:
            endless = asyncio.create_task(llm.generate(**ENDLESS))
            stream = llm.stream(**HELLO)
            text = "".join([delta.text async for delta in stream])
            busy = await llm.status()
            endless.cancel()
            scores = await llm.score([4, 5, 6])
            return text, stream.completion, scores, busy.running, (await llm.status()).running

    whole = client.generate(**HELLO)
    assert asyncio.run(main()) == (whole.text, whole, client.score([4, 5, 6]), 1, 0)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"prompt": "a", "temprature": 1}, "bad_request"),
        ({"prompt": object()}, "bad_request"),
        ({"prompt": "a" * 2**23}, "too_long"),
    ],
)
def test_an_error_carries_its_code_and_spares_the_client(client, options, code):
    with pytest.raises(RequestError) as caught:
        client.generate(**options)
    assert (caught.value.code, caught.value.retryable) == (code, False)
    assert client.status().ready


@pytest.mark.slow
def test_no_server_is_an_error_and_the_client_works_across_restarts(bundle, tmp_path):
    endpoint = f"ipc://{tmp_path}/s"
    with Client(endpoint, connect_timeout_s=1) as client:
        for _ in range(2):
            with pytest.raises(RequestError, match="no server answers") as caught:
                client.status()
            assert caught.value.retryable
            with Server(bundle, bind=endpoint):
                assert client.status().ready
    with pytest.raises(RapidMoEError, match="not an endpoint"):
        Client("localhost")


def test_the_launcher_client_coordinator_and_cpu_worker_import_without_torch():
    modules = "rapidmoe.launch.cli, rapidmoe.client, rapidmoe.coordinator.__main__, rapidmoe.cpu_worker.__main__"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
