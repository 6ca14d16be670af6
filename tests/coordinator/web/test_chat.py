"""Chatting in the page, against a real server."""

import json
import re

import pytest
from playwright.sync_api import expect

from support.browser import OTHER_MACHINE, PHONE, ended
from support.launch import wait_until
from support.web_model import CODE, PLAIN, REASONING, attack

pytestmark = pytest.mark.browser


def figures(answer):
    return answer.locator(".figures").inner_text().replace("\xa0", " ")


def event(tokens, **delta):
    """Returns a piece of a stream, after which so many tokens have been generated."""
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "prompt_tokens_details": {"cached_tokens": 0}}
    return f"data: {json.dumps({'choices': [{'delta': delta}], 'usage': usage | {'mean_refined': 1}})}\n\n"


def counted_refine(answer):
    return float(re.search(r"counted ([\d.]+)", figures(answer))[1])


def test_an_answer_is_shown_as_markdown_with_its_reasoning_folded(tab):
    tab.wait_for_state("ready")
    tab.photograph("welcome")
    answer = tab.ask("Code.")
    expect(answer.get_by_role("heading")).to_have_text("Counting")
    expect(answer.locator("strong")).to_have_text("for")
    assert answer.locator("pre").text_content() == CODE
    expect(answer.get_by_role("listitem")).to_have_text(["It starts at zero.", "It stops before 3."])
    expect(answer.get_by_role("cell")).to_have_text(["0", "ноль 🦆"])
    expect(answer.get_by_text(REASONING)).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text(REASONING)).to_be_visible()
    tab.photograph("chat")


def test_an_answers_figures_are_the_servers_own(tab, web_server):
    question = "This fills more than one page of the KV pool. " * 3
    tab.ask(question)
    answer = tab.ask("Code.")
    request = tab.chat_requests[-1]
    assert [message["content"] for message in request["messages"]] == [question, PLAIN, "Code."]
    _, reply = web_server.ask("/v1/chat/completions", {"messages": request["messages"]})
    usage = reply["usage"]
    assert figures(answer).startswith(f"{usage['completion_tokens']} tokens")
    reused = int(re.search(rf"(\d+) of {usage['prompt_tokens']} prompt tokens reused", figures(answer))[1])
    assert 0 < reused < usage["prompt_tokens"]
    assert "R 1, counted" in figures(answer)


def test_the_settings_start_as_the_servers_and_reach_it(tab):
    tab.ask("Hello.")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Temperature").fill("1.25")
    tab.page.get_by_label("Refine R").fill("0")
    tab.photograph("settings")
    assert counted_refine(tab.ask("Again.")) == 0
    tab.button("Use the server's R and temperature").click()
    tab.ask("Once more.")
    assert [(sent["refine"], sent["temperature"]) for sent in tab.chat_requests] == [(1, 0.6), (0, 1.25), (1, 0.6)]
    assert tab.chat_requests[1]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_stop_ends_the_request_and_keeps_the_answer_with_its_figures(tab, web_server):
    def cancellations():
        return re.findall(r'requests_total{outcome="cancelled"} (\S+)', web_server.ask("/metrics")[1])

    earlier = cancellations()
    answer = tab.send("Forever.")
    expect(answer.locator(".figures")).to_contain_text("tokens/s")
    tab.message.fill("Half a thought")
    tab.button("Stop").dblclick(delay=100)
    expect(ended(answer)).to_contain_text("Stopped.")
    assert re.match(r"[\d,]+ tokens at [\d,.]+ tokens/s .* reused · R 1, counted", figures(answer))
    wait_until(lambda: cancellations() != earlier)
    expect(tab.message).to_have_value("Half a thought")
    tab.ask("Thanks.")
    assert tab.chat_requests[-1]["messages"][1]["content"].startswith("On and on.")


def test_retry_replaces_an_answer_with_one_from_a_new_seed(tab):
    tab.ask("Hello.")
    tab.page.get_by_label("Refine R").fill("2")
    tab.button("Retry").click()
    expect(tab.page.locator(".figures")).to_have_text([re.compile(r"R\s2,")])
    first, second = tab.chat_requests
    assert first["messages"] == second["messages"]
    assert first["seed"] != second["seed"]


def test_a_retry_that_fails_keeps_the_earlier_answer(tab):
    tab.ask("Hello.")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("long " * 40_000)
    tab.button("Retry").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("The earlier answer was kept. Prompt is too long")
    tab.page.reload()
    expect(tab.answers).to_have_count(1)
    expect(tab.answers).to_contain_text(PLAIN)


def test_a_retry_that_breaks_off_in_its_reasoning_keeps_the_earlier_answer(tab):
    tab.ask("Hello.")
    tab.page.route("**/completions", lambda route: route.fulfill(body=event(1, reasoning_content="Hmm")))
    with tab.page.expect_event("requestfinished", lambda request: request.method == "POST"):
        tab.button("Retry").click()
    tab.ask("Next.")
    assert tab.chat_requests[-1]["messages"][1]["content"] == PLAIN


def test_the_speed_is_that_at_which_the_pieces_arrive(tab):
    """The browser's clock moves only when the test moves it."""
    tab.wait_for_state("ready")
    tab.page.evaluate("""() => {
        window.nowMs = 0;
        performance.now = () => nowMs;
        const start = (stream) => (window.push = (text) => stream.enqueue(new TextEncoder().encode(text)));
        window.fetch = async () => new Response(new ReadableStream({ start }));
    }""")
    answer = tab.send("Hello.")
    for now_ms, tokens, shown in [
        (500, 2, "2 tokens in 0.5 s"),
        (501, 4, "4 tokens in 0.5 s"),
        (2500, 52, "52 tokens at 25 tokens/s · first in 0.5 s"),
    ]:
        tab.page.evaluate("([time, text]) => { nowMs = time; push(text); }", [now_ms, event(tokens, content="a")])
        expect(answer.locator(".figures")).to_contain_text(shown)


def test_a_question_that_got_no_answer_can_be_removed(tab):
    tab.ask("First.")
    tab.page.route("**/completions", lambda route: route.abort(), times=1)
    expect(tab.ask("Lost.")).to_contain_text("Interrupted")
    tab.button("Remove the question").click()
    expect(tab.answers).to_have_count(1)
    tab.ask("Second.")
    assert [message["content"] for message in tab.chat_requests[-1]["messages"]] == ["First.", PLAIN, "Second."]


def test_a_refused_question_says_why_and_does_not_block_the_next(tab):
    expect(tab.ask("long " * 40_000)).to_contain_text("Prompt is too long")
    expect(tab.ask("Hello.")).to_contain_text(PLAIN)


def test_a_comparison_stands_beside_the_answer_and_differs_only_in_r(tab):
    original = tab.ask("Code.")
    tab.page.get_by_label("Refine R").fill("0.5")
    tab.button("Compare").click()
    tab.page.get_by_label("Other R").fill("3")
    tab.photograph("comparing")
    tab.button("Answer beside").click()
    other = ended(tab.answers.nth(1))
    first, second = tab.chat_requests
    assert second == first | {"refine": 3}
    assert counted_refine(original) < counted_refine(other)
    left, right = original.bounding_box(), other.bounding_box()
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    tab.photograph("comparison")

    tab.button("Continue with this").click()
    expect(other).to_contain_text("R = 3, in the conversation")
    tab.button("Remove").click()
    expect(tab.page.locator(".figures")).to_have_text([re.compile(r"R\s3,")])


def test_an_earlier_answer_is_compared_without_the_turns_after_it(tab):
    tab.ask("First.")
    tab.ask("Second.")
    tab.button("Compare").first.click()
    tab.button("Answer beside").click()
    expect(tab.answers).to_have_count(3)
    ended(tab.answers.nth(1))
    assert tab.chat_requests[-1]["messages"] == [{"role": "user", "content": "First."}]
    expect(tab.button("Continue with this")).to_have_count(0)


def test_everything_can_be_done_by_keyboard(tab):
    keyboard = tab.page.keyboard

    def move_to(target, key="Shift+Tab"):
        for _ in range(20):
            keyboard.press(key)
            if target.evaluate("target => target === document.activeElement"):
                return
        pytest.fail(f"{key} does not reach {target}")

    tab.wait_for_state("ready")
    keyboard.type("Two")
    keyboard.press("Shift+Enter")
    keyboard.type("lines.")
    move_to(tab.page.get_by_label("Refine R"), "Tab")
    keyboard.press("ArrowRight")
    move_to(tab.message)
    keyboard.press("Enter")
    ended(tab.answers)
    assert tab.chat_requests[0]["messages"][0]["content"] == "Two\nlines."
    assert tab.chat_requests[0]["refine"] == 1.25

    move_to(tab.button("Compare"))
    for key in ("Enter", "Home", "Tab", "Enter"):
        keyboard.press(key)
    assert counted_refine(ended(tab.answers.nth(1))) == 0
    expect(tab.message).to_be_focused()

    keyboard.type("Forever.\n")
    expect(tab.answers.nth(2)).to_contain_text("On and on.")
    keyboard.press("Escape")
    expect(tab.answers.nth(2)).to_contain_text("Stopped.")
    move_to(tab.link("Runtime"))
    keyboard.press("Enter")
    expect(tab.gauge("KV pool")).to_be_visible()


def test_a_phone_can_chat_and_copy_from_another_machine_without_tls(open_tab, web_server):
    tab = open_tab(f"http://{OTHER_MACHINE}:{web_server.port}", viewport=PHONE, is_mobile=True, has_touch=True)
    assert not tab.page.evaluate("isSecureContext")
    tab.message.fill("Code.")
    tab.button("Send").tap()
    ended(tab.answers).locator("figure").get_by_role("button", name="Copy").tap()
    tab.message.press("Control+V")
    expect(tab.message).to_have_value(CODE)

    tab.page.get_by_role("button", name="Conversations").tap()
    tab.photograph("conversations")
    tab.page.set_viewport_size(PHONE)
    tab.link("New conversation").tap()
    expect(tab.page.get_by_text("Ask anything")).to_be_visible()


def test_what_a_model_or_a_user_writes_stays_text(open_tab, web_server, bystander, bystander_url):
    """The content security policy is switched off, so that the page's own code has to hold."""
    tab = open_tab(web_server.url, bypass_csp=True)
    markup = attack(bystander_url)
    expect(tab.ask(markup)).to_contain_text(PLAIN)
    answer = tab.ask("Attack.")
    tab.page.reload()
    tab.wait_for_state("ready")
    assert tab.page.locator(".question").first.text_content() == markup
    expect(answer).to_contain_text("<script>window.attacked = true;")
    expect(answer).to_contain_text('onerror="window.attacked = true">')
    expect(answer.get_by_role("link", name="Image: chart")).to_have_attribute("href", f"{bystander_url}/image.png")
    for link in answer.get_by_role("link").all():
        assert link.get_attribute("href").startswith(bystander_url)
        link.hover()
    tab.photograph("markup")

    assert tab.page.evaluate("window.attacked") is None
    expect(tab.page.locator("main").locator("script, img, iframe, style, link, meta, svg")).to_have_count(0)
    own_paths = re.compile(rf"{web_server.url}/(web/[\w.]+|v1/chat/completions|#.*|)")
    assert [request.url for request in tab.requests if not own_paths.fullmatch(request.url)] == []
    with pytest.raises(BlockingIOError):
        bystander.accept()


def test_the_browser_would_refuse_markup_and_other_hosts(tab, bystander, bystander_url):
    assert "TrustedHTML" in tab.page.evaluate(
        "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.message; } }"
    )
    tab.page.evaluate(
        """url => Promise.all([
            fetch(url).catch(() => {}),
            new Promise(resolve => Object.assign(new Image(), { onerror: resolve, src: url })),
        ])""",
        bystander_url,
    )
    assert tab.errors
    tab.errors.clear()
    with pytest.raises(BlockingIOError):
        bystander.accept()
