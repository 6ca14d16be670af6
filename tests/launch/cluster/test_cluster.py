"""Two replicas under real Ray processes, beside one server with the same flags."""

import itertools
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from playwright.sync_api import expect

from support import parrot, tiny
from support.browser import Tab, chromium
from support.cluster import Cluster, ray_head
from support.launch import Server, alive, free_port, wait_until
from support.responses import checked_events

pytestmark = pytest.mark.cluster

KEY = {"authorization": "Bearer one"}
REPLICA = "x-rapidmoe-replica"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"ignore_eos": True, "max_tokens": 30_000, "stream": True}
CONVERSATION_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def cluster(parrot_bundle):
    with Cluster(parrot_bundle, "--replicas", 2, "--cores", 1, "--api-key", "one", "--api-key", "zwö") as running:
        yield running


@pytest.fixture(scope="module")
def single(parrot_bundle):
    with Server(parrot_bundle, http=0, cores=1, api_key=["one", "zwö"]) as server:
        yield server


def openai_sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="one", max_retries=0)


def anthropic_sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key="one", max_retries=0)


def post(server, path, body, headers=KEY, **options):
    """Returns the replica that answered, and its reply's body."""
    with closing(server.send(path, body, headers, **options)) as connection:
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return reply.getheader(REPLICA), json.load(reply)


def conversation_on(cluster, replica):
    """Returns the text of a new conversation that this replica holds, and the id of its stored response."""
    while True:
        text = f"{next(CONVERSATION_NUMBERS)}."
        answered_by, response = post(cluster, "/v1/responses", {"input": text})
        if answered_by == replica:
            return text, response["id"]


def open_stream(cluster, path, text, max_tokens=ENDLESS["max_tokens"]):
    """Starts a long answer, and returns its reply once that has begun."""
    messages = [{"role": "user", "content": text}]
    prompt = {"input": messages} if path == "/v1/responses" else {"messages": messages}
    return cluster.send(path, ENDLESS | prompt | {"max_tokens": max_tokens}, KEY).getresponse()


def last_event(reply):
    return json.loads(reply.read().rpartition(b"data: ")[2])


def without_what_varies(value):
    """Drops ids, times and what the cache has saved from a reply."""
    if isinstance(value, list):
        return list(map(without_what_varies, value))
    if not isinstance(value, dict):
        return value
    varying = re.compile(r"(.*_)?id|created.*|completed_at|.*cache.*|timings|input_tokens|mean_refined")
    return {key: without_what_varies(item) for key, item in value.items() if not varying.fullmatch(key)}


def official_answers(server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parrot.WEATHER}}]
    with openai_sdk(server) as sdk, anthropic_sdk(server) as claude:
        with sdk.chat.completions.stream(model="m", messages=HELLO) as stream:
            chat = stream.get_final_completion()
        with sdk.responses.stream(model="m", input="Hello") as stream:
            response = stream.get_final_response()
        with claude.messages.stream(model="m", messages=HELLO, max_tokens=50) as stream:
            message = stream.get_final_message()
        answers = [
            *(chat, response, message),
            sdk.chat.completions.create(model="m", messages=HELLO, tools=tools, n=2),
            sdk.completions.create(model="m", prompt="Hi", max_tokens=3, echo=True),
            sdk.models.retrieve("a/b c"),
            claude.messages.create(model="m", messages=HELLO, max_tokens=50),
        ]
        assert chat.choices[0].message.content == response.output_text == message.content[-1].text == parrot.GREETING
        counted = claude.messages.count_tokens(model="m", messages=HELLO).input_tokens
    return counted, without_what_varies([answer.model_dump(warnings=False) for answer in answers])


def test_the_official_clients_get_what_one_server_gives(cluster, single):
    assert official_answers(cluster) == official_answers(single)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/health", None, {}),
        ("/tokenizer_info", None, KEY),
        ("/tokenize", {"prompt": "Zürich"}, {"x-api-key": "zwö".encode()}),
        ("/detokenize", {"tokens": [5, 6]}, KEY),
        ("/apply-template", {"messages": HELLO}, KEY),
        ("/v1/responses/input_tokens", {"input": "Hello"}, KEY),
        ("/v1/responses/resp_1/input_items?limit=5", None, KEY),
        ("/v1/chat/completions", {"messages": HELLO}, {}),
        ("/v1/messages", {"messages": HELLO}, {"x-api-key": "guess"}),
        ("/metrics", None, {}),
        ("/", None, {}),
        ("/web/events", None, {}),
        ("/v1/chat/completions", b'{"messages": [', KEY),
        ("/v1/chat/completions", b"[" * 5000, KEY),
        ("/v1/responses", {"input": [7, {"id": [1]}, {"content": 1.5}], "previous_response_id": 3}, KEY),
        ("/v1/completions", {"prompt": [5] * 40_000, "stream": True}, KEY),
        ("/v1/completions", {"prompt": "a"}, KEY | {"content-length": "9000000"}),
        ("/v1/completions", None, KEY),
        ("/-/routes%20%0d%0a", None, KEY),
    ],
)
def test_every_route_and_refusal_is_that_of_one_server(cluster, single, path, body, headers):
    assert cluster.ask(path, body, headers) == single.ask(path, body, headers)


def test_a_browser_may_call_with_the_key(cluster):
    with closing(cluster.send("/v1/models", headers=KEY | {"origin": "https://app.example"})) as connection:
        assert connection.getresponse().headers.get_all("access-control-allow-origin") == ["https://app.example"]


def test_the_page_chats_and_shows_each_replica(cluster):
    with chromium() as browser:
        tab = Tab(browser.new_context(), cluster.url)
        tab.page.get_by_label("API key", exact=True).fill("zwö")
        tab.button("Connect").click()
        expect(tab.ask("Hello")).to_contain_text(parrot.GREETING)
        tab.link("Runtime").click()
        replicas = tab.page.get_by_label("Replica")
        expect(replicas.get_by_role("option")).to_have_text(sorted(cluster.metric("rapidmoe_ready", KEY)))
        tab.photograph("cluster")
        assert tab.errors == []


def test_follow_ups_reuse_their_prefix_and_conversations_spread(cluster):
    system = {"role": "system", "content": tiny.noise(200, seed=1000)}

    def converse(seed):
        messages, turns = [system], []
        earlier_prompt_tokens = None
        for turn in range(5):
            messages.append({"role": "user", "content": tiny.noise(200, seed=100 * seed + turn)})
            replica, reply = post(cluster, "/v1/chat/completions", {"messages": messages})
            usage = reply["usage"]
            if earlier_prompt_tokens:  # The system prompt alone would be half of it at most.
                turns.append(usage["prompt_tokens_details"]["cached_tokens"] > 0.8 * earlier_prompt_tokens)
            earlier_prompt_tokens = usage["prompt_tokens"]
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        return replica, turns

    with ThreadPoolExecutor(6) as pool:
        conversations = list(pool.map(converse, range(24)))
    reused = [turn for _, turns in conversations for turn in turns]
    assert len(reused) == 96
    assert sum(reused) >= 0.9 * len(reused)
    assert len({replica for replica, _ in conversations}) == 2


def test_a_conversation_leaves_its_replica_only_when_that_is_much_busier(cluster):
    text = "All of these requests begin alike. " * 20
    with ExitStack() as stack:
        replies = [stack.enter_context(open_stream(cluster, "/v1/chat/completions", text)) for _ in range(16)]
        replicas = [reply.getheader(REPLICA) for reply in replies]
    assert len(set(replicas[:8])) == 1
    assert len(set(replicas)) == 2
    wait_until(lambda: not any(cluster.metric("rapidmoe_running", KEY).values()))


def test_keys_hosts_and_users_share_no_prefix_and_a_client_cannot_choose_its_host(cluster):
    prompt = {"prompt": tiny.noise(300, seed=7), "max_tokens": 1}

    def cached(extra=(), headers=KEY, **options):
        _, reply = post(cluster, "/v1/completions", prompt | dict(extra), headers, **options)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    def stored(headers, **options):
        return cluster.ask(f"/v1/responses/{response['id']}", headers=headers, **options)[0]

    assert (cached(), cached()) == (False, True)
    assert not cached({"user": "other"})
    assert not cached(headers={"x-api-key": "zwö".encode()})
    assert not cached(headers=KEY | {"x-forwarded-for": "127.0.0.1"}, from_host="127.0.0.2")
    # A stored response is always looked up on its holder, so another replica cannot be why it is not found.
    _, response = post(cluster, "/v1/responses", {"input": "Hello"})
    assert stored(KEY | {"x-forwarded-for": "127.0.0.2"}) == 200
    assert stored(KEY | {"x-forwarded-for": "127.0.0.1"}, from_host="127.0.0.2") == 404
    assert stored({"x-api-key": "zwö".encode()}) == 404
    wait_until(
        lambda: re.search(r"replica \w+: the coordinator: #\d+ POST /v1/completions from 127.0.0.2", cluster.log)
    )


def test_a_stored_response_is_always_found_on_its_holder(cluster):
    with openai_sdk(cluster) as sdk:
        for seed in range(8):
            first = sdk.responses.create(model="m", input=tiny.noise(20, seed=seed))
            second = sdk.responses.create(model="m", input="And?", previous_response_id=first.id)
            assert second.usage.input_tokens > first.usage.input_tokens
            sdk.responses.create(model="m", input=[{"type": "item_reference", "id": first.output[-1].id}, *HELLO])
            assert sdk.responses.retrieve(second.id).output_text == parrot.GREETING
            assert len(sdk.responses.input_items.list(second.id).data) == 4
            sdk.responses.delete(first.id)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(cluster, stream):
    def running():
        return sum(cluster.metric("rapidmoe_running", KEY).values())

    before = cluster.log.count("disconnected")
    with closing(cluster.send("/v1/completions", ENDLESS | {"prompt": [5], "stream": stream}, KEY)):
        wait_until(running)
    wait_until(lambda: cluster.log.count("disconnected") > before)
    wait_until(lambda: not running())


def test_everything_listens_on_loopback_and_nothing_reaches_beyond(cluster):
    sockets = [found for process in cluster.family() for found in process.net_connections("inet")]
    assert len([found for found in sockets if found.status == psutil.CONN_LISTEN]) > 5
    assert {found.laddr.ip for found in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert cluster.refusals.read_text() == ""
    assert not [process for process in cluster.family() if "dashboard.py" in " ".join(process.cmdline())]


def test_each_replica_has_a_core_of_its_own(cluster):
    def pinned_cores(replica):
        worker = cluster.member(replica, "Model worker 0")
        affinities = [os.sched_getaffinity(thread.id) for thread in worker.threads()]
        return {min(cpus) for cpus in affinities if len(cpus) == 1}

    first, second = map(pinned_cores, cluster.metric("rapidmoe_ready", KEY))
    assert len(first) == len(second) == 1
    assert first != second


@pytest.mark.parametrize("victim", ["the actor", "Model worker 0", "the coordinator"])
def test_a_replica_that_is_killed_under_load_fails_only_its_own_requests_and_comes_back(cluster, victim):
    wait_until(lambda: len(cluster.metric("rapidmoe_ready", KEY)) == 2)
    doomed, survivor = cluster.metric("rapidmoe_ready", KEY)
    paths = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
    texts, stored = {}, {}
    for replica in (doomed, survivor):
        texts[replica], stored[replica] = conversation_on(cluster, replica)
    worker = cluster.member(doomed, "Model worker 0")
    family = [worker.parent(), *worker.parent().children(recursive=True)]
    killed = worker.parent() if victim == "the actor" else cluster.member(doomed, victim)
    streams = {(doomed, path): open_stream(cluster, path, texts[doomed]) for path in paths}
    follow_up = ENDLESS | {"input": "And?", "stream": False}
    whole = cluster.send("/v1/responses", follow_up | {"previous_response_id": stored[doomed]}, KEY)
    wait_until(lambda: cluster.metric("rapidmoe_running", KEY)[doomed] == 4)
    streams |= {(survivor, path): open_stream(cluster, path, texts[survivor], max_tokens=1000) for path in paths}
    killed.kill()

    chat = streams[doomed, "/v1/chat/completions"].read()
    assert (chat.count(b'"error"'), b"[DONE]" in chat) == (1, False)
    assert json.loads(chat.rpartition(b"data: ")[2])["error"]["code"] == "worker_died"
    assert last_event(streams[doomed, "/v1/messages"])["type"] == "error"
    *_, failure = checked_events(streams[doomed, "/v1/responses"].read())
    assert (failure.type, failure.response.error.code) == ("response.failed", "server_error")
    refusal = whole.getresponse()
    assert (refusal.status, refusal.getheader("retry-after")) == (503, "1")

    for seed in range(10):
        post(cluster, "/v1/completions", {"prompt": tiny.noise(20, seed=seed), "max_tokens": 1})
    with openai_sdk(cluster) as sdk:
        sdk.responses.create(model="m", input="And?", previous_response_id=stored[survivor])
        with pytest.raises(openai.BadRequestError, match="not found") as caught:
            sdk.responses.create(model="m", input="And?", previous_response_id=stored[doomed])
        assert caught.value.code == "previous_response_not_found"
    assert streams[survivor, "/v1/chat/completions"].read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
    assert last_event(streams[survivor, "/v1/messages"])["type"] == "message_stop"
    assert last_event(streams[survivor, "/v1/responses"])["response"]["usage"]["output_tokens"] == 1000

    wait_until(lambda: len(cluster.metric("rapidmoe_ready", KEY).keys() - {doomed}) == 2)
    wait_until(lambda: not any(map(alive, family)))


def test_stopping_drains_and_leaves_no_process_or_socket(cluster):
    """It comes after the others that use this cluster, and so also covers what the killed replicas have left."""
    shared_memory = set(Path("/dev/shm").iterdir())
    ray_folder = Path(re.search(r"logs are in (\S+)", cluster.log)[1])
    family = cluster.family()
    sockets = [Path(found.laddr) for process in family for found in process.net_connections("unix") if found.laddr]
    assert len([path for path in sockets if path.is_socket()]) >= 4
    endless = open_stream(cluster, "/v1/chat/completions", "Go on.")
    short = cluster.send("/v1/completions", ENDLESS | {"prompt": [6], "max_tokens": 300}, KEY).getresponse()
    page_events = cluster.send("/web/events", headers=KEY).getresponse()

    cluster.process.terminate()
    wait_until(lambda: cluster.ask("/health")[0] == 503)
    assert "shutting down" in last_event(page_events)["error"]["message"]
    assert short.read().endswith(b"data: [DONE]\n\n")
    cluster.process.terminate()
    assert "shutting down" in last_event(endless)["error"]["message"]
    assert cluster.process.wait(60) == 0
    assert not any(map(alive, family))
    assert not any(path.exists() for path in (ray_folder, *sockets))
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", cluster.port))


def test_a_replica_that_cannot_start_ends_the_command_with_its_cause(parrot_bundle):
    with Cluster(parrot_bundle, "--memory", "100M", wait=False) as cluster:
        assert cluster.process.wait(120) == 1
        assert re.search(r"Error: A replica cannot start: The model does not fit.*\n.*Raise --memory by", cluster.log)
        assert "Traceback" not in cluster.log


def test_a_joined_cluster_keeps_running_without_our_replicas(parrot_bundle, tmp_path):
    def workers():
        found = []
        for process in head.children(recursive=True):
            if alive(process) and "Model worker 0" in process.cmdline():
                found.append(process)
        return found

    with ray_head(tmp_path / "refusals") as (head, address, variables):
        flags = "--address", address, "--http", free_port(), "--allow-host", "llm.example"
        with Cluster(parrot_bundle, *flags, env=variables | {"RAY_AUTH_TOKEN": "guess"}, wait=False) as stranger:
            assert stranger.process.wait(120) == 1
            assert re.search("Error: Cannot join the Ray cluster.*token", stranger.log, re.DOTALL)
        with Cluster(parrot_bundle, *flags, env=variables) as killed:
            killed.process.kill()
        (orphan,) = workers()
        with Cluster(parrot_bundle, *flags, env=variables) as cluster:
            assert not alive(orphan)
            assert post(cluster, "/v1/chat/completions", {"messages": HELLO}, {"host": "llm.example"})
            assert cluster.ask("/v1/models", headers={"host": "rebound.example"})[0] == 403
            assert cluster.ask("/v1/models", headers={"origin": "https://evil.example"})[0] == 403
            cluster.process.send_signal(signal.SIGINT)
            assert cluster.process.wait(60) == 130
        wait_until(lambda: not workers())
        assert alive(head)
