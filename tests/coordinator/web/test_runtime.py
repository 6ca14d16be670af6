"""What the page shows of the server: its plan, its figures, its loading, its key and its failures."""

import json
import os
import re
import signal
from pathlib import Path

import msgspec
import pytest
from playwright.sync_api import expect

from rapidmoe.coordinator.web.report import placements
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware, plan_for
from rapidmoe.launch.supervision.runtime import describe_worker

import support
from support import ggufs, published
from support.browser import ended
from support.launch import Launcher, Server, wait_until
from support.web_model import PLAIN

pytestmark = pytest.mark.browser

HIDE_TAB = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
FEED_ONE_EVENT = """event => {
    const start = (stream) => stream.enqueue(new TextEncoder().encode(event));
    window.fetch = async () => new Response(new ReadableStream({ start }));
}"""


def workers_of(server):
    return server.ask("/web/reports")[1]["reports"][0]["status"]["workers"]


def test_the_figures_move_while_an_answer_streams(tab):
    tab.send("Forever.")
    tab.link("Runtime").click()
    expect(tab.gauge("Requests")).to_contain_text("1 running")
    expect(tab.gauge("Decode").locator(".reading")).to_have_text(re.compile(r"[1-9].* tokens/s"))
    expect(tab.gauge("Prefill")).to_contain_text("while busy")
    expect(tab.gauge("Expert cache")).to_contain_text("100% hits")
    expect(tab.gauge("KV pool")).to_contain_text(re.compile(r"[1-9]\d*% in use"))
    tab.page.keyboard.press("Escape")
    expect(tab.gauge("Requests")).to_contain_text("0 running")
    expect(tab.gauge("Decode").locator(".reading")).to_have_text("0 tokens/s")

    total_ms, *parts_ms = map(float, re.findall(r"([\d.]+) ms", tab.gauge("Time per token").inner_text()))
    assert len(parts_ms) > 2
    assert sum(parts_ms) == pytest.approx(total_ms, rel=0.01, abs=0.03)


def test_the_plan_of_several_workers_with_an_expert_cache_is_drawn(open_tab, bundle):
    with Server(bundle, http=0, devices="cpu,cpu", expert_cache=0.5, context=128) as server:
        tab = open_tab(server.url)
        tab.ask("Hello.")
        tab.link("Runtime").click()
        rows = tab.page.locator(".worker")
        workers = workers_of(server)
        expect(rows).to_have_count(len(workers))
        for row, worker in zip(rows.all(), workers, strict=True):
            cells = row.locator(".lane").last.locator(".held").all()
            assert [int(re.search(r"\d+", cell.get_attribute("title"))[0]) for cell in cells] == worker["layers"]
        expect(rows.first).to_contain_text("50% of their bases cached")
        expect(rows.last).to_contain_text("residuals of layers 0–")
        with server.client() as client:
            experts = client.status().experts
        assert experts.missed > 0
        expect(tab.gauge("Expert cache")).to_contain_text(
            f"{100 * (experts.routed - experts.missed) // experts.routed}%"
        )
        tab.photograph("runtime")


@pytest.mark.parametrize("numa", ["local", "spread"])
def test_the_plan_of_deepseek_on_seven_gpus_is_drawn(tab, web_server, tmp_path, numa):
    """No such server can start here, so the planner's plan is put into a real server's report."""
    (tmp_path / "config.json").write_text(json.dumps(published.DEEPSEEK_V3))
    spec = resolve_model(str(tmp_path)).spec
    hardware = Hardware(topology="4090x7", numa=numa)
    plan = plan_for(spec, hardware, hardware.host())
    (report,) = web_server.ask("/web/reports")[1]["reports"]
    workers = [describe_worker(worker, pid=0) for worker in (*plan.gpu_workers, *plan.cpu_workers)]
    report["status"]["workers"] = [msgspec.structs.replace(worker, loaded=1) for worker in workers]
    report |= {"placements": placements(plan, spec), "layers": spec.config.num_layers}
    event = f"data: {msgspec.json.encode({'reports': [report]}).decode()}\n\n"
    tab.page.add_init_script(f"({FEED_ONE_EVENT})({json.dumps(event)})")
    tab.page.reload()
    tab.link("Runtime").click()

    names = [f"GPU {index}" for index in range(7)] + ["NUMA node 0", "NUMA node 1"]
    expect(tab.page.locator(".worker h3")).to_have_text(names)
    titles = tab.page.locator(".held").evaluate_all("cells => cells.map(cell => cell.title)")
    assert [title for title in titles if "dense" in title] == [f"Layer {layer}: dense" for layer in range(3)]
    for layer in range(3, 61):
        shares = re.findall(rf"Layer {layer}: (\d+)% of its residuals", "\n".join(titles))
        assert sum(map(int, shares)) == 100
    for index, worker in enumerate(plan.gpu_workers):
        cached = f"{100 * worker.memory.cached_bytes // worker.memory.base_bytes}% of their bases cached"
        expect(tab.page.locator(".worker").nth(index)).to_contain_text(cached)
    tab.page.locator(".axis").scroll_into_view_if_needed()
    tab.photograph(f"seven-gpus-{numa}")


def test_a_gguf_that_is_served_as_it_is_has_no_dial(open_tab, models, tmp_path):
    with Server(ggufs.write_gguf(models["mixtral"], tmp_path / "model.gguf"), http=0, context=128) as server:
        tab = open_tab(server.url)
        expect(tab.page.get_by_text("there is no R to set")).to_be_visible()
        answer = tab.ask("Hello.")
        expect(answer.locator(".figures")).to_have_text(re.compile(r"reused$"))
        expect(tab.button("Retry")).to_be_visible()
        expect(tab.button("Compare")).to_be_hidden()
        expect(tab.page.get_by_label("Refine R")).to_be_hidden()


def test_loading_shows_progress_and_a_failure_in_it_shows_its_cause(open_tab, bundle):
    environment = {"PYTHONPATH": str(Path(support.__file__).with_name("hanging")), "NEVER_LOADS": "Model worker 1"}
    with Launcher(bundle, "--devices", "cpu,cpu", http=True, wait=False, env=environment) as server:
        wait_until(lambda: "shows the progress" in server.log)
        tab = open_tab(server.url)
        tab.message.fill("Too early.")
        tab.message.press("Enter")
        tab.link("Runtime").click()
        wait_until(lambda: [worker["loaded"] for worker in workers_of(server)] == [1, 0, 1])
        first, stuck, last = workers_of(server)
        share = 1 - stuck["weight_bytes"] / sum(worker["weight_bytes"] for worker in (first, stuck, last))
        expect(tab.banner).to_contain_text(f"Loading the model: {int(100 * share)}%")
        expect(tab.page.locator(".worker progress")).to_have_accessible_name("Model worker 1 loading")
        tab.photograph("loading")

        os.kill(stuck["pid"], signal.SIGKILL)
        expect(tab.banner).to_contain_text(f"Model worker 1 (pid {stuck['pid']}) was killed by SIGKILL")
        tab.link("Chat").click()
        expect(tab.message).to_have_value("Too early.")
        assert tab.chat_requests == []


def test_a_dead_worker_is_named_in_every_tab_and_a_new_server_is_found(open_tab, web_bundle):
    with Launcher(web_bundle, "--devices", "cpu,cpu", http=True) as server:
        # With a feed each, these would use up the browser's six connections to the server.
        hidden_tabs = []
        for _ in range(6):
            hidden_tabs.append(open_tab(f"{server.url}/#runtime", beside=hidden_tabs[0] if hidden_tabs else None))
            hidden_tabs[-1].wait_for_state("ready")
            hidden_tabs[-1].page.evaluate(HIDE_TAB, True)
        tab = open_tab(server.url, beside=hidden_tabs[0])
        answer = tab.send("Forever.")
        expect(answer).to_contain_text("On and on.")
        pid = workers_of(server)[-1]["pid"]
        os.kill(pid, signal.SIGKILL)
        assert server.process.wait(30) != 0

    cause = f"CPU worker 0 (pid {pid}) was killed by SIGKILL"
    expect(ended(answer)).to_contain_text(cause)
    expect(answer).to_contain_text("On and on.")
    for _ in range(2):  # Failing to connect again must not hide the cause.
        tab.page.wait_for_event("requestfailed")
    for each in (tab, *hidden_tabs):
        expect(each.banner).to_contain_text(cause)
    expect(tab.button("Send")).to_be_disabled()
    for hidden_tab in hidden_tabs[1:]:
        hidden_tab.page.close()
    tab.photograph("dead-worker")

    with Server(web_bundle, http=server.port):
        expect(tab.ask("Hello.")).to_contain_text(PLAIN)
        expect(tab.banner).to_be_hidden()
        hidden_tabs[0].page.evaluate(HIDE_TAB, False)
        hidden_tabs[0].wait_for_state("ready")
    expect(tab.banner).to_contain_text("The server is shutting down.")


def test_the_key_is_asked_for_until_it_is_right_and_lasts_for_the_tab(open_tab, web_bundle):
    key = "ключ with spaces"
    with Server(web_bundle, http=0, api_key=key) as server:
        tab = open_tab(server.url)
        field = tab.page.get_by_label("API key", exact=True)
        expect(field).to_be_focused()
        tab.page.keyboard.type("wrong\n")
        expect(tab.page.get_by_text("The server refused that key.")).to_be_visible()
        tab.photograph("key")
        tab.page.keyboard.press("Escape")
        expect(tab.page.locator("#model")).to_be_empty()
        tab.button("Enter the key").click()
        field.fill(f" {key} ")
        field.press("Enter")
        expect(tab.ask("Hello.")).to_contain_text(PLAIN)

        tab.page.reload()
        expect(tab.ask("Again.")).to_contain_text(PLAIN)
        assert key not in tab.page.evaluate("JSON.stringify(localStorage) + document.cookie + location.href")
        open_tab(server.url, beside=tab).wait_for_state("locked")
