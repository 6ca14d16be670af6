"""Prefixes that outlive the KV pool and the server, through real launches."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from rapidmoe.coordinator.prefix_store.folder import SUBFOLDER

from support import tiny
from support.floats import convert_quietly
from support.ggufs import write_gguf
from support.launch import Launcher, refused, wait_until
from support.prefixes import cached_after_eviction, cached_tokens

PROMPT = tiny.random_tokens(139, seed=21)
OTHER_PROMPT = tiny.random_tokens(75, seed=22)
UNSAVED_PROMPT = tiny.random_tokens(40, seed=24)
HEADER_BYTES = 48
HANGING = {"PYTHONPATH": str(Path(__file__).parents[2] / "support/hanging")}


@contextmanager
def serving(model, store, *flags, env=None):
    pool = "--context", 256, "--kv-tokens", 256, "--prefix-store", store
    with Launcher(model, *pool, *flags, env=env) as server, server.client() as client:
        yield server, client


def wait_for_writes(client):
    wait_until(lambda: client.status().tiers.unwritten_entries == 0)


def kill(server):
    for process in [*server.process.children(recursive=True), server.process]:
        process.kill()


def flip_last_byte(path):
    """That byte is in the last worker's part."""
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def zeros_in_snapshots_pages(store):
    """Returns the fraction of zero bytes in the page of each stored snapshot."""
    page_end = next(store.rglob("*.page")).stat().st_size
    pages = [path.read_bytes()[HEADER_BYTES:page_end] for path in store.rglob("*.snapshot")]
    return [page.count(0) / len(page) for page in pages]


def test_evicted_pages_come_back_from_host_memory_by_default(client):
    restored_before = client.status().tiers.restored_tokens
    assert cached_after_eviction(client, PROMPT) == 128
    assert client.status().tiers.restored_tokens == restored_before + 128


@pytest.mark.parametrize(
    ("name", "whole_prompt"),
    [pytest.param("qwen3_5", 138, marks=pytest.mark.slow), pytest.param("granite", 128, marks=pytest.mark.sweep)],
)
def test_a_server_killed_as_it_writes_resumes_on_other_workers_and_mends_damage(models, tmp_path, name, whole_prompt):
    write_gguf(models[name], tmp_path / "model.gguf")
    store = tmp_path / "store"
    unfinished = store / SUBFOLDER / "unfinished"
    stall = tmp_path / "stall"
    env = HANGING | {"STORE_STALLS_AFTER": str(stall)}
    with serving(tmp_path / "model.gguf", store, "--gpus", 0, env=env) as (server, client):
        client.generate(tokens=PROMPT, max_tokens=1, reuse=False, n=2)
        client.generate(tokens=tiny.random_tokens(255), max_tokens=1, reuse=False)  # It writes to every page.
        assert client.status().tiers.host_entries == 0
        client.generate(tokens=OTHER_PROMPT, max_tokens=1)
        wait_for_writes(client)
        zeros = zeros_in_snapshots_pages(store)
        assert bool(zeros) == (name == "qwen3_5")
        assert all(fraction >= 21 / 32 for fraction in zeros), "Rows past the prompt hold an earlier request's state."
        damaged = list(store.rglob("*.page"))
        client.generate(tokens=PROMPT, max_tokens=1)
        wait_for_writes(client)
        stall.touch()
        client.generate(tokens=UNSAVED_PROMPT, max_tokens=1)
        wait_until(unfinished.exists)
        kill(server)
    for path in damaged:
        flip_last_byte(path)

    with serving(tmp_path / "model.gguf", store, "--devices", "cpu,cpu") as (server, client):
        assert not unfinished.exists()
        assert cached_tokens(client, UNSAVED_PROMPT) == 0
        assert cached_tokens(client, PROMPT, cache_salt="another scope") == 0
        assert cached_tokens(client, PROMPT) == whole_prompt
        assert cached_tokens(client, OTHER_PROMPT) == 0
        wait_for_writes(client)
        assert client.status().tiers.failed_reads == len(damaged) == 2
        assert all(path.exists() for path in damaged)
        assert "an entry was damaged" in server.log


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4", "glm5", "glm5_flash", "gpt_oss", "qwen3_8"])
def test_every_kind_of_state_resumes_after_eviction_and_after_a_restart(models, calibration, tmp_path, name):
    bundle = convert_quietly(models[name], tmp_path / "bundle", calibration)
    flags = "--devices", "cpu,cpu", "--kv-bits", 8
    with serving(bundle, tmp_path / "store", *flags) as (_, client):
        whole_prompt = cached_after_eviction(client, PROMPT)
    with serving(bundle, tmp_path / "store", *flags) as (_, client):
        assert cached_tokens(client, PROMPT) == whole_prompt >= 128


@pytest.mark.sweep
def test_a_stop_flushes_and_a_prefix_longer_than_host_memory_resumes_only_under_its_key(bundle, tmp_path):
    flags = "--gpus", 0, "--prefix-memory", "off", "--prefix-store", tmp_path, "--api-key", "one", "--api-key", "two"
    tokens = tiny.random_tokens(1500, seed=23)
    with Launcher(bundle, *flags) as server, server.client(api_key="one") as client:
        client.generate(tokens=tokens, max_tokens=1)
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        assert "could not be written" not in server.log
    with Launcher(bundle, *flags) as server:
        for key, expected in (("two", 0), ("one", 1472)):
            with server.client(api_key=key) as client:
                assert cached_tokens(client, tokens) == expected
                assert client.status().tiers.host_frames == 32


@pytest.mark.sweep
def test_two_servers_share_a_small_store_and_one_that_cannot_be_written_fails_no_request(bundle, tmp_path):
    flags = "--gpus", 0, "--prefix-store-size", "400K"
    with serving(bundle, tmp_path, *flags) as (server, first), serving(bundle, tmp_path, *flags) as (_, second):
        for seed in range(8):
            (second if seed % 2 else first).generate(tokens=tiny.random_tokens(139, seed=seed), max_tokens=1)
        wait_for_writes(second)
        first.generate(tokens=PROMPT, max_tokens=1)
        wait_for_writes(first)
        entries = list(tmp_path.rglob("*.page"))
        assert sum(path.stat().st_size for path in entries) <= 400 << 10
        assert len(entries) < 9 * 4

        (tmp_path / SUBFOLDER / "unfinished").mkdir()
        assert cached_tokens(first, OTHER_PROMPT) == 0
        wait_for_writes(first)
        assert first.status().tiers.failed_writes >= 2
        assert server.log.count("Cannot write to the prefix store") == 1


@pytest.mark.sweep
def test_a_store_that_cannot_be_used_is_refused_before_loading(bundle, tmp_path):
    launch = "rapidmoe-launch", "--model", bundle, "--gpus", 0, "--prefix-store", tmp_path
    assert "too small for any prefix" in refused(*launch, "--prefix-store-size", 20)
    assert "not a size" in refused(*launch, "--prefix-store-size", "-1G")
    tmp_path.chmod(0o777)
    assert "other users can write" in refused(*launch)
