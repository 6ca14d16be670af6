import json

import pytest

from rapidmoe.client.bench import RequestTiming, Workload, summarize

from support import ggufs, tiny
from support.launch import Server, refused, run

SMALL = "--lengths", "40,3000,5000", "--batches", "2", "--answer-tokens", 6, "--requests", 5


def test_percentiles_and_attainment():
    done = [RequestTiming(ttft_s=n, tpot_s=1 if n % 2 else 0.01, tokens=3, mean_refined=2) for n in range(101)]
    serving = summarize(done, 50, Workload([], [], 3, 101, 4, None, ttft=9, tpot=0.1, refine=None))
    assert (serving.ttft.p50_s, serving.ttft.p99_s, serving.tpot.p50_s, serving.tokens_per_s) == (50, 99, 0.01, 6.06)
    assert (serving.ttft.attained, serving.tpot.attained, serving.both_attained) == (10 / 101, 51 / 101, 5 / 101)


def test_it_times_what_fits_and_its_parts_add_up(server, tmp_path):
    (text := tmp_path / "my téxt.txt").write_text(tiny.words(999).replace("\n", "\r\n"), "utf-8-sig")
    flags = "--refine", 6, "--ttft", 900, "--tpot", 1e-9, "--interval", 0.01, "--text", text, "--json"
    done = run("rapidmoe", "bench", "--connect", server.endpoint, *SMALL, *flags)
    report = json.loads(done.stdout)
    (cell,), serving = report["rates"], report["serving"]
    assert done.stderr.count("Skipping") == 2
    assert (cell["prompt_tokens"], cell["batch"], cell["mean_refined"]) == (40, 2, pytest.approx(tiny.FULL_REFINE))
    assert sum(cell["decode"]["ms_per_token"].values()) >= 999 / cell["decode"]["tokens_per_s"] > 0
    assert (serving["requests"], serving["ttft"]["attained"], serving["both_attained"]) == (5, 1, 0)


def test_it_prints_tables(server):
    printed = run("rapidmoe", "bench", "--connect", server.endpoint, *SMALL).stdout
    assert all(word in printed for word in ("| Prefill ", "| Refining ", "5 requests, 4 at a time", "| TPOT "))


def test_a_gguf_as_it_is_accepts_refine_and_is_reported_with_whole_experts(checkpoint, tmp_path):
    with Server(ggufs.write_gguf(checkpoint, tmp_path / "m.gguf"), recipe="auto") as server:
        flags = "--lengths", 8, "--batches", 1, "--answer-tokens", 2, "--requests", 0, "--refine", 1, "--json"
        done = run("rapidmoe", "bench", "--connect", server.endpoint, *flags)
    report = json.loads(done.stdout)
    assert report["refine"] == report["rates"][0]["mean_refined"] == 3
    assert "--refine has no effect" in done.stderr


def test_mistakes_are_explained(server):
    assert "start one with rapidmoe-launch" in refused("rapidmoe", "bench")
    assert "list of counts" in refused("rapidmoe", "bench", "--lengths", "0")
    assert "from 0 to 6" in refused("rapidmoe", "bench", "--connect", server.endpoint, "--refine", 9)
