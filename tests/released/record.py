"""Writes tiny bundles and the scores that this checkout gives them, for later releases to be held to.

Run it at a release that changes the format: PYTHONPATH=tests python tests/released/record.py FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

from rapidmoe.store.bundle import Bundle

from support import tiny
from support.floats import convert_quietly
from support.launch import Launcher, run

NARROW_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 64, "v_head_dim": 32}
NARROW_DEEPSEEK = NARROW_LATENT | {"intermediate_size": 64, "moe_intermediate_size": 64, "num_experts_per_tok": 3}
NARROW_HYBRID = {"num_attention_heads": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 5}
# Each architecture appears once, because each stores its own settings and tensors.
BUNDLES = {
    "deepseek_v3-neuron": NARROW_DEEPSEEK | {"q_lora_rank": 96, "n_routed_experts": 6, "n_group": 3},
    "deepseek_v2-paper-calibrated": NARROW_DEEPSEEK | {"n_routed_experts": 4},
    "qwen3-paper": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "num_experts": 5},
    "qwen2-neuron": {"shared_expert_intermediate_size": 64, "moe_intermediate_size": 64, "num_experts": 5},
    "qwen3_5-neuron": NARROW_HYBRID,
    "qwen3_next-paper": NARROW_HYBRID,
    "mixtral-neuron": {"intermediate_size": 64, "num_key_value_heads": 1, "num_local_experts": 3},
    "granite-neuron-calibrated": {"intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 3},
}
TEXT = tiny.words(24, seed=5) + tiny.noise(40, seed=5)
MESSAGES = [{"role": "user", "content": "the river"}]


def write_bundle(name, out, scratch):
    architecture, recipe, *calibrated = name.split("-")
    source = tiny.write_checkpoint(scratch / name, model=architecture, num_hidden_layers=2, **BUNDLES[name])
    text = scratch / "calibration.txt"
    text.write_text(tiny.noise(2000, seed=99))
    convert_quietly(source, out, text, recipe)
    if calibrated:
        rule = "averaged" if recipe == "paper" else "token"
        run("rapidmoe", "calibrate", out, "--refine", 1.4, "--rule", rule, "--calibration", text).check_returncode()


def record_scores(bundle):
    opened = Bundle(bundle)
    tokens = opened.tokenizer().encode(TEXT)
    runs = []
    with Launcher(bundle, "--devices", "cpu") as server, server.client() as client:
        for refine, phase in ((None, "prefill"), (None, "decode"), (0, "prefill"), (opened.spec.max_refine, "prefill")):
            scores = client.score(tokens, refine=refine, phase=phase)
            logprobs = [round(logprob, 4) for logprob in scores.logprobs]
            runs.append({"refine": refine, "phase": phase, "refined": scores.usage.mean_refined, "logprobs": logprobs})
        prompt = client.tokenize(messages=MESSAGES)
    return {"text": TEXT, "tokens": tokens, "messages": MESSAGES, "prompt": prompt, "runs": runs}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        for name in BUNDLES:
            write_bundle(name, folder / name, Path(scratch))
            (folder / f"{name}.json").write_text(json.dumps(record_scores(folder / name)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
