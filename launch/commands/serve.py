"""Runs a `Server` in the foreground for `rapidmoe-launch`: handles signals, drains, and holds the optional chat."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import NoReturn

from rapidmoe.launch.commands import settings
from rapidmoe.launch.commands.program import prefix_log
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.server import Server
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.process.stderr import guard_stderr
from rapidmoe.protocols.endpoint import default_endpoint
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)


def prepare_to_serve(process_name: str, *, chat: bool = False) -> None:
    """Sets up the log of a command that serves, and makes SIGTERM and SIGHUP raise SystemExit."""
    guard_stderr(wait_for_reader=chat)  # A chat writes the model's reasoning there, and none of that may be dropped.
    if not sys.stderr.isatty():  # In a log file, every line names its process.
        prefix_log(process_name)
    settings.log_sources()
    for number in drain_signals():
        signal.signal(number, _exit)


def drain_signals() -> list[signal.Signals]:
    """Returns the signals after which a server drains and stops. nohup ignores SIGHUP, and that must last."""
    return [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]


def serve(options: LaunchOptions, hardware: Hardware, *, chat: bool) -> None:
    """Serves until a signal arrives, a process fails or the chat ends. With `chat`, a chat runs in this terminal."""
    has_own_endpoint = options.bind is not None
    options = replace(
        options, bind=options.bind or default_endpoint(), chat_shares_terminal=chat and sys.stderr.isatty()
    )
    with Server.from_options(options, hardware) as server:
        try:
            log.info("Ready on %s", server.endpoint)
            if server.http_url:
                log_http_address(server.http_url)
            if chat:
                with _draining_on_hangup():
                    _chat_until_failure(server, options.api_keys[0] if options.api_keys else None)
                server.stop(drain=False)
            else:
                connect_flag = f" --connect {server.endpoint}" if has_own_endpoint else ""
                log.info("Talk to it with: rapidmoe chat%s", connect_flag)
                server.wait()
        except SystemExit:
            log_draining(options)
            server.stop()
            server.wait()  # It raises if a process failed meanwhile.
            raise


def log_http_address(url: str) -> None:
    if url.startswith("http://"):
        log.info("Chat in a browser at %s", url)
        log.info("OpenAI's API is at %s/v1 and Anthropic's at %s", url, url)
    else:
        log.info("OpenAI's and Anthropic's APIs are on %s", url)


def log_draining(options: LaunchOptions) -> None:
    log.info("Stopping, once the open requests have ended or in %g s.", options.drain_timeout)


def _exit(number: int, frame: FrameType | None) -> NoReturn:
    """Handles a signal by raising SystemExit, which makes a ready server drain."""
    # A terminal that closes sends SIGHUP twice, from the shell and from the kernel. The second must not end the drain.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise SystemExit(0)


@contextmanager
def _draining_on_hangup() -> Iterator[None]:
    """Acts as on SIGHUP if the terminal has closed. A chat may see that first, as an error or the end of its input."""
    had_terminal = sys.stdin.isatty()
    try:
        yield
    finally:
        if had_terminal and not sys.stdin.isatty():
            # Output that is still buffered would fail to be written, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            _exit(signal.SIGHUP, None)


def _chat_until_failure(server: Server, api_key: str | None) -> None:
    """Runs the REPL on the main thread, which Ctrl-C needs. If the server fails, a signal interrupts the REPL."""
    from rapidmoe.client import repl  # Its line editor is slow to import, and most launches have no chat.

    def interrupt_on_failure() -> None:
        try:
            server.wait()
        except RapidMoEError:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, _exit)
    try:
        threading.Thread(target=interrupt_on_failure, daemon=True).start()
        repl.chat(server.endpoint, api_key)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if server.failure:
            raise server.failure
