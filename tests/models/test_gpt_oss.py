"""What gpt-oss has that the contract of every architecture does not cover."""

import json

import gguf
import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file

from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.gguf_store import open_store
from rapidmoe.weights.kinds import Kind

from support import quantized, recorded_ggufs, tiny
from support.caching import cached_stage, on_cpu, run_steps, typical_error
from support.families.gpt_oss import GPT_OSS_120B, MXFP4, layers
from support.floats import convert_quietly, open_model, source_logits, transformers_logits
from support.launch import run
from support.stepping import Stepper, cpu_device, typical_kl
from support.synthetic import SyntheticBundle, config_of

TOKENS = tiny.random_tokens(80)
SMALL = tiny.MODELS["gpt_oss"]
STACKS = ("gate_up_proj", "down_proj")


@pytest.fixture(scope="module")
def expected(models):
    return transformers_logits(models["gpt_oss"], TOKENS)


def filling(suffix, value):
    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(suffix):
                tensor.fill_(value)

    return {"edit": edit}


SWITCHED_OFF = {
    "window": {"layer_types": ["full_attention"] * 3},
    "last token of the window": {"sliding_window": SMALL["sliding_window"] - 1},
    "sinks": filling("sinks", -100),
    "limit": {"swiglu_limit": 1000},
    "alpha": {"swiglu_alpha": 1},
    "unrounded ramp": {"rope_scaling": SMALL["rope_scaling"] | {"truncate": True}},
    **{name: filling(name, 0) for name in ("o_proj.bias", "router.bias", "gate_up_proj_bias", "down_proj_bias")},
}


@pytest.mark.parametrize("part", SWITCHED_OFF)
def test_the_logits_are_wrong_without_each_of_its_parts(expected, tmp_path, part):
    folder = tiny.write_checkpoint(tmp_path / "model", model="gpt_oss", **SWITCHED_OFF[part])
    assert (source_logits(folder, TOKENS) - expected).abs().max() > 0.02  # The contract allows 2e-4.


def test_its_optional_keys_are_honoured_as_in_transformers(tmp_path):
    changes = {"swiglu_alpha": 1.2, "swiglu_limit": 3.0, "attention_bias": False}
    changes["layer_types"] = ["full_attention", "sliding_attention", "sliding_attention"]
    folder = tiny.write_checkpoint(tmp_path / "model", model="gpt_oss", **changes)
    torch.testing.assert_close(source_logits(folder, TOKENS), transformers_logits(folder, TOKENS), atol=2e-4, rtol=0)


def test_a_window_without_a_size_is_refused_and_one_with_a_size_does_not_limit_the_context():
    assert config_of(GPT_OSS_120B).max_positions == 131072
    with pytest.raises(RapidMoEError, match="sliding_window"):
        config_of(GPT_OSS_120B, sliding_window=None)


def test_the_published_mxfp4_gives_the_logits_of_the_bf16_copy_that_transformers_makes_of_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = load_file(tiny.write_checkpoint(tmp_path / "random", model="gpt_oss") / "model.safetensors")
    copy = dict(stored)
    for name in [name for name in stored if name.endswith(STACKS)]:
        parts, _ = quantized.mxfp4_blocks(name, stored.pop(name).mT.float().contiguous())
        stored |= parts
        copy[name] = convert_moe_packed_tensors(*parts.values()).contiguous()
    tiny.write_folder(tmp_path / "mxfp4", SMALL | {"quantization_config": MXFP4}, [stored], 1)
    tiny.write_folder(tmp_path / "copy", SMALL, [copy], 1)
    expected = transformers_logits(tmp_path / "copy", TOKENS)
    torch.testing.assert_close(source_logits(tmp_path / "mxfp4", TOKENS), expected, atol=2e-4, rtol=0)


def test_a_gguf_as_first_published_has_an_unrounded_ramp_and_its_mxfp4_is_served_as_it_is(models, tmp_path):
    def as_mxfp4(tensors):
        kind = gguf.GGMLQuantizationType.MXFP4
        tensors |= {name: (gguf.quantize(each, kind), kind) for name, each in tensors.items() if "exps.weight" in name}

    later_keys = {f"gpt-oss.rope.scaling.yarn_{name}": None for name in ("truncate", "beta_fast", "beta_slow")}
    path = recorded_ggufs.write_gguf("gpt_oss", models["gpt_oss"], tmp_path / "m.gguf", later_keys, as_mxfp4)
    model = open_store(path)
    assert model.config.decoder_layers == open_model(models["gpt_oss"]).config.decoder_layers
    assert {kind.name for kinds in model.spec.kinds for kind in kinds} == {"MXFP4"}
    found = Stepper(cpu_device(model, 80), model, 80).logits(TOKENS, [70] + [1] * 10)
    assert typical_kl(source_logits(path, TOKENS), found) < 0.004


def test_a_window_layers_memory_does_not_grow_with_the_context(tmp_path):
    def pool_bytes(layer_types, context):
        """Returns the bytes of KV pages, and those of each slot of state."""
        (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_120B | layers(4) | {"layer_types": layer_types}))
        hardware = Hardware(topology="a800x2", gpus=1, context=context, kv_tokens=context)
        report = make_report(str(tmp_path), "auto", None, hardware)
        assert report.fits
        (gpu,) = report.gpus
        return gpu.kv_bytes, gpu.state_bytes / report.state_slots

    window_bytes = 128 * 2 * 8 * 64 * 4
    for context in (4096, 131072):
        assert pool_bytes(["sliding_attention"] * 4, context) == (0, 4 * window_bytes)
        two_paged_layers = pytest.approx(2 * context * 2 * 8 * 64 * 2, rel=0.01)
        assert pool_bytes(layers(4)["layer_types"], context) == (two_paged_layers, 2 * window_bytes)


@pytest.mark.parametrize("recipe", ["neuron", "exact", pytest.param("paper", marks=pytest.mark.sweep)])
def test_its_experts_give_the_same_when_they_are_missed_cached_streamed_or_divided_among_nodes(recipe):
    config = config_of(SMALL | layers(2), intermediate_size=288, num_local_experts=12)
    x = torch.randn(40, config.hidden_size)

    def outputs(config, streamed=0, **flags):
        model = SyntheticBundle(config, recipe, kinds=(Kind.MXFP4,) * 3)
        with cached_stage(model, on_cpu, 24, len(x), **flags) as harness:
            steps = [38, 1, 1] if streamed else [24, 14, 1, 1]
            return run_steps(harness.stage, x, steps, model.spec.max_refine, streamed)[0]

    resident = outputs(config)
    assert typical_error(outputs(config, numa="spread", expert_cache=0.25), resident) < 0.03
    assert typical_error(outputs(config, streamed=1, expert_cache=0.25, stream_prefill=1), resident) < 0.03
    moe = structs.replace(config.moe, expert_bias=False)
    unbiased = tuple(structs.replace(layer, feed_forward=moe) for layer in config.decoder_layers)
    assert typical_error(outputs(structs.replace(config, decoder_layers=unbiased)), resident) > 0.1


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_it_is_calibrated_and_evaluated(models, calibration, tmp_path, recipe):
    bundle = convert_quietly(models["gpt_oss"], tmp_path / "bundle", calibration, recipe)
    done = run("rapidmoe", "calibrate", bundle, "--refine", 1, "--calibration", calibration)
    assert done.returncode == 0, done.stderr
    (text := tmp_path / "text.txt").write_text(tiny.noise(400, seed=5))
    flags = "--windows", 2, "--window-tokens", 101, "--refine", "0,4", "--policies", 2, "--json"
    done = run("rapidmoe", "eval", bundle, "--text", text, *flags)
    assert done.returncode == 0, done.stderr
    (evaluation,) = json.loads(done.stdout)["evaluations"]
    kl_at = {each["refine"]: each["kl"] for each in evaluation["results"] if each["policy"] == "dial"}
    assert kl_at[4] < min(kl_at[0] / 7, 0.15)
