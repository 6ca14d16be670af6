"""Records which experts a model routes to, in float32, for benchmarks/expert_cache.py to replay.

    rapidmoe-launch &    # writes the chats' answers
    python benchmarks/record_routing.py --prose wiki.test.txt --code asyncio.txt --out traces.npz

For each kind of text, with L layers, W windows of T tokens, and K routed experts, it stores:

    KIND.experts, KIND.scores   [L, W, T, 2K]      The best experts, best first, and their scores.
    KIND.foreseen               [3, L, W, T, K]    Its router's choices on the input of 1, 2 or 3 layers before.
"""

import argparse
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.client import Client
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.texts import evaluation_windows
from rapidmoe.gpu_worker.cache.timelines import PREFETCH_DEPTH
from rapidmoe.kernels.device import Gating
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.launch.model import sources
from rapidmoe.models.common.source import SourceModel
from rapidmoe.protocols.api import Message
from rapidmoe.tokenizer.tokenizer import Tokenizer

WINDOW_TOKENS = 512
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
QUESTIONS = ["Explain {}.", "What do people most often get wrong about it?", "Give me an example.", "Sum that up."]


def chat_window(client: Client, tokenizer: Tokenizer, topic: str) -> list[int]:
    """Talks with the running server about a topic until the conversation fills a window, and returns its tokens."""
    messages: list[Message] = []
    tokens: list[int] = []
    questions = cycle(QUESTIONS)
    while len(tokens) < WINDOW_TOKENS:
        messages.append(Message("user", next(questions).format(topic)))
        reply = client.generate(messages=[structs.asdict(message) for message in messages], max_tokens=200, seed=0)
        messages.append(Message("assistant", reply.text))
        tokens = tokenizer.encode_chat(messages, add_generation_prompt=False)
    return tokens[:WINDOW_TOKENS]


def read_gating(model: SourceModel, layer: int) -> Gating:
    tensors = model.layers[layer]
    matrix = torch.from_numpy(tensors["router"].read()).view(model.config.num_experts, -1)
    bias = torch.from_numpy(tensors["router_bias"].read())
    return Gating(matrix, bias, model.config.moe.router)


def record(model: SourceModel, windows: list[list[int]]) -> dict[str, NDArray[Any]]:
    """Runs the windows through the model, and returns the three arrays that the module's docstring lists."""
    config = model.config
    if any(moe.router.preset for moe in config.moe_blocks.values()):
        raise SystemExit("This model has preset experts, which have no ranking to record.")
    route = ReferenceDevice().experts.route
    source_pass = SourcePass(model, windows)
    wide_router = structs.replace(config.moe.router, top_k=2 * config.top_k, normalize=False, scale=1.0)
    earlier_inputs: list[Tensor] = []  # These are the inputs of the latest MoE layers, the nearest first.
    routings = []
    predictions = []
    for layer in range(config.num_layers):
        observed = source_pass.run(layer)
        if observed is None:
            continue
        gating = read_gating(model, layer)
        routings.append(route(observed.inputs, gating._replace(router=wide_router)))
        if not earlier_inputs:  # The first layer's own input stands in for those of the layers that do not exist.
            earlier_inputs = [observed.inputs] * PREFETCH_DEPTH
        predictions.append(torch.stack([route(x, gating).experts for x in earlier_inputs]))
        earlier_inputs = [observed.inputs, *earlier_inputs[:-1]]
    tensors = {
        "experts": torch.stack([routing.experts for routing in routings]).short(),
        "scores": torch.stack([routing.weights for routing in routings]),
        "foreseen": torch.stack(predictions, dim=1).short(),
    }
    return {
        name: torch.unflatten(tensor, -2, (len(windows), WINDOW_TOKENS)).numpy() for name, tensor in tensors.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=sources.DEFAULT_MODEL)
    parser.add_argument("--prose", type=Path, required=True)
    parser.add_argument("--code", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--held-out", action="store_true", help="take four other chats and windows, to tune on")
    args = parser.parse_args()

    model = SourceModel(sources.fetch(args.model))
    tokenizer = model.source.tokenizer()
    topics = TOPICS[8:] if args.held_out else TOPICS[:8]
    windows_by_kind = {
        "prose": evaluation_windows(tokenizer, args.prose, len(topics), WINDOW_TOKENS),
        "code": evaluation_windows(tokenizer, args.code, len(topics), WINDOW_TOKENS),
    }
    with Client() as client:
        windows_by_kind["chat"] = [chat_window(client, tokenizer, topic) for topic in topics]

    traces: dict[str, Any] = {}
    for kind, windows in windows_by_kind.items():
        for name, array in record(model, windows).items():
            traces[f"{kind}.{name}"] = array
    np.savez(args.out, **traces)


if __name__ == "__main__":
    main()
