"""The mailbox and the pool under seeded load, as they are compiled for use and under ThreadSanitizer."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(folder, *flags):
    sources = Path(__file__).with_name("mailbox_stress.cpp"), ROOT / "kernels/cpu/csrc/pool.cpp"
    subprocess.run(["g++", "-std=c++20", "-pthread", f"-I{ROOT}", *flags, *sources, "-o", folder / "a"], check=True)
    return folder / "a"


def run(program, *args):
    """ThreadSanitizer may not start under the address randomization of newer kernels, so do without if allowed."""
    fixed = ["setarch", "-R"] * (subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode == 0)
    return subprocess.run([*fixed, program, *map(str, args)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tsan"), "-O1", "-fsanitize=thread")


def test_every_answer_is_right_and_no_wake_up_is_lost(tmp_path):
    program = build(tmp_path, "-O3")
    assert [run(program, seed).stdout for seed in range(5)] == ["0 wrong\n"] * 5


@pytest.mark.parametrize("seed", range(3))
def test_thread_sanitizer_finds_no_race(sanitized, seed):
    done = run(sanitized, seed)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 wrong\n", "")


def test_thread_sanitizer_does_find_an_answer_that_is_read_too_soon(sanitized):
    assert "ThreadSanitizer: data race" in run(sanitized, 0, "hasty").stderr
