import io
import os
import re
from contextlib import ExitStack

import pexpect
import psutil
import pytest

from rapidmoe.client import Client, RapidMoEError, repl
from rapidmoe.convert.pipeline import convert

from support import parrot, tiny
from support.floats import open_model
from support.launch import BIN, alive, run, wait_until


@pytest.fixture
def terminal():
    """Starts a command and waits for its prompt. Hangs up afterwards, or a failed test would keep the socket."""

    def start(command, *args):
        env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(
            str(BIN / command), list(map(str, args)), env=env, encoding="utf-8", timeout=90, dimensions=(24, 200)
        )
        children.enter_context(child).expect(">>>")
        return child

    with ExitStack() as children:
        yield start


def enter(child, keys, reply):
    child.send(keys + "\r")
    child.expect(reply)
    match = child.match
    child.expect(">>>")
    return match


def prompt_tokens(*turns):
    text = "".join(f"<|role|>{role}<|text|>{content}<|end|>\n" for role, content in turns) + "<|role|>assistant<|text|>"
    return len(tiny.make_tokenizer().encode(text).ids)


@pytest.fixture(scope="module")
def talkative(tmp_path_factory, calibration):
    """A model with no end token."""
    folder = tmp_path_factory.mktemp("talkative")
    source = tiny.write_checkpoint(
        folder / "source", eos_token_id=None, num_hidden_layers=2, max_position_embeddings=10**5
    )
    convert(open_model(source), "talkative", folder / "bundle", "neuron", calibration, lambda *_: None)
    return folder / "bundle"


def test_ctrl_c_stops_the_answer_and_not_the_program(terminal, talkative):
    child = terminal("rapidmoe-launch", "--model", talkative, "--chat", "--devices", "cpu")
    family = psutil.Process(child.pid).children()
    child.send("hello\r")
    child.expect(r"(?s)\ufffd.{200}")
    child.sendintr()
    child.expect(r"\[stopped\]")
    child.expect(">>>")
    child.sendintr()
    child.expect("Ctrl-D or /exit leaves")
    child.expect(">>>")
    enter(child, "/stats", r"(?s)Conversation: 2 messages.* 0 requests running")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    assert len(family) == 3
    assert not any(map(alive, family))


def test_a_workers_death_ends_an_idle_chat_with_its_cause(terminal, bundle):
    child = terminal("rapidmoe-launch", "--model", bundle, "--chat")
    family = psutil.Process(child.pid).children()
    next(process for process in family if "GPU worker 0" in process.cmdline()).kill()
    child.expect(r"GPU worker 0 \(pid \d+\) was killed by SIGKILL")
    child.expect(pexpect.EOF)
    assert "Traceback" not in child.before
    assert child.wait() == 1
    wait_until(lambda: not any(map(alive, family)), 5)


@pytest.mark.slow
def test_closing_the_terminal_of_a_launchs_chat_lets_other_clients_requests_end(terminal, parrot_bundle, tmp_path):
    child = terminal("rapidmoe-launch", "--model", parrot_bundle, "--chat", "--bind", f"ipc://{tmp_path}/s")
    with Client(f"ipc://{tmp_path}/s") as client:
        stream = client.stream(tokens=[5], ignore_eos=True, max_tokens=300)
        next(deltas := iter(stream))
        child.ptyproc.fileobj.close()
        list(deltas)
    assert (stream.completion.finish_reason, child.wait()) == ("length", 0)


def test_several_lines_make_one_message_and_history_outlives_the_program(terminal, server):
    turns = ("system", "three\nfour"), ("user", "/nope\n" + "7" * 4096)
    child = terminal("rapidmoe", "chat", "--connect", server.endpoint)
    enter(child, "/system one\\\rtwo", "System prompt: one\r\ntwo")
    enter(child, "/system three\x1b\rfour", "System prompt: three\r\nfour")
    enter(child, '"""/nope\r' + "7" * 4096 + '"""', f"the prompt has {prompt_tokens(*turns)} tokens")
    enter(child, "/refine 1.25", "Refining 1.25 of 3")
    child.sendeof()
    child.expect(pexpect.EOF)
    child = terminal("rapidmoe", "chat", "--connect", server.endpoint)
    child.send("\x1b[A")
    child.expect("/refine 1.25")
    enter(child, "", "Refining 1.25 of 3")
    child.send("/exit\r")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_commands_shape_the_requests(talkative):
    lines = [
        "/refine 9",
        "/refine x",
        "/nope",
        "/refine 3",
        "/system Be brief.",
        '"""',
        "the",
        "",
        "river",
        '"""',
        "/stats",
    ]
    lines += ["more", "/clear", "/system -", "/refine 0", '"""a""" b', "/clear", " /stone", "/stats"]
    result = run("rapidmoe-launch", "--model", talkative, "--chat", "--context", 80, input="\r\n".join(lines))
    assert result.returncode == 1  # one message was too long
    assert re.findall(r"(\d+) prompt tokens.*mean refined (\d)", result.stdout) == [
        (str(prompt_tokens(("system", "Be brief."), ("user", "the\n\nriver"))), "3"),
        (str(prompt_tokens(("user", "/stone"))), "0"),
    ]
    assert result.stderr.count("R must be a number from 0 to 3") == 2
    assert "There is no command /nope" in result.stderr
    assert "the context holds 80" in result.stderr  # "more" came on top of the first answer
    assert "\x1b" not in result.stdout


def test_reasoning_is_shown_apart_and_stats_say_what_was_reused_and_where_the_time_went(scripted):
    lines = [tiny.noise(80), "/think off", "More", "/stats"]
    result = run("rapidmoe", "chat", "--connect", scripted.endpoint, input="\n".join(lines))
    assert result.stdout.splitlines()[:3] == [parrot.GREETING, "Thinking is off.", parrot.PLAIN]
    assert parrot.REASONING in result.stderr
    assert re.search(r"\(96 reused\).*\nEach token took [\d.]+ ms: layers [\d.]+, refining", result.stdout)


@pytest.fixture
def pipe_to_chat(scripted, monkeypatch):
    def chat(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        repl.chat(scripted.endpoint, None)

    return chat


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pipe_with_a_byte_order_mark_is_read(pipe_to_chat, capsys, encoding):
    pipe_to_chat("/system Très bref 🦆\r\n/think off\r\nHello\r\n".encode(encoding))
    assert capsys.readouterr().out.splitlines() == ["System prompt: Très bref 🦆", "Thinking is off.", parrot.PLAIN]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("/clear\ncafé au lait\n".encode("cp1252"), "Line 2 of the input is not UTF-8"),
        ("Hello\n".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"/boot is full, why?", "There is no command /boot"),
        (b"/refine 1,5", "not '1,5'"),
        (b"/think yes", "not 'yes'"),
        (b"/exit codes, what are they?", "Nothing may follow /exit"),
        (b"/clear the table", "Nothing may follow /clear"),
        (b'"""one\ntwo\n', 'ends before the """'),
    ],
)
def test_a_piped_line_that_is_not_understood_fails_the_chat_with_its_cause(pipe_to_chat, capsys, data, cause):
    with pytest.raises(RapidMoEError) as caught:
        pipe_to_chat(data)
    shown = capsys.readouterr()
    assert cause in f"{shown.err}{caught.value}"
    assert parrot.GREETING not in shown.out
