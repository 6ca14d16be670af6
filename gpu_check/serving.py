"""Serves a random model of Granite's shapes with the real commands, and compares its scores with the `cpu` device's."""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapidmoe.client import Client
from rapidmoe.protocols.replies import Completion

from support import published, tiny
from support.launch import BIN, Launcher, logits

LAUNCHES = {
    "one-worker": ["--devices", "cuda:0"],
    "two-workers": ["--devices", "cuda:0,cuda:0"],
    "quarter-cached": ["--devices", "cuda:0", "--expert-cache", "25%"],
}
CONVERSIONS = {"convert": "1", "convert-on-cpu": "0"}  # The values are those of --gpus.
# The devices round differently. They may differ by this fraction of what leaving out all refinement changes.
TOLERANCE = 0.4

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Sizes:
    """Holds the model's shapes and the lengths of the requests."""

    model: dict[str, Any]  # These settings replace those of the tests' tiny Granite.
    context: int
    prompt_tokens: int
    answer_tokens: int
    bench_arguments: str


_GRANITE_SHAPES = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_local_experts",
    "num_experts_per_tok",
    "vocab_size",
    "max_position_embeddings",
]
SIZES = {
    "full": Sizes(
        model={name: published.GRANITE[name] for name in _GRANITE_SHAPES},
        context=8192,
        prompt_tokens=96,
        answer_tokens=32,
        bench_arguments="--lengths 128,1024 --batches 1,4 --answer-tokens 64 --requests 8",
    ),
    "small": Sizes(
        model={"intermediate_size": 16, "num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2},
        context=32,
        prompt_tokens=10,
        answer_tokens=4,
        bench_arguments="--lengths 4 --batches 1 --answer-tokens 2 --requests 0",
    ),
}


def convert(folder: Path, sizes: Sizes, recipe: str, gpus: str) -> None:
    """Writes a random checkpoint, and converts it into `folder`/bundle.

    `gpus` is the value of `--gpus`. Whatever `folder` held before is deleted.
    """
    shutil.rmtree(folder, ignore_errors=True)
    # A random model ends an answer only by chance, so one token in every `answer_tokens` is made an end token.
    vocab_size = sizes.model.get("vocab_size", tiny.VOCAB)
    end_tokens = list(range(0, vocab_size, sizes.answer_tokens))
    source = tiny.write_checkpoint(folder / "random-granite", eos_token_id=end_tokens, **sizes.model)
    _fill_vocabulary(source / "tokenizer.json", vocab_size)
    text = folder / "calibration.txt"
    text.write_text(tiny.noise(2000))
    options: list[str | Path] = ["--recipe", recipe, "--calibration", text, "--gpus", gpus, "--yes"]
    subprocess.run([BIN / "rapidmoe", "convert", source, "--out", folder / "bundle", *options], check=True)
    shutil.rmtree(source)


def _fill_vocabulary(tokenizer: Path, vocab_size: int) -> None:
    """Gives a word to each token that the model has and the tests' tiny tokenizer lacks."""
    definition = json.loads(tokenizer.read_text("utf-8"))
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), vocab_size)}  # Ġ stands for a space.
    tokenizer.write_text(json.dumps(definition), "utf-8")


def serve(bundle: Path, sizes: Sizes, arguments: list[str]) -> None:
    """Launches on the GPU with these arguments, runs the clients, and compares with a launch on the CPU."""
    prompt = tiny.random_tokens(sizes.prompt_tokens)
    print("$ rapidmoe-launch", *arguments, "--context", sizes.context)
    with Launcher(bundle, *arguments, "--context", sizes.context, wait=False) as server:
        try:
            server.wait_ready()
            with server.client() as client:
                prefill = logits(client, prompt)
                answer = client.generate(
                    tokens=prompt, max_tokens=sizes.answer_tokens, seed=0, ignore_eos=True, logprobs=20
                )
            _run_client(server.endpoint, ["chat"], typed="Hello\n/stats\n")
            _run_client(server.endpoint, ["bench", *sizes.bench_arguments.split()])
        finally:
            print(f"\nThe server's log:\n{server.log}")
    with Launcher(bundle, "--gpus", 0, "--context", sizes.context) as server, server.client() as client:
        compare_with_cpu(client, prompt, prefill, answer)


def _run_client(endpoint: str, arguments: list[str], typed: str = "") -> None:
    print("\n$ rapidmoe", *arguments)
    subprocess.run([BIN / "rapidmoe", *arguments, "--connect", endpoint], input=typed, text=True, check=True)


def compare_with_cpu(cpu: Client, prompt: list[int], prefill: Floats, answer: Completion) -> None:
    """Exits with an error if the GPU's scores are too far from the CPU's.

    Prefill is judged by its logits, and decode by the log-probabilities of each step's likeliest tokens. `prefill`
    holds the GPU's logits after each token of the prompt but the last, and `answer` is what the GPU generated from
    that prompt. `cpu` is a client of a server that runs the same bundle on the CPU.
    """
    candidates = np.array([[candidate.token for candidate in sampled.top] for sampled in answer.logprobs])
    decode = np.array([[candidate.logprob for candidate in sampled.top] for sampled in answer.logprobs], np.float32)

    def cpu_scores(refine: float | None) -> dict[str, Floats]:
        """Returns the CPU's counterparts of the GPU's scores, by phase. A `refine` of None is the server's default."""
        rows = logits(cpu, prompt + answer.tokens, refine=refine)
        prompt_logits, answer_logits = np.split(rows, [len(prompt) - 1])
        logprobs = answer_logits - np.logaddexp.reduce(answer_logits, axis=1, keepdims=True)
        return {"prefill": prompt_logits, "decode": np.take_along_axis(logprobs, candidates, axis=1)}

    expected = cpu_scores(refine=None)
    unrefined = cpu_scores(refine=0)
    wrong_phases = []
    for phase, found in (("prefill", prefill), ("decode", decode)):
        error = typical_distance(found, expected[phase])
        allowed = TOLERANCE * typical_distance(unrefined[phase], expected[phase])
        print(f"In {phase}, scores differ from the cpu device's by {error:.4f} nats, and {allowed:.4f} is allowed.")
        if not error <= allowed:  # A NaN fails too.
            wrong_phases.append(phase)
    if wrong_phases:
        sys.exit(f"The GPU's scores are wrong in {' and '.join(wrong_phases)}.")


def typical_distance(found: Floats, expected: Floats) -> float:
    """Returns the median, over the rows, of the root mean square of their differences.

    A mean would not do, because rounding routes a few rows to another expert, and those differ by far more.
    """
    return float(np.median(np.sqrt(np.square(found - expected).mean(axis=1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*CONVERSIONS, *LAUNCHES])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--size", choices=SIZES, required=True)
    arguments = parser.parse_args()
    sizes = SIZES[arguments.size]
    if arguments.task in CONVERSIONS:
        convert(arguments.folder, sizes, arguments.recipe, gpus=CONVERSIONS[arguments.task])
    else:
        serve(arguments.folder / "bundle", sizes, LAUNCHES[arguments.task])


if __name__ == "__main__":
    main()
