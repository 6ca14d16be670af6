"""Runs a peer's `llama-bench`."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path


class PeerError(Exception):
    """Says that a peer's `llama-bench` failed, and what it printed."""


class Peer:
    """Runs another engine's `llama-bench`. It is built from the value of --peer, which is NAME=PATH [FLAGS]."""

    def __init__(self, flag_value: str) -> None:
        self.name, _, command = flag_value.partition("=")
        self._command = shlex.split(command)
        try:
            usage = subprocess.run([*self._command, "--help"], capture_output=True, text=True, check=False).stdout
        except OSError as error:
            raise argparse.ArgumentTypeError(f"cannot run '{command}': {error.strerror}") from None
        self._has_depth = "--n-depth" in usage  # ik_llama.cpp has -gp instead.
        # ik_llama.cpp lacks this flag, but its warm-up is only one token.
        self._cold_flags = ["--no-warmup"] if "--no-warmup" in usage else []

    def prefill_s(self, model: Path, threads: int, tokens: int) -> float:
        """Returns the time of a whole prompt."""
        (prompt_rate,) = self._tokens_per_s(model, threads, ["-p", tokens, "-n", 0])
        return tokens / prompt_rate

    def decode_s(self, model: Path, threads: int, tokens: int, context_tokens: int = 0) -> float:
        """Returns the mean time of one token, in an answer of `tokens` that follows a context."""
        flags: list[int | str]
        if not context_tokens:
            flags = ["-p", 0, "-n", tokens]
        elif self._has_depth:
            flags = ["-p", 0, "-n", tokens, "-d", context_tokens]
        else:
            flags = ["-p", 0, "-n", 0, "-gp", f"{context_tokens},{tokens}"]
        (answer_rate,) = self._tokens_per_s(model, threads, flags)
        return 1 / answer_rate

    def cold_prefill_and_decode_s(
        self, model: Path, threads: int, prompt_tokens: int, answer_tokens: int
    ) -> tuple[float, float]:
        """Returns `prefill_s` and `decode_s` at half the cost: the model is loaded once, and nothing warms up."""
        flags = ["-p", prompt_tokens, "-n", answer_tokens, *self._cold_flags]
        prompt_rate, answer_rate = self._tokens_per_s(model, threads, flags)
        return prompt_tokens / prompt_rate, 1 / answer_rate

    def _tokens_per_s(self, model: Path, threads: int, flags: list[int | str]) -> list[float]:
        """Runs each test that the flags describe once, and returns their speeds. A prompt's comes first."""
        command = [*self._command, "-m", str(model), "-t", str(threads), "-r", "1", "-o", "json", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise PeerError(f"{shlex.join(command)} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        json_start = done.stdout.index("[")
        return [float(test["avg_ts"]) for test in json.loads(done.stdout[json_start:])]
