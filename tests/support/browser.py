"""Drives the web page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

SCREENSHOTS = Path(__file__).parents[2] / "build/screenshots"
DESKTOP = {"width": 1200, "height": 760}
PHONE = {"width": 360, "height": 720}
# This name leads to loopback, but the browser trusts it no more than another machine's address without TLS.
OTHER_MACHINE = "workstation.test"

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium, or name its program in CHROMIUM."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


class Tab:
    """Uses the page as a person would, and records what the browser does meanwhile."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.requests = []
        self.errors = []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", self._note_violation)
        self.answers = self.page.get_by_role("article")
        self.banner = self.page.locator("#banner")
        self.message = self.page.get_by_label("Message")
        self.page.goto(url)

    @property
    def chat_requests(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def gauge(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def wait_for_state(self, state):
        expect(self.page.locator("#state")).to_have_text(state)

    def send(self, question):
        """Sends a message, and returns its answer as soon as that has a place."""
        expect(self.button("Send")).to_be_enabled()
        count = self.answers.count()
        self.message.fill(question)
        self.message.press("Enter")
        answer = self.answers.nth(count)
        expect(answer).to_be_visible()
        return answer

    def ask(self, question):
        """Sends a message, and returns its answer once that has ended."""
        return ended(self.send(question))

    def photograph(self, name):
        """Saves the view at both widths and in both colour schemes, and checks that nothing sticks out of it."""
        for width, size in (("phone", PHONE), ("desktop", DESKTOP)):
            self.page.set_viewport_size(size)
            overflows = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.id || one.tagName)"
            assert self.page.locator("html, header, main, #transcript, .card").evaluate_all(overflows) == []
            for scheme in ("dark", "light"):
                self.page.emulate_media(color_scheme=scheme)
                self.page.screenshot(path=SCREENSHOTS / f"{name}-{width}-{scheme}.png", caret="initial")

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.errors.append(message.text)


def ended(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer
