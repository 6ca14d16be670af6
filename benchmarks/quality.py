"""KL divergence of a running server from its source model, which transformers runs in float32.

rapidmoe-launch --devices cpu,cpu &
python benchmarks/quality.py --text wiki.test.txt --refine 0,1,2,4,8
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rapidmoe.client import Client


def spread_windows(tokens: list[int], count: int, size: int) -> list[list[int]]:
    stride = (len(tokens) - size) // max(count - 1, 1)
    return [tokens[index * stride : index * stride + size] for index in range(count)]


def compare(client: Client, window: list[int], reference: torch.Tensor, refine: float, phase: str) -> list[float]:
    """KL, top-1 agreement, loss and mean refined, over one window."""
    scores = client.score(window, refine=refine, phase=phase, logits=True)
    served = torch.from_numpy(np.frombuffer(scores.logits or b"", np.float32).reshape(reference.shape).copy())
    kl = (reference.exp() * (reference - served.log_softmax(-1))).sum(-1).mean()
    agreement = (torch.tensor(scores.top_tokens) == reference.argmax(-1)).float().mean()
    return [float(kl), float(agreement), -float(np.mean(scores.logprobs)), scores.usage.mean_refined]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--connect")
    parser.add_argument("--source", help="default: the model that the server's bundle was made from")
    parser.add_argument("--refine", default="2,8")
    parser.add_argument("--phases", default="prefill,decode")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--size", type=int, default=512)
    args = parser.parse_args()

    results, losses = defaultdict(list), []
    with Client(args.connect) as client, torch.inference_mode():
        source = args.source or client.status().model
        tokens = AutoTokenizer.from_pretrained(source)(args.text.read_text("utf-8")).input_ids
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for window in spread_windows(tokens, args.windows, args.size):
            reference = model(torch.tensor([window[:-1]])).logits[0].log_softmax(-1)
            losses.append(-float(reference[range(len(reference)), window[1:]].mean()))
            for refine in map(float, args.refine.split(",")):
                for phase in args.phases.split(","):
                    results[refine, phase].append(compare(client, window, reference, refine, phase))

    print(f"{args.windows} windows of {args.size} tokens; the source's perplexity is {np.exp(np.mean(losses)):.2f}")
    print("| refine | phase | KL | top-1 agreement | perplexity | mean refined |\n|-|-|-|-|-|-|")
    for (refine, phase), rows in results.items():
        kl, agreement, loss, refined = np.mean(rows, axis=0)
        print(f"| {refine:g} | {phase} | {kl:.4f} | {agreement:.1%} | {np.exp(loss):.2f} | {refined:.2f} |")


if __name__ == "__main__":
    main()
