import io
import json
import os
import re
from contextlib import ExitStack

import msgspec
import pexpect
import psutil
import pytest

from rapidmoe.client import Client, RapidMoEError, repl
from rapidmoe.convert.pipeline import convert

from support import parrot, tiny
from support.floats import convert_quietly, open_model
from support.launch import BIN, alive, run, wait_until
from support.screen import lines_on_screen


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
    assert "GPU" not in child.before
    child.logfile_read = shown = io.StringIO()
    child.send("hello\r")
    child.expect(r"(?s)\ufffd.{200}")
    child.sendintr()
    child.expect(r"\[stopped\]")
    child.expect(">>>")
    child.sendintr()
    child.expect("Ctrl-D or /exit leaves")
    child.expect(">>>")
    stats = enter(
        child, "/stats", r"(?s)(\d+) prompt tokens .* until it was stopped.*Conversation: 2 messages.*running"
    )
    assert int(stats[1]) == prompt_tokens(("user", "hello"))
    assert "1 model worker and 1 CPU worker, on cpu; 0 requests running" in stats[0]
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    assert "Prefill: 0/" in shown.getvalue()
    assert "ZeroMQ generate" not in shown.getvalue()  # The request's line would have written over the chat.
    assert len(family) == 3
    assert not any(map(alive, family))


def test_a_workers_death_ends_an_idle_chat_with_its_cause(terminal, bundle):
    child = terminal("rapidmoe-launch", "--model", bundle, "--chat")
    family = psutil.Process(child.pid).children()
    next(process for process in family if "Model worker 0" in process.cmdline()).kill()
    child.expect(r"Model worker 0 \(pid \d+\) was killed by SIGKILL")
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
    enter(child, '"""/nope\r' + "7" * 4096 + '"""', f"too long: {prompt_tokens(*turns)} tokens")
    enter(child, "/refine 1.25", "Refining 1.25 of 6")
    child.sendeof()
    child.expect(pexpect.EOF)
    child = terminal("rapidmoe", "chat", "--connect", server.endpoint)
    child.send("\x1b[A")
    child.expect("/refine 1.25")
    enter(child, "", "Refining 1.25 of 6")
    child.send("/exit\r")
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_commands_shape_the_requests(talkative):
    lines = [
        "/refine 9",
        "/refine x",
        "/nope",
        "/refine 6",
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
        (str(prompt_tokens(("system", "Be brief."), ("user", "the\n\nriver"))), "5"),
        (str(prompt_tokens(("user", "/stone"))), "0"),
    ]
    assert result.stderr.count("R must be a number from 0 to 6") == 2
    assert "There is no command /nope" in result.stderr
    assert "context length is 80" in result.stderr  # "more" came on top of the first answer
    assert "\x1b" not in result.stdout


def test_reasoning_is_shown_apart_and_stats_say_what_was_reused_and_where_the_time_went(scripted):
    lines = [tiny.noise(80), "/think off", "More", "/stats"]
    result = run("rapidmoe", "chat", "--connect", scripted.endpoint, input="\n".join(lines))
    assert result.stdout.splitlines()[:3] == [parrot.GREETING, "Thinking is off.", parrot.PLAIN]
    assert parrot.REASONING in result.stderr
    assert re.search(r"\(96 reused\).*\nEach step took [\d.]+ ms: layers [\d.]+, refining", result.stdout)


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
        (b"/temperature 0,5", "from 0 to 100, written like 0.5"),
        (b"/effort lots", "low, medium, high"),
        (b"/retry", "no message to answer again"),
        (b"/read", "needs the name of a file"),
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


@pytest.fixture
def requests(monkeypatch):
    """The fields of each request that the chat sends."""
    sent = []
    stream = Client.stream

    def recording_stream(client, **options):
        sent.append(msgspec.to_builtins(options))
        return stream(client, **options)

    monkeypatch.setattr(Client, "stream", recording_stream)
    return sent


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_retry_replaces_the_last_answer_under_the_settings_of_the_moment(pipe_to_chat, requests):
    pipe_to_chat(b"/effort low\nOne\n/temperature 0.25\n/think off\n/retry\n/temperature -\nTwo")
    assert [(request["temperature"], request["reasoning_effort"]) for request in requests] == [
        (None, "low"),
        (0.25, None),
        (None, None),
    ]
    assert list(map(contents, requests)) == [["One"], ["One"], ["One", parrot.PLAIN, "Two"]]


def test_retry_sends_a_refused_message_again_with_its_file(pipe_to_chat, requests, tmp_path):
    (tmp_path / "a").write_text("Text")
    with pytest.raises(RapidMoEError):
        pipe_to_chat(f"/system Grow.\n/read {tmp_path}/a\nOne\n/system -\n/retry".encode())
    assert contents(requests[1]) == ["a:\n```\nText\n```\n\nOne"]


def test_a_saved_conversation_is_private_and_goes_on_in_another_chat(pipe_to_chat, requests, tmp_path):
    path = tmp_path / "my chat.json"
    pipe_to_chat(f"/system Bref\nOne\n/save {path}\nTwo\n/save '{path}'".encode())
    assert [(file, file.stat().st_mode & 0o777) for file in tmp_path.iterdir()] == [(path, 0o600)]
    pipe_to_chat(f"Forgotten\n/load {path}\nThree".encode())
    assert contents(requests[-1]) == ["Bref", "One", parrot.GREETING, "Two", parrot.GREETING, "Three"]


@pytest.mark.parametrize("text", ["My notes", '{"messages": [], "model": "mine"}'])
def test_save_replaces_no_file_that_it_did_not_write(pipe_to_chat, capsys, tmp_path, text):
    (tmp_path / "f").write_text(text)
    with pytest.raises(RapidMoEError):
        pipe_to_chat(f"/system Bref\n/save {tmp_path}/f".encode())
    assert "/save did not write it" in capsys.readouterr().err
    assert (tmp_path / "f").read_text() == text


def test_a_save_that_fails_or_has_nothing_to_say_leaves_the_earlier_one(pipe_to_chat, capsys, tmp_path, monkeypatch):
    pipe_to_chat(f"/system First\n/save {tmp_path}/f".encode())
    monkeypatch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    with pytest.raises(RapidMoEError):
        pipe_to_chat(f"/save {tmp_path}/f\n/system Second\n/save {tmp_path}/f".encode())
    assert re.search("no conversation to save yet.\n.*No space left", capsys.readouterr().err)
    assert [json.loads(file.read_text())["messages"][0]["content"] for file in tmp_path.iterdir()] == ["First"]


def test_a_file_that_cannot_be_loaded_or_read_says_why_and_changes_nothing(pipe_to_chat, requests, capsys, tmp_path):
    files = {
        "cut": b'{"messages": [{"role": "user", "con',
        "robot": b'[{"role": "robot", "content": ""}]',
        "deep": b'{"a": ' + b"[" * 100_000,
        "none": b"[]",
        "binary": b"\x7fELF\0\0",
        "empty": b"",
        "long": tiny.noise(40_000).encode(),
        "huge": b"",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.truncate(tmp_path / "huge", 1 << 30)
    os.mkfifo(tmp_path / "fifo")
    causes = {
        ("/load", "cut"): "is not a conversation",
        ("/load", "robot"): "'robot' - at `$[0].role`",
        ("/load", "deep"): "is not a conversation",
        ("/load", "none"): "holds no messages",
        ("/load", "absent"): "No such file",
        ("/load", "fifo"): "is a pipe",
        ("/read", "fifo"): "is a pipe",
        ("/read", ""): "is a folder",
        ("/read", "binary"): "as binary data",
        ("/read", "empty"): "is empty",
        ("/read", "long"): "too long for the context",
        ("/read", "huge"): "is too large",
    }
    lines = ["/think off", "One", *(f"{command} {tmp_path}/{name}" for command, name in causes), "Two"]
    with pytest.raises(RapidMoEError):
        pipe_to_chat("\n".join(lines).encode())
    for cause, line in zip(causes.values(), capsys.readouterr().err.splitlines()[1:], strict=True):
        assert cause in line
    assert contents(requests[-1]) == ["One", parrot.PLAIN, "Two"]


def test_read_files_go_with_only_the_next_message_however_they_are_named(pipe_to_chat, requests, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "Al's a.md").write_bytes("é\r\n```\r\n".encode("utf-8-sig"))
    spellings = ["~/Al's a.md", f'"{tmp_path}/Al\'s a.md"', r"~/Al\'s\ a.md"]
    pipe_to_chat("".join(f"/read {spelling}\n" for spelling in spellings).encode() + b"One\nTwo")
    assert contents(requests[-1]) == [3 * "Al's a.md:\n````\né\n```\n````\n\n" + "One", parrot.GREETING, "Two"]


@pytest.mark.slow
def test_a_terminal_gets_markdown_rendered_and_no_control_character(terminal, tmp_path, calibration):
    pieces = ["## Ti", "tle\n\n- **bo", "ld** <ta", "g>\x1b]0;owned\x07\n```py\n", "x = 1\n``", "`\nThe end"]
    script = ["<|text|>", *pieces, tiny.CONTROLS[0]]
    source = parrot.write_scripted(tmp_path / "source", "<|text|>", [script], special_tokens=[])
    child = terminal("rapidmoe-launch", "--model", convert_quietly(source, tmp_path / "bundle", calibration), "--chat")
    child.send("Hello\r")
    child.expect("(?s)Prefill.*?The end")
    assert "\x1b]" not in child.after
    assert lines_on_screen(child.after, rows=24, columns=200) == [
        *("Title", "", "• bold <tag>]0;owned"),
        *("─── py", "x = 1", "───", "The end"),
    ]
