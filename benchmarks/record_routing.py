"""Records which experts a model routes to, in float32, for benchmarks/expert_cache.py to replay.

    rapidmoe-launch &    # writes the chats' answers
    python benchmarks/record_routing.py --prose wiki.test.txt --code asyncio.txt --out traces.npz

For each kind of text, with L layers, W windows of T tokens, and K routed experts, it stores:

    KIND.experts, KIND.scores   [L, W, T, 2K]      the best experts, best first, and their scores
    KIND.foreseen               [3, L, W, T, K]    by its router on the input of 1, 2 or 3 layers before
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from rapidmoe.client import Client
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.texts import evaluation_windows
from rapidmoe.kernels.device import Gating
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.launch.model import sources
from rapidmoe.models.common.source import SourceModel
from rapidmoe.protocols.api import Message

TOKENS, DEPTH = 512, 3
TOPICS = [
    "how to keep bees on a city roof",
    "why the Roman Republic fell",
    "how a hash table handles collisions",
    "what to pack for a week of winter hiking",
    "how vaccines train the immune system",
    "how to ask for a raise",
    "the difference between a sonnet and a ballad",
    "how compound interest works, with numbers",
    "how to mend a leaking tap",
    "why the sky is blue",
    "how to teach a child to swim",
    "what a database index is",
]
TURNS = ["Explain {}.", "What do people most often get wrong about it?", "Give me an example.", "Sum that up."]


def chat_window(client, tokenizer, topic):
    messages = []
    while len(tokens := tokenizer.encode_chat(messages, add_generation_prompt=False) if messages else []) < TOKENS:
        messages.append(Message("user", TURNS[len(messages) // 2 % len(TURNS)].format(topic)))
        asked = [structs.asdict(message) for message in messages]
        messages.append(Message("assistant", client.generate(messages=asked, max_tokens=200, seed=0).text))
    return tokens[:TOKENS]


def record(model, windows):
    config, reference, source = model.config, ReferenceDevice(), SourcePass(model, windows)
    doubled = structs.replace(config.moe.router, top_k=2 * config.top_k, normalize=False, scale=1.0)
    inputs, routings, foreseen = [], [], []
    for layer in range(config.layers):
        if not (observed := source.run(layer)):
            continue
        matrix, bias = (torch.from_numpy(model.layers[layer][name].read()) for name in ("router", "router_bias"))
        gating = Gating(matrix.view(config.experts, -1), bias, config.moe.router)
        routings.append(reference.experts.route(observed.inputs, gating._replace(router=doubled)))
        inputs = [observed.inputs, *(inputs or [observed.inputs] * DEPTH)][: DEPTH + 1]
        foreseen.append(torch.stack([reference.experts.route(x, gating).experts for x in inputs[1:]]))
    experts, scores = map(torch.stack, zip(*routings, strict=True))
    found = {"experts": experts.short(), "scores": scores, "foreseen": torch.stack(foreseen, 1).short()}
    return {name: each.unflatten(-2, (len(windows), TOKENS)).numpy() for name, each in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=sources.DEFAULT_MODEL)
    for name in ("prose", "code", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--held-out", action="store_true", help="take four other chats and windows, to tune on")
    args = parser.parse_args()
    model, topics = SourceModel(sources.fetch(args.model)), TOPICS[8:] if args.held_out else TOPICS[:8]
    tokenizer = model.source.tokenizer()
    texts = {kind: evaluation_windows(tokenizer, vars(args)[kind], len(topics), TOKENS) for kind in ("prose", "code")}
    with Client() as client:
        texts["chat"] = [chat_window(client, tokenizer, topic) for topic in topics]
    traces = {f"{kind}.{name}": each for kind in texts for name, each in record(model, texts[kind]).items()}
    np.savez(args.out, **traces)


if __name__ == "__main__":
    main()
