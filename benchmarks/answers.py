"""Counts the right answers to 200 seeded questions, from the source model in transformers and from running servers.

rapidmoe-launch --recipe neuron --bind ipc://neuron.sock &
rapidmoe-launch --recipe paper --bind ipc://paper.sock &
python benchmarks/answers.py ipc://neuron.sock ipc://paper.sock

All answers are greedy. "Lost" and "Gained" count the questions that only the source, or only the server, gets right.
"""

import argparse
from collections import Counter

import torch
from questions import Question, make_questions
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from rapidmoe.client import Client
from rapidmoe.protocols.printing import table

MAX_ANSWER_TOKENS = 24
SOURCE_BATCH_SIZE = 20
SYSTEM_MESSAGE = {"role": "system", "content": "Answer briefly."}


def encode_question(tokenizer: PreTrainedTokenizerBase, question: Question) -> list[int]:
    messages = [SYSTEM_MESSAGE, {"role": "user", "content": question.text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def ask_source(source: str, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]]) -> list[str]:
    """Returns the replies of the source model, run by transformers in float32."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    replies = []
    for first in range(0, len(prompts), SOURCE_BATCH_SIZE):
        batch = tokenizer.pad({"input_ids": prompts[first : first + SOURCE_BATCH_SIZE]}, return_tensors="pt")
        _, padded_prompt_tokens = batch["input_ids"].shape
        tokens = model.generate(**batch, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False)
        replies += tokenizer.batch_decode(tokens[:, padded_prompt_tokens:], skip_special_tokens=True)
    return replies


def ask_server(endpoint: str, prompts: list[list[int]], refine: float) -> list[str]:
    with Client(endpoint) as client:
        return [
            client.generate(tokens=prompt, max_tokens=MAX_ANSWER_TOKENS, temperature=0, refine=refine).text
            for prompt in prompts
        ]


def score_replies(questions: list[Question], replies: list[str], source_replies: list[str]) -> list[str]:
    """Returns the cells of one model's row in the table, after its name."""
    right_by_kind = Counter(dict.fromkeys((question.kind for question in questions), 0))
    lost = 0
    gained = 0
    same = 0
    for question, reply, source_reply in zip(questions, replies, source_replies, strict=True):
        is_right = question.accepts(reply)
        source_is_right = question.accepts(source_reply)
        if is_right:
            right_by_kind[question.kind] += 1
        if source_is_right and not is_right:
            lost += 1
        if is_right and not source_is_right:
            gained += 1
        if reply.strip() == source_reply.strip():
            same += 1
    by_kind = ", ".join(f"{kind} {count}" for kind, count in right_by_kind.items())
    return [str(right_by_kind.total()), str(lost), str(gained), str(same), by_kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("endpoints", nargs="+")
    parser.add_argument("--source", help="default: the model that the first server's bundle was made from")
    parser.add_argument("--refine", default="2", help="one or more values, separated by commas")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with Client(args.endpoints[0]) as client:
        source = args.source or client.status().model
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    questions = make_questions(args.seed)
    prompts = [encode_question(tokenizer, question) for question in questions]

    source_replies = ask_source(source, tokenizer, prompts)
    rows = [["source", *score_replies(questions, source_replies, source_replies)]]
    for endpoint in args.endpoints:
        for refine in map(float, args.refine.split(",")):
            replies = ask_server(endpoint, prompts, refine)
            rows.append([f"{endpoint}, R = {refine:g}", *score_replies(questions, replies, source_replies)])
    print(table(["Model", f"Right of {len(questions)}", "Lost", "Gained", "Same reply", "Right by kind"], rows))


if __name__ == "__main__":
    main()
