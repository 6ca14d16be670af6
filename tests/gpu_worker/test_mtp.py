"""MTP heads, from a checkpoint through a bundle, against those of transformers."""

import numpy as np
import pytest
import torch

from rapidmoe.gpu_worker.batches import zero_counts
from rapidmoe.gpu_worker.mtp import MtpDrafter
from rapidmoe.gpu_worker.stage import StageOutput
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import NO_SLOT, Counts, Outcome, SampleRequest, SamplingParams, Segment
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.loading import Embedding, load_head

from support import tiny
from support.floats import convert_quietly, transformers_model
from support.mtp import write_with_head
from support.stepping import cpu_device

PROMPT, TOKENS = 20, 44


def transformers_head(folder):
    from transformers.modeling_layers import MtpModel

    model = transformers_model(folder)
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{tiny.SMALL['num_hidden_layers']}\."]
    config = model.config.get_text_config()
    config.num_mtp_layers = 1  # Only some families' configs say so, and which kind of layer it is.
    config.mtp_layer_types = [kind for kind in getattr(config, "layer_types", []) if kind != "linear_attention"][:1]
    layers = model.get_decoder().layers  # The head takes the class of its norms from the last layer.
    layers[-1] = next(layer for layer in reversed(layers) if hasattr(layer, "self_attn"))
    head = MtpModel.from_pretrained(model)
    head.set_experts_implementation("eager")

    @torch.inference_mode()
    def run(next_tokens, hidden):
        positions = torch.arange(len(hidden))[None]
        out = head.forward_layer(0, hidden[None], positions, None, input_ids=torch.tensor([next_tokens]))[0]
        return out, model.lm_head(out)

    return run


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4", "qwen3_5", "qwen3_next", "qwen3_8"])
def test_the_head_drafts_what_that_of_transformers_does(name, calibration, tmp_path):
    source = write_with_head(tmp_path / "source", name)
    bundle = Bundle(convert_quietly(source, tmp_path / "bundle", calibration, stages=1, narrow_matrices=False))
    device, capacity = cpu_device(bundle, PROMPT), StateCapacity(pages=2, slots=1)
    drafter = MtpDrafter(
        device, bundle, load_head(device, bundle), Embedding(bundle), capacity=capacity, step_rows=PROMPT, context=64
    )
    tokens, hidden = tiny.random_tokens(TOKENS + 1), torch.randn(TOKENS, bundle.config.intermediate_widths.hidden)

    def drafts_after(start, end):
        segment = Segment(
            tokens[start:end],
            start,
            [1, 0],
            refine=0,
            decode_from=0,
            output=SampleRequest(SamplingParams(), mtp_drafts=2),
            read_slot=0 if start else NO_SLOT,
            write_slot=0,
            phase="decode" if start else "prefill",
        )
        states = hidden[start:end].numpy()
        step = StageOutput(Intermediates(states), zero_counts(end - start), head_inputs=states)
        return drafter([segment], step, [Outcome(Counts(), tokens=[tokens[end]])])[0].drafts

    found = [drafts_after(0, PROMPT), *(drafts_after(row, row + 1) for row in range(PROMPT, TOKENS))]
    reference = transformers_head(source)
    states, logits = reference(tokens[1:], hidden)
    assert typical_regret(logits[PROMPT - 1 :], [first for first, _ in found]) < 0.05
    if bundle.config.residual.streams == 1:  # With several, transformers does not return what a second draft takes.
        second_logits = [
            reference([*tokens[1 : row + 2], first], torch.cat([hidden[: row + 1], states[row, None]]))[1][-1]
            for row, (first, _) in enumerate(found, PROMPT - 1)
        ]
        assert typical_regret(torch.stack(second_logits), [second for _, second in found]) < 0.05


def typical_regret(logits, chosen):
    """How far the chosen tokens are below the best, in standard deviations. A token by chance would be about 3."""
    regrets = (logits.amax(1) - logits[range(len(chosen)), chosen]) / logits.std(1)
    return np.quantile(regrets, 0.9)
