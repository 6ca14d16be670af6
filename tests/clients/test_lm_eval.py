"""lm-eval scores a multiple-choice task with the command of docs/clients.md, and transformers checks the scores."""

import json
import shlex

import pytest
import torch
from tokenizers import Tokenizer

from support import tiny
from support.clients import Clients
from support.floats import transformers_model
from support.ggufs import write_gguf
from support.launch import Server

pytestmark = pytest.mark.clients

CHOICES = ["river stone", "north light", "slowly été", "мир 世界 was"]
QUESTIONS = [" ".join(tiny.words(8 + 9 * seed, seed).split()) for seed in range(6)]


def choice_logprobs(model, tokenizer, question):
    """Returns the log-probability of each choice after the question and a space."""
    question_length = len(tokenizer.encode(question).ids)
    totals = []
    for choice in CHOICES:
        tokens = torch.tensor(tokenizer.encode(f"{question} {choice}").ids)
        with torch.inference_mode():
            logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        totals.append(float(logprobs[question_length - 1 :].sum()))
    return totals


def write_task(folder, answers):
    rows = [{"question": question, "answer": answer} for question, answer in zip(QUESTIONS, answers, strict=True)]
    (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": CHOICES,
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))


def test_lm_eval_gives_each_choice_the_score_that_transformers_gives_it(models, tmp_path, guard):
    checkpoint = models["granite"]
    model = transformers_model(checkpoint)
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    expected = torch.tensor([choice_logprobs(model, tokenizer, question) for question in QUESTIONS])
    # The task calls the model's favourite right in the first four questions, and wrong in the last two.
    write_task(tmp_path, expected[:4].argmax(1).tolist() + expected[4:].argmin(1).tolist())

    with Server(write_gguf(checkpoint, tmp_path / "tiny.gguf"), http=0) as server:
        clients = Clients(server.port, tmp_path, guard)
        (example,) = clients.examples("lm-eval", "sh")
        command = shlex.split(example.replace("\\\n", "").replace("arc_easy", "quiz.yaml"))
        clients.run(*command, "--log_samples", "--output_path", "results")

    (samples_file,) = tmp_path.glob("results/*/samples_quiz_*.jsonl")
    samples = [json.loads(line) for line in samples_file.read_text().splitlines()]
    found = torch.tensor([[float(logprob) for logprob, _ in sample["filtered_resps"]] for sample in samples])
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    (results_file,) = tmp_path.glob("results/*/results_*.json")
    assert json.loads(results_file.read_text())["results"]["quiz"]["acc,none"] == pytest.approx(4 / 6)
