"""The conversations that the browser keeps."""

import json

import pytest
from playwright.sync_api import expect

from rapidmoe.client.repl.conversation import Conversation

from support.browser import ended
from support.web_model import PLAIN

pytestmark = pytest.mark.browser

# Users' browsers hold records like this one, so it must open in every later version.
VERSION_1 = {
    "id": "old",
    "revision": 3,
    "updatedMs": 1_798_761_600_000,
    "settings": {"systemPrompt": "Be kind.", "temperature": None, "refine": 99},
    "turns": [
        {
            "question": "Who are you?",
            "chosen": 1,
            "answers": [
                {
                    "options": {"systemPrompt": "Be kind.", "temperature": 0.7, "refine": refine, "seed": 5},
                    "text": text,
                    "reasoning": "",
                    "ending": "complete",
                    "error": "",
                    "usage": {
                        "prompt_tokens": 20,
                        "completion_tokens": 4,
                        "prompt_tokens_details": {"cached_tokens": 8},
                        "mean_refined": refine + 0.1,
                    },
                    "firstTokenS": 0.25,
                    "lastTokenS": 0.49,
                    "tokensPerS": 12.5,
                }
                for refine, text in ((2, "Nobody."), (6, "A model."))
            ],
        }
    ],
}


def titles(tab):
    return tab.page.get_by_role("navigation", name="Conversations").get_by_role("link")


def test_a_reload_keeps_the_conversations_with_their_settings_and_figures(tab):
    tab.page.get_by_label("Refine R").fill("2.5")
    shown = tab.ask("Code.").inner_text()
    tab.link("New conversation").click()
    expect(tab.answers).to_have_count(0)
    tab.page.get_by_label("Refine R").fill("0")
    tab.ask("Hello.")

    tab.page.reload()
    expect(tab.answers).to_contain_text(PLAIN)
    expect(titles(tab)).to_have_text(["Hello.", "Code."])
    tab.link("Code.").click()
    expect(tab.answers).to_have_text(shown, use_inner_text=True)
    expect(tab.page.get_by_label("Refine R")).to_have_value("2.5")


def test_a_reload_in_the_middle_keeps_what_had_arrived(tab):
    expect(tab.send("Forever.")).to_contain_text("On and on.")
    tab.page.reload()
    expect(tab.answers).to_contain_text("On and on.")
    expect(tab.answers).to_contain_text("Interrupted")
    expect(tab.ask("Hello.")).to_contain_text(PLAIN)


def test_a_stored_conversation_of_version_1_goes_on_beside_a_damaged_one(tab, web_server):
    records = {"rapidmoe.conversation.v1.old": json.dumps(VERSION_1), "rapidmoe.conversation.v1.bad": '{"id": "ba'}
    tab.page.evaluate("records => Object.assign(localStorage, records) && null", records)
    tab.page.reload()
    tab.link("Who are you?").click()
    expect(tab.answers.last).to_contain_text("4 tokens at 12.5 tokens/s · first in 0.25 s · 8 of 20 prompt tokens")
    expect(tab.ask("Hello.")).to_contain_text(PLAIN)
    (request,) = tab.chat_requests
    assert [message["content"] for message in request["messages"]] == ["Be kind.", "Who are you?", "A model.", "Hello."]
    with web_server.client() as client:
        assert request["refine"] == client.status().max_refine
    assert tab.page.evaluate("localStorage['rapidmoe.conversation.v1.bad']") == '{"id": "ba'


def test_two_tabs_follow_each_other(tab, open_tab):
    tab.ask("First.")
    other = open_tab(tab.page.url, beside=tab)
    expect(other.answers).to_have_count(1)
    other.ask("Second.")
    expect(tab.answers.nth(1)).to_contain_text(PLAIN)
    tab.ask("Third.")
    expect(other.page.locator(".question")).to_have_text(["First.", "Second.", "Third."])
    expect(titles(other)).to_have_count(1)


def test_two_tabs_that_change_one_conversation_at_once_both_keep_theirs(tab, open_tab):
    tab.ask("First.")
    held = []
    tab.page.route("**/completions", lambda route: held.append(route))
    answer = tab.send("Slow.")
    other = open_tab(tab.page.url, beside=tab)
    expect(other.answers).to_have_count(2)
    other.ask("Quick.")
    held[0].continue_()
    ended(answer)

    expect(titles(tab)).to_have_count(2)
    for each in (tab, other):
        each.page.reload()
    expect(tab.page.locator(".question")).to_have_text(["First.", "Slow."])
    expect(tab.answers.last).to_contain_text(PLAIN)
    expect(other.page.locator(".question")).to_have_text(["First.", "Slow.", "Quick."])


def test_with_full_storage_a_chat_can_be_exported_for_the_repl_and_is_saved_once_there_is_room(tab):
    tab.ask("Old. " * 200)
    tab.link("New conversation").click()
    expect(tab.answers).to_have_count(0)
    tab.page.evaluate("""() => {
        for (let size = 1 << 23; size > 0; size >>= 1) {
            try { localStorage.setItem(`filler ${size}`, "x".repeat(size)); } catch {}
        }
    }""")
    expect(tab.ask("Привет.")).to_contain_text(PLAIN)
    expect(tab.page.get_by_role("alert")).to_contain_text("storage is full")
    with tab.page.expect_download() as download:
        tab.button("Export").click()
    loaded = Conversation.load(download.value.path())
    assert [turn.content for turn in loaded.turns] == ["Привет.", PLAIN]

    titles(tab).last.click()
    expect(tab.page.locator(".question")).to_contain_text("Old.")
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete").click()
    expect(tab.page.get_by_role("alert")).to_be_hidden()
    tab.page.reload()
    expect(titles(tab)).to_have_text(["Привет."])


def test_a_reload_keeps_what_has_been_typed_but_not_sent(tab):
    tab.message.fill("Half a thought")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.reload()
    expect(tab.message).to_have_value("Half a thought")
    expect(tab.page.get_by_label("System prompt")).to_have_value("Be brief.")


def test_a_conversation_that_another_tab_deletes_stays_deleted(tab, open_tab):
    tab.page.route("**/completions", lambda route: None)  # The answer never comes.
    tab.send("Hello.")
    other = open_tab(tab.page.url, beside=tab)
    other.page.once("dialog", lambda dialog: dialog.accept())
    other.button("Delete").click()
    expect(tab.answers).to_have_count(0)
    assert tab.page.evaluate("localStorage.length") == 0


def test_deleting_asks_first_and_also_ends_an_answer(tab):
    expect(tab.send("Forever.")).to_contain_text("On and on.")
    tab.page.once("dialog", lambda dialog: dialog.dismiss())
    tab.button("Delete").click()
    expect(titles(tab)).to_have_count(1)
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete").click()
    expect(tab.answers).to_have_count(0)
    tab.ask("Hello.")
    tab.page.reload()
    expect(titles(tab)).to_have_text(["Hello."])
