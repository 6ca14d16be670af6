"""The page's routes and reports, without a browser."""

import json
import re
from contextlib import closing

import pytest

from support.launch import Server

KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def locked(bundle):
    with Server(bundle, http=0, api_key="secret", expert_cache=0.5) as running:
        yield running


def report(server, headers=None):
    (only,) = server.ask("/web/reports", headers=headers)[1]["reports"]
    return only


def test_the_files_need_no_key_but_the_reports_do(locked):
    status, page = locked.ask("/")
    assert status == 200
    linked = re.findall(r'(?:href|src)="([^#].*?)"', page)
    assert {locked.ask(f"/{path}")[0] for path in linked} == {200}
    assert [locked.ask(path)[0] for path in ("/web/reports", "/web/events")] == [401, 401]


@pytest.mark.parametrize("path", ["/web/../app.py", "/web/%2e%2e/app.py", "/web/", "/web/types.d.ts"])
def test_no_other_file_is_served(server, path):
    assert server.ask(path)[0] == 404


@pytest.mark.parametrize("path", ["/", "/web/events"])
def test_another_site_cannot_read_a_server_without_a_key(server, path):
    assert server.ask(path, headers={"origin": "https://other.example"})[0] == 403
    assert server.ask(path, headers={"host": "other.example"})[0] == 403


def test_every_kind_of_worker_ends_its_loading_at_exactly_the_whole(server, scripted, locked):
    for each in (report(server), report(scripted), report(locked, KEY)):
        assert {worker["loaded"] for worker in each["status"]["workers"]} == {1}


def test_the_counters_grow_by_what_a_request_has_used(server):
    def counters():
        status = report(server)["status"]
        return status["prefilled_tokens"], sum(times["sampled_tokens"] for times in status["times"].values())

    prefilled, sampled = counters()
    server.ask("/v1/completions", {"prompt": [5] * 70, "max_tokens": 9, "ignore_eos": True, "reuse": False})
    assert counters() == (prefilled + 70, sampled + 9)


def test_an_open_page_is_told_when_the_server_stops(locked):
    """It stops the server, so it comes last."""
    with closing(locked.send("/web/events", headers=KEY)) as connection:
        reply = connection.getresponse()
        assert json.loads(reply.readline().removeprefix(b"data: "))["reports"][0]["state"] == "ready"
        locked.stop()
        last_event = reply.read().split(b"data: ")[-1]
    assert json.loads(last_event)["error"]["message"] == "the server is shutting down"
