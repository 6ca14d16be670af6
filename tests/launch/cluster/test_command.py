"""What `rapidmoe cluster` does before it starts Ray."""

import os
import subprocess
import sys

import pytest

from support.launch import free_port, refused


def python(code):
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)


def test_without_the_extra_it_says_how_to_install_it():
    result = python("import sys; sys.modules['ray'] = None; from rapidmoe.launch import cli; cli.rapidmoe(['cluster'])")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: `rapidmoe cluster` needs Ray Serve.")
    assert "pip install '.[ray]'" in result.stderr


def test_neither_the_commands_nor_a_server_load_ray_or_torch():
    result = python("import sys, rapidmoe.launch.cli; print(sorted({'ray', 'torch'} & sys.modules.keys()))")
    assert result.stdout == "[]\n"


def test_it_listens_beyond_loopback_only_with_a_key():
    assert "Give --api-key" in refused("rapidmoe", "cluster", "--http", "0.0.0.0:0")


@pytest.mark.cluster
def test_an_address_that_is_wrong_or_dead_is_refused(tmp_path):
    (tmp_path / "rapidmoe.toml").write_text('address = "ray://127.0.0.1:10001"\nhttp = 0')
    assert "--address must be auto, or" in refused("rapidmoe", "cluster", cwd=tmp_path)
    variables = os.environ | {"RAPIDMOE_ADDRESS": f"127.0.0.1:{free_port()}"}
    assert "Cannot join the Ray cluster" in refused("rapidmoe", "cluster", cwd=tmp_path, env=variables)
