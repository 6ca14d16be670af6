"""Flags, variables and the config file, and the flags that replace a model's own settings."""

import json
import logging
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from rapidmoe.launch.cli import launch, rapidmoe

from support import published, tiny
from support.floats import kl, transformers_logits
from support.ggufs import write_gguf
from support.launch import Launcher, logits


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """The commands run in this process, and set up the log as a program does."""
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("rapidmoe")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr("rapidmoe.launch.commands.serve.guard_stderr", lambda wait_for_reader: None)
    level = log.level
    yield
    log.setLevel(level)


def write_config(text, name="rapidmoe.toml", mode=0o600):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    path.chmod(mode)


def parsed(*args):
    return launch.make_context("rapidmoe-launch", list(args)).params


def refusal(*args, command=launch, env=None):
    result = CliRunner().invoke(command, args, env=env, catch_exceptions=False)
    assert result.exit_code != 0
    return result.stderr


def plan(*args, env=None):
    """Plans a Qwen3 on a host with several GPUs, and returns the report and the log."""
    Path("config.json").write_text(json.dumps(published.QWEN3_235B))
    arguments = ["plan", "-m", ".", "--topology", "a800x2", "--json", *args]
    result = CliRunner().invoke(rapidmoe, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(monkeypatch):
    write_config('top_k = 1\ntop-p = 0.1\nmin_p = 0.1\ninsecure = true\nyes = true\nbind = "tcp://file:1"')
    variables = {"TOP_K": "2", "TOP_P": "0.2", "INSECURE": "0", "ENDPOINT": "tcp://variable:1", "API_KEY": "a b"}
    for name, value in variables.items():
        monkeypatch.setenv(f"RAPIDMOE_{name}", value)
    expected = {"top_k": 3, "top_p": 0.2, "min_p": 0.1, "temperature": None, "insecure": False, "yes": True}
    expected |= {"bind": "tcp://variable:1", "api_keys": ("a b",)}
    assert parsed("--top-k", "3").items() >= expected.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_means_what_the_flags_mean(encoding):
    text = """
        model = "owner/repo@v2"
        context = "8k"
        kv-tokens = 16384
        devices = ["cpu", "cpu"]
        http = 8000
        kv_bits = 8
        expert_cache = 0.25
        api_key = ["sésame", " b "]
        allow_origin = "https://App.example/"
        no_prefix_reuse = true
    """
    flags = "-m owner/repo@v2 --context 8k --kv-tokens 16k --devices cpu,cpu --http 8000 --kv-bits 8 --expert-cache 25%"
    flags += " --api-key sésame --api-key b --allow-origin https://app.example --no-prefix-reuse"
    expected = parsed(*flags.split())
    write_config(text.replace("\n", "\r\n").encode(encoding))
    assert parsed() == expected


def test_paths_are_relative_to_the_file_and_the_default_file_is_then_not_read(tmp_path):
    write_config("broken")
    write_config("", "etc/t.jinja")
    write_config('model = "a/m.gguf"\nchat_template = "t.jinja"\ntopology = "host"\nbind = "ipc://s"', "etc/mine.toml")
    folder = tmp_path / "etc"
    expected = {"model": f"{folder}/a/m.gguf", "chat_template": folder / "t.jinja", "topology": f"{folder}/host"}
    found = parsed("--config", "etc/mine.toml")
    assert found.items() >= expected.items()
    assert Path(found["bind"].removeprefix("ipc://")).absolute() == folder / "s"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("context = 64k", "is not valid TOML: Expected newline"),
        ("model = \u201cm\u201d", "The character there is LEFT DOUBLE QUOTATION MARK"),
        ("```toml", "Delete that Markdown fence"),
        ("contxt = 5", "'contxt' is not a setting. Did you mean 'context'?"),
        ("[server]\nhttp = 1", "'server' is a section"),
        ("top_k = 1\ntop-k = 1", "'top-k' is given twice"),
        ("context = 1.5", "Invalid value for 'context' in"),
        ("temperature = nan", "Invalid value for 'temperature' in"),
        ("cpus = [99999]", "CPU 99999 is not among"),
        ("api_key = true", "'api_key' must be one number, or one text"),
        ('insecure = "false"', "must be true or false"),
        ('model = ""', "'model' is empty"),
        ('chat_template = "a\\tb"', "a backslash must be doubled"),
        ('gpus = 0\ndevices = "cpu"', "not both.\n--gpus is set by 'gpus' in"),
        ('http = "nowhere"', "--http is set by 'http' in"),
        ('model = "é"'.encode("cp1252"), "is not UTF-8 text"),
    ],
)
def test_a_mistake_in_the_file_names_the_file_and_the_key(text, complaint):
    write_config(text)
    message = refusal()
    assert complaint in message
    assert "rapidmoe.toml" in message


def test_a_mistake_in_a_variable_names_it():
    assert "Invalid value for the variable RAPIDMOE_TOP_P" in refusal(env={"RAPIDMOE_TOP_P": "2"})


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--prefix-store-size", "1G"], "No prefix will be kept on disk"),
        (["--prefix-store", "store", "--no-prefix-reuse"], "Give --no-prefix-reuse or --prefix-store, not both"),
        (["--prefix-store", ""], "prefix-store is empty"),
    ],
)
def test_flags_that_would_store_no_prefix_say_so(flags, complaint):
    assert complaint in refusal("-m", "./nowhere", *flags)


def test_no_mistake_repeats_a_key():
    assert "secret" not in refusal("--api-key", "a", "secret")
    assert "secret" not in refusal("--api-key", "secret\x01")


def test_a_file_that_others_could_have_written_may_only_name_the_model_unless_it_is_asked_for(monkeypatch):
    write_config('model = "a/b"', mode=0o666)
    assert parsed()["model"] == "a/b"
    write_config("insecure = true", mode=0o666)
    assert "can be changed by other users" in refusal()
    assert parsed("--config", "rapidmoe.toml")["insecure"]
    assert not parsed("--config", os.devnull)["insecure"]

    write_config("insecure = true")
    if os.geteuid() == 0:
        os.chown("rapidmoe.toml", 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert "belongs to another user" in refusal()


def test_of_two_flags_that_exclude_each_other_the_stronger_source_wins():
    write_config('devices = "cuda:1"')
    for args, env, devices in (
        ([], {}, ["cuda:1"]),
        ([], {"RAPIDMOE_GPUS": "1"}, ["cuda:0"]),
        (["--gpus", "auto"], {}, ["cuda:0", "cuda:1"]),
        (["--devices", "cuda:1"], {"RAPIDMOE_GPUS": "2"}, ["cuda:1"]),
    ):
        report, _ = plan("--context", "64", *args, env=env)
        assert [gpu["device"] for gpu in report["gpus"]] == devices


def test_no_prefix_reuse_yields_to_a_tier_from_a_stronger_source(monkeypatch):
    served = []
    monkeypatch.setattr("rapidmoe.launch.cli.serve", lambda options, hardware, **_: served.append((options, hardware)))
    for text, args, reuses, store in (
        ("no_prefix_reuse = true", ["--prefix-store", "/s"], True, "/s"),
        ("no_prefix_reuse = true", ["--prefix-memory", "1G"], True, None),
        ("no_prefix_reuse = true", ["--prefix-memory", "off"], False, None),
        ('prefix_store = "/s"', ["--no-prefix-reuse"], False, None),
        ('prefix_store = "/s"\nno_prefix_reuse = false', [], True, "/s"),
    ):
        write_config(text)
        CliRunner().invoke(launch, args, catch_exceptions=False)
        options, hardware = served.pop()
        assert (not options.no_prefix_reuse, hardware.prefix_store) == (reuses, store)
    assert "--no-prefix-reuse or --prefix-store, not both" in refusal("--no-prefix-reuse", "--prefix-store", "/s")


def test_plan_takes_its_part_of_the_file_and_yarn_extends_the_default_context(tmp_path):
    write_config('yarn = 4\napi_key = "secret"\nhttp = 8000')
    report, log = plan()
    assert report["context"] == report["longest_context"] == 131072
    assert log == f"Settings from rapidmoe.toml in {tmp_path}: yarn.\n"
    report, log = plan("--yarn", "1", "--log-level", "WARNING")
    assert (report["context"], report["longest_context"], log) == (32768, 40960, "")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages }}\n{% if %}", "not valid Jinja at line 2"),
        ("{{ messages | nothing }}", "No filter named 'nothing'"),
        ("{{ raise_exception('Never.') }}", "Never."),
        ("Some notes.", "never reads the variable `messages`"),
        (" \n", "it is empty"),
        ("{{ messages[0].content * 10**9 }}", "more than its limit"),
        pytest.param("x" * 200_000, "larger than the limit", id="large"),
    ],
)
def test_a_wrong_chat_template_is_refused_before_the_model_is_looked_for(template, complaint):
    Path("mine.jinja").write_text(template)
    message = refusal("-m", "./nowhere", "--chat-template", "mine.jinja")
    assert complaint in message
    assert "mine.jinja" in message


@pytest.mark.parametrize(("ending", "warns"), [("\n", False), ("{# a #} \n{{- '' }}", False), ("\n\n", True)])
def test_white_space_that_an_editor_hides_gets_a_warning_if_it_changes_the_prompt(ending, warns):
    Path("mine.jinja").write_text("{{ messages[0].content }}" + ending)
    assert ("a part of every prompt" in refusal("-m", "./nowhere", "--chat-template", "mine.jinja")) == warns


@pytest.mark.slow
def test_a_launch_follows_the_file_in_every_process(tmp_path):
    sizes = {"model": "qwen2", "max_position_embeddings": 48, "dtype": torch.float32}
    source = tiny.write_checkpoint(tmp_path / "plain", **sizes)
    write_gguf(source, tmp_path / "m.gguf", keys={"general.sampling.temp": 50.0, "general.sampling.top_k": 2})
    Path("t.jinja").write_text("{# <tool_call> #}{{ tools | length if tools }}:{{ messages[0].content }}\r\n", "utf-16")
    cpu = max(os.sched_getaffinity(0))
    write_config(f'yarn = 4\nchat_template = "t.jinja"\ntemperature = 0\nlog_level = "debug"\ncpus = {cpu}')
    with Launcher(tmp_path / "m.gguf", "--devices", "cpu") as server, server.client() as client:
        assert client.status().context == 192
        tokens = tiny.random_tokens(80)
        found = torch.tensor(logits(client, tokens))
        edited = tiny.write_checkpoint(tmp_path / "yarn", rope_scaling={"rope_type": "yarn", "factor": 4.0}, **sizes)
        with_yarn, without = (kl(transformers_logits(folder, tokens)[:-1], found) for folder in (edited, source))
        assert with_yarn < without / 20

        question = [{"role": "user", "content": "Why?"}]
        assert client.tokenize(messages=question, tools=[{"name": "a"}]) == client.tokenize(prompt="1:Why?")

        def answer(**options):
            return client.generate(tokens=tokens, max_tokens=24, seed=1, ignore_eos=True, **options).tokens

        # The file's temperature beats the model's, a request's beats the file's, and the model's top-k stays.
        assert answer() == answer(top_k=1) != answer(temperature=50) == answer(temperature=50, top_k=2)

        children = server.process.children()
        assert all(f"Started as process {child.pid}." in server.log for child in children)
        assert {tuple(child.cpu_affinity()) for child in children} == {(cpu,)}
