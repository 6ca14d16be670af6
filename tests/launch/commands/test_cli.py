import os
import socket
import subprocess

import pytest

from rapidmoe.launch.hardware.topology import read_topology

from support import parrot, tiny
from support.launch import BIN, Launcher, refused, run, wait_until


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--gpus", 99], "asks for 99, but this host has"),
        (["--gpus", "many"], "neither a count nor auto"),
        (["--stream-prefill", "9" * 5000], "is not auto, off or a number"),
        (["--gpus", 0, "--devices", "cpu"], "not both"),
        (["--devices", "cpu,tpu"], "'tpu': it is not a device"),
        (["--devices", ",".join(["cpu"] * 8)], "7 layers cannot occupy 8 devices"),
        (["--refine", 7], "from 0 to 6"),
        (["--refine", "nan"], "from 0 to 6"),
        (["--recipe", "paper"], "has the neuron recipe"),
        (["--context", 5000], "at most 4096"),
        (["--context", "2k", "--kv-tokens", "1K"], "--kv-tokens is 1024, but the KV pool must hold one whole sequence"),
        (["--kv-tokens", "1.5k"], "is not a number of tokens"),
        (["--bind", "localhost:80"], "ipc://PATH or tcp://HOST:PORT"),
        (["--bind", "tcp://0.0.0.0:0"], "Give --api-key, or --insecure"),
        (["--bind", "ipc:///no/such/folder/s"], "No such file or directory"),
        (["--bind", f"ipc://{__file__}"], "exists and is not a socket"),
        (["--topology", __file__], "as a topology"),
        (["--topology", "a800"], "nor is it one of 4090x1, 4090x7, a800x2"),
        (["--model", "./nowhere"], "There is no file or folder ./nowhere"),
        (["--model", ""], "model is empty"),
        (["--model", "~no-one/x"], "There is no file or folder"),
        (["--bind", "tcp://127.0.0..1:5555"], "Cannot listen"),
        (["--model", __file__], "not a GGUF file"),
        (["--model", "/usr"], "is not a model"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_its_cause_and_no_traceback(bundle, args, complaint):
    assert complaint in refused("rapidmoe-launch", "--model", bundle, *args)


def test_a_busy_port_is_refused(bundle):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        endpoint = f"tcp://127.0.0.1:{busy.getsockname()[1]}"
        assert "already in use" in refused("rapidmoe-launch", "--model", bundle, "--bind", endpoint)


def test_chat_without_a_server_says_how_to_start_one():
    assert "start one with rapidmoe-launch" in refused("rapidmoe", "chat", input="hello")


def test_a_topology_may_be_utf_16(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "host").write_text('{"nodes": [{"id": 0, "cpus": [3], "memory_bytes": 1}], "free_bytes": 1}', "utf-16")
    assert read_topology("host").nodes[0].cpus == (3,)


def test_variables_and_flags_from_a_windows_file_work(parrot_bundle):
    variables = {"RAPIDMOE_API_KEY": "secret\r", "RAPIDMOE_ISA": "portable\r"}
    with Launcher(f"{parrot_bundle}\r", "--recipe", "neuron\r", http=True, env=variables) as server:
        assert server.ask("/v1/models", headers={"Authorization": "Bearer secret"})[0] == 200
        assert server.ask("/v1/models")[0] == 401
        with server.client(api_key="secret\r\n") as client:
            assert client.tokenize(prompt="a")
        variables["RAPIDMOE_ENDPOINT"] = f"{server.endpoint}\r"
        assert parrot.GREETING in run("rapidmoe", "chat", "\r", input="Hello", env=os.environ | variables).stdout


@pytest.mark.slow
def test_a_checkpoint_is_converted_once_and_chat_finds_the_server_unaided(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "mon modèle", num_hidden_layers=1, tie_word_embeddings=True)
    (tmp_path / "rapidmoe.toml").write_bytes('model = "mon modèle"\r\n'.encode("utf-8-sig"))
    first = run("rapidmoe-launch", "--chat", cwd=tmp_path, input="")
    assert first.returncode == 0, first.stderr
    assert "from rapidmoe.toml" in first.stderr
    assert "Converting layers: 1 of 1" in first.stderr

    log, env = tmp_path / "log", os.environ | {"RAPIDMOE_MODEL": str(source)}
    with (
        log.open("w") as file,
        subprocess.Popen([BIN / "rapidmoe-launch", "--context", "50"], env=env, stderr=file) as server,
    ):
        try:
            wait_until(lambda: "Ready" in log.read_text())
            assert "Last answer:" in run("rapidmoe", "chat", input="hello\n/stats\n").stdout
        finally:
            server.terminate()
    assert "Convert" not in log.read_text()
