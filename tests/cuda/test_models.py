"""Whole models, as a GPU worker runs them, on the `cuda` device and on the `cpu` device."""

import numpy as np
import pytest
import torch
from msgspec import structs

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import NO_SLOT, SampleRequest, SamplingParams, ScoreRequest, Segment
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.loading import Embedding, load_head
from rapidmoe.weights.kinds import Kind

from support import ggufs, recorded_ggufs, tiny
from support.cuda import only_simulated, refined_by_a_thread
from support.floats import convert_quietly, kl, source_logits, transformers_logits
from support.kernels import make_host
from support.stepping import Stepper, typical_kl
from support.synthetic import SyntheticBundle, config_of

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600)]
ROWS = 12
# Each segment's sequence, start and length: two prompts, then steps that decode beside one, padded, and exactly.
STEPS = [
    [(0, 0, 7), (1, 0, 5)],
    [(0, 7, 1), (2, 0, 2)],
    [(2, 2, 1), (1, 5, 1), (0, 8, 1)],
    [(2, 3, 1)],
    [(0, 9, 1), (2, 4, 1)],
]
REFINE = 0.5  # of three experts, so that rough and refined neurons both matter


def run_steps(device, bundle, refine):
    """Every row's logits, and the neurons refined."""
    layers, lm_head = range(bundle.config.num_layers), load_head(device, bundle)
    stage = Stage(device, bundle, layers, capacity=StateCapacity(pages=3, slots=3), step_rows=ROWS, head=lm_head)
    head = Head(device, lm_head)
    tokens, embedding, outcomes = iter(tiny.random_tokens(99)), Embedding(bundle), []
    for step in STEPS:
        segments = [
            Segment(
                [next(tokens) for _ in range(count)],
                start,
                [2 - page],
                refine,
                0,
                ScoreRequest([0] * count, True),
                read_slot=page if start else NO_SLOT,
                write_slot=page,
                phase="decode" if count == 1 else "prefill",
            )
            for page, start, count in step
        ]
        x = embedding(segments)
        outcomes += head(segments, stage.run(segments, x))
    logits = np.frombuffer(b"".join(each.logits for each in outcomes), np.float32).reshape(-1, tiny.VOCAB)
    return logits, sum(each.counts.refined for each in outcomes)


def distance(reference, other):
    """Mean KL, without the worst row: rounding may give one row another expert."""
    return np.mean(sorted(map(kl, reference, other))[:-1])


def on_cuda(gpu, bundle, eager=False):
    residuals = map(bundle.residuals, bundle.config.moe_layers)
    return refined_by_a_thread(gpu, bundle.config.mailbox_shape(ROWS), residuals, eager, bundle.config.activation)


@pytest.mark.parametrize(
    ("model", "recipe", "eager"),
    [
        ("deepseek_v3", "neuron", False),
        pytest.param("deepseek_v2", "paper", False, marks=pytest.mark.sweep),
        pytest.param("qwen3", "neuron", False, marks=pytest.mark.sweep),
        ("qwen2", "paper", False),
        ("granite", "neuron", True),
        pytest.param("qwen3_5", "neuron", False, marks=pytest.mark.sweep),
        pytest.param("qwen3_next", "paper", False, marks=pytest.mark.sweep),
        *(
            pytest.param(name, "neuron", False, marks=pytest.mark.sweep)
            for name in (
                "glm4",
                "minimax",
                "kimi_k25",
                "deepseek_v32",
                "glm5",
                "glm5_flash",
                "qwen3_8",
                "deepseek_v4",
                "gpt_oss",
            )
        ),
    ],
)
def test_the_logits_are_those_of_the_cpu_device_within_rounding(
    gpu, reference, tmp_path, calibration, model, recipe, eager
):
    """Rounding is what separates the `cpu` device from float32. Two devices that each round are twice as far apart."""
    settings = tiny.MODELS[model]
    width = "moe_intermediate_size" if "moe_intermediate_size" in settings else "intermediate_size"
    smaller = {"num_experts_per_tok": 3, width: 64}
    if model in tiny.WRITTEN_AS_GGUF:  # The others need all their layers, which differ.
        smaller["num_hidden_layers"] = 2
    if model == "qwen3_8":
        smaller["indexer_budget"] = 4
    source = tiny.write_checkpoint(tmp_path / "source", model=model, **smaller)
    bundle, host = (
        Bundle(convert_quietly(source, tmp_path / "bundle", calibration, recipe, narrow_matrices=False)),
        make_host(),
    )
    cpu = CpuDevice(
        host,
        private_mailbox(bundle.config.mailbox_shape(ROWS)),
        load_refiner(host, bundle, range(bundle.config.num_layers)),
    )
    for n, layer in enumerate(bundle.config.moe_layers):
        reference.cpu.add_layer(
            n, list(map(reference.experts.load_base, bundle.residuals(layer))), activation=bundle.config.activation
        )
    (expected, expected_refined), (floats, _) = (run_steps(device, bundle, REFINE) for device in (cpu, reference))
    with on_cuda(gpu, bundle, eager) as device:
        found, refined = run_steps(device, bundle, REFINE)
    rough, _ = run_steps(cpu, bundle, 0)
    assert distance(expected, found) < 3 * distance(floats, expected) < distance(expected, rough) / 5
    assert refined == pytest.approx(expected_refined, rel=0.03)


@pytest.mark.parametrize(
    ("name", "chunks"),
    [
        ("qwen3_5", [9, 1, 2, 1, 1]),
        pytest.param("qwen3_next", [3, 1, 9, 1], marks=pytest.mark.sweep),
        # Each case needs more decode rows than the tenth that `typical_kl` leaves out.
        pytest.param("qwen3_5", [70] + [1] * 12, marks=pytest.mark.sweep),
        pytest.param("qwen3_next", [33, 2, 36] + [1] * 12, marks=pytest.mark.sweep),
    ],
)
def test_a_recurrent_model_matches_transformers_in_chunks_and_cached_decode(request, tmp_path, name, chunks):
    smaller = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    smaller |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 64}
    source = tiny.write_checkpoint(tmp_path / "source", model=name, num_attention_heads=4, **smaller)
    model, tokens = open_store(ggufs.write_gguf(source, tmp_path / "model.gguf")), tiny.random_tokens(sum(chunks))
    expected = transformers_logits(source, tokens)
    gpu = request.getfixturevalue("gpu")  # The simulation must not be there when transformers is imported.
    with refined_by_a_thread(gpu, model.config.mailbox_shape(max(chunks)), []) as device:
        device.graph_rows = (1,)
        found = Stepper(device, model, len(tokens), max(chunks)).logits(tokens, chunks)
    assert typical_kl(expected, found) < 0.004


@pytest.mark.sweep
@pytest.mark.parametrize("name", recorded_ggufs.NAMES)
def test_a_recorded_gguf_gives_the_references_logits_past_its_window_and_top_k(request, models, tmp_path, name):
    path = recorded_ggufs.write_gguf(name, models[name], tmp_path / "model.gguf")
    model, chunks = open_store(path), [27, 26] + [1] * 7  # More rows decode than `typical_kl` leaves out.
    tokens = tiny.random_tokens(sum(chunks))
    expected = source_logits(path, tokens)
    gpu = request.getfixturevalue("gpu")
    with refined_by_a_thread(gpu, model.config.mailbox_shape(max(chunks)), []) as device:
        device.graph_rows = (1,)
        found = Stepper(device, model, len(tokens), max(chunks)).logits(tokens, chunks)
    assert typical_kl(expected, found) < 1e-4  # These random weights are so mild that a wrong selection gives 3e-4.


MIXED_GQA = {
    "attn_q": Kind.IQ2_XS,
    "attn_k": Kind.F16,
    "attn_v": Kind.Q4_K,
    "attn_output": Kind.NVFP4,
    "ffn_gate_exps": Kind.IQ1_M,
    "ffn_up_exps": Kind.Q4_K,
    "ffn_down_exps": Kind.MXFP4,
}
# Its hidden size is not a multiple of 256. The keys of `attn_kv_b` are transposed, and so are multiplied in F32.
MIXED_MLA = {
    "attn_q_a": Kind.Q4_0,
    "attn_kv_a_mqa": Kind.Q8_0,
    "attn_kv_b": Kind.Q5_0,
    "ffn_gate_exps": Kind.MXFP4,
    "ffn_up_exps": Kind.MXFP4,
    "ffn_down_exps": Kind.F16,
}


@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [
        ("mixtral", {"intermediate_size": 96}, MIXED_GQA),
        ("deepseek_v3", {"hidden_size": 288, "moe_intermediate_size": 32, "first_k_dense_replace": 0}, MIXED_MLA),
    ],
    ids=["GQA", "MLA"],
)
def test_a_gguf_of_mixed_types_gives_the_logits_of_its_own_weights(gpu, tmp_path, name, sizes, kinds):
    source = tiny.write_checkpoint(tmp_path / "source", model=name, num_hidden_layers=1, **sizes)
    edit = ggufs.with_kinds({f"blk.0.{role}": kind for role, kind in kinds.items()})
    path = ggufs.write_gguf(source, tmp_path / "model.gguf", mla="joined", edit=edit)
    model, chunks = open_store(path), [9, 1, 1, 1]
    assert len(model.spec.dense_formats().layers[0]["qkv"]) > 1
    tokens = tiny.random_tokens(sum(chunks))
    with refined_by_a_thread(gpu, model.config.mailbox_shape(max(chunks)), []) as device:
        device.graph_rows = (1,)
        found = Stepper(device, model, len(tokens), max(chunks)).logits(tokens, chunks)
    assert typical_kl(source_logits(path, tokens), found) < 0.004


@only_simulated
@pytest.mark.parametrize("rule", ["token", "averaged"])
def test_a_decode_step_is_one_replay_and_padding_never_joins_an_average(gpu, simulation, monkeypatch, rule):
    bundle = SyntheticBundle(config_of(tiny.MODELS["mixtral"], num_hidden_layers=1, intermediate_size=16), "paper")
    profile = structs.replace(bundle.profile(), rule=rule)
    monkeypatch.setattr(bundle, "profile", lambda: profile)
    with on_cuda(gpu, bundle) as device:
        stage, replayed = Stage(device, bundle, [0], capacity=StateCapacity(pages=9), step_rows=ROWS), []
        for rows in (1, 2, 3, 7, 8, 9):
            simulation.launches, simulation.replays = [], 0
            segments = [Segment([0], 0, [n], 1, 0, None, phase="decode") for n in range(rows)]
            (out,), *_ = stage.run(segments, Intermediates(torch.randn(rows, 256).numpy()))
            assert np.isfinite(out).all(1).tolist() == [True] * rows
            assert simulation.replays == (not simulation.launches)
            replayed += [rows] * simulation.replays
    assert replayed == ([1, 2, 3, 7, 8] if rule == "token" else [1, 2, 8])


def test_a_graph_checks_drafts_with_recurrent_state_and_samples_from_its_candidates(gpu):
    bundle = SyntheticBundle(config_of(tiny.MODELS["qwen3_5"], num_hidden_layers=2, moe_intermediate_size=32), "exact")
    with refined_by_a_thread(gpu, bundle.config.mailbox_shape(4), []) as device:
        device.graph_rows, lm_head = (4,), load_head(device, bundle)
        stage = Stage(device, bundle, [0, 1], capacity=StateCapacity(pages=1, slots=1), step_rows=4, head=lm_head)
        head, hidden = Head(device, lm_head), torch.randn(3, 256).numpy()

        def step(tokens, output, **options):
            segments = [Segment(tokens, 0, [0], 0, 0, output, write_slot=0, **options)]
            return head(segments, stage.run(segments, Intermediates(hidden)))[0].tokens

        expected = step([0] * 3, ScoreRequest([0] * 3, logits=False))
        greedy = SampleRequest(SamplingParams(temperature=0))
        assert step([0, *expected[:2]], greedy, phase="decode", draft_count=2) == expected
        assert step([0, expected[0], expected[1] + 1], greedy, phase="decode", draft_count=2) == expected[:2]


@only_simulated
@pytest.mark.parametrize("read", [lambda x: x * float(x.sum()), lambda x: x[x > 0], lambda x: x.cpu()])
def test_that_capture_would_fail_on_a_host_read_or_a_shape_that_depends_on_data(device, read):
    x = device.upload(torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="not permitted while the stream is capturing"):
        device.capture(lambda: read(x))
