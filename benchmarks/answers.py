"""Accuracy of greedy answers to 200 seeded questions: the source model in transformers, and running servers.

rapidmoe-launch --recipe neuron --bind ipc://neuron.sock &
rapidmoe-launch --recipe paper --bind ipc://paper.sock &
python benchmarks/answers.py ipc://neuron.sock ipc://paper.sock
"""

import argparse
from itertools import groupby

import torch
from questions import make_questions
from transformers import AutoModelForCausalLM, AutoTokenizer

from rapidmoe.client import Client

MAX_TOKENS, BATCH = 24, 20
SYSTEM = {"role": "system", "content": "Answer briefly."}


def source_replies(source, tokenizer, prompts):
    model, replies = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    for first in range(0, len(prompts), BATCH):
        batch = tokenizer.pad({"input_ids": prompts[first : first + BATCH]}, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=MAX_TOKENS, do_sample=False)
        replies += tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def served_replies(endpoint, prompts, refine):
    with Client(endpoint) as client:
        options = {"max_tokens": MAX_TOKENS, "temperature": 0, "refine": refine}
        return [client.generate(tokens=prompt, **options).text for prompt in prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("endpoints", nargs="+")
    parser.add_argument("--source", help="default: the model that the first server's bundle was made from")
    parser.add_argument("--refine", default="2")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with Client(args.endpoints[0]) as client:
        source = args.source or client.status().model
    questions, tokenizer = make_questions(args.seed), AutoTokenizer.from_pretrained(source, padding_side="left")
    chats = [[SYSTEM, {"role": "user", "content": question.text}] for question in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    replies = {"source": source_replies(source, tokenizer, prompts)}
    for endpoint in args.endpoints:
        for refine in map(float, args.refine.split(",")):
            replies[f"{endpoint}, R = {refine:g}"] = served_replies(endpoint, prompts, refine)

    right = {
        name: [q.accepts(reply) for q, reply in zip(questions, said, strict=True)] for name, said in replies.items()
    }
    print(f"| Model | Right of {len(questions)} | Lost | Gained | Same reply | Right by kind |\n|-|-|-|-|-|-|")
    for name, marks in right.items():
        changes = [mine - theirs for mine, theirs in zip(marks, right["source"], strict=True)]
        same = sum(a.strip() == b.strip() for a, b in zip(replies[name], replies["source"], strict=True))
        kinds = groupby(zip(questions, marks, strict=True), lambda pair: pair[0].kind)
        by_kind = ", ".join(f"{kind} {sum(mark for _, mark in pairs)}" for kind, pairs in kinds)
        print(f"| {name} | {sum(marks)} | {changes.count(-1)} | {changes.count(1)} | {same} | {by_kind} |")


if __name__ == "__main__":
    main()
