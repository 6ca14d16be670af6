import socket
from contextlib import ExitStack

import pytest

from support import web_model
from support.browser import DESKTOP, OTHER_MACHINE, Tab, chromium
from support.floats import convert_quietly
from support.launch import Server


@pytest.fixture(scope="session")
def bystander():
    """A socket to which the model's attack points. Nothing accepts, so every connection stays in its queue."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="session")
def bystander_url(bystander):
    return f"http://127.0.0.1:{bystander.getsockname()[1]}"


@pytest.fixture(scope="session")
def web_bundle(tmp_path_factory, calibration, bystander_url):
    folder = tmp_path_factory.mktemp("page")
    checkpoint = web_model.write_checkpoint(folder / "scripted", bystander_url)
    return convert_quietly(checkpoint, folder / "bundle", calibration)


@pytest.fixture(scope="session")
def web_server(web_bundle):
    with Server(web_bundle, http=0, refine=1, temperature=0.6, allow_host=[OTHER_MACHINE]) as running:
        yield running


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def open_tab(browser):
    """Opens a page in a new profile, or else in that of the tab `beside`. An uncaught error fails the test."""
    tabs = []
    with ExitStack() as stack:

        def open_at(url, beside=None, **options):
            if beside:
                context = beside.page.context
            else:
                context = stack.enter_context(browser.new_context(**{"viewport": DESKTOP} | options))
            tabs.append(Tab(context, url))
            return tabs[-1]

        yield open_at
    assert [error for tab in tabs for error in tab.errors] == []


@pytest.fixture
def tab(open_tab, web_server):
    return open_tab(web_server.url)
