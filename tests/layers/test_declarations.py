"""What each kind of layer declares is what it reads, allocates and calls."""

import math
import re
from pathlib import Path
from typing import get_args

import pytest

from rapidmoe.layers.common.config import AnyAttention, AnyResidual, FeedForward
from rapidmoe.layers.common.decoder import StateCapacity, load_layer
from rapidmoe.layers.common.registry import kinds_of
from rapidmoe.layers.common.samples import SAMPLE_CONFIGS
from rapidmoe.layers.common.spec import Injection
from rapidmoe.layers.mtp import MtpInput
from rapidmoe.layers.single_stream import SingleStream
from rapidmoe.store.layout import layer_file

from support import published, tiny
from support.floats import open_model
from support.stepping import cpu_device
from support.synthetic import SyntheticBundle, config_of

CHECKOUT = Path(__file__).parents[2]


def kinds_in(configs):
    return {type(block) for config in configs for layer in config.decoder_layers for block in layer.blocks}


def test_every_kind_is_in_a_tested_model_and_every_attention_in_the_self_tests_samples():
    kinds = {*get_args(AnyAttention), *get_args(FeedForward), *kinds_of(Injection)} - {
        MtpInput
    }  # Only an MTP head has that.
    assert kinds_in(map(config_of, tiny.MODELS.values())) == kinds
    assert kinds_in(SAMPLE_CONFIGS) >= kinds - set(get_args(FeedForward))
    assert {type(config_of(model).residual) for model in tiny.MODELS.values()} == set(get_args(AnyResidual))
    # One stream needs only a norm and a sum, which every self-test checks.
    assert {type(config.residual) for config in SAMPLE_CONFIGS} | {SingleStream} == set(get_args(AnyResidual))


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_layer_reads_the_tensors_that_it_declares(models, name):
    model = open_model(models[name])
    for layer, tensors in enumerate(model.layers):
        declared = {name: math.prod(spec.shape) for name, spec in model.config.layer_tensors(layer).items()}
        assert {name: tensor.read().size for name, tensor in tensors.items()} == declared


@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_a_layer_allocates_the_state_that_it_declares(name, kv_bits):
    model = SyntheticBundle(config_of(tiny.MODELS[name]), "neuron")
    capacity = StateCapacity(pages=5, kv_bits=kv_bits, slots=3)
    for number, blocks in enumerate(model.config.decoder_layers):
        layer = load_layer(cpu_device(model, 1), model.config, number, model.part(layer_file(number)), capacity)
        declared_bytes = 5 * blocks.page_bytes(kv_bits) + 3 * blocks.slot_bytes()
        assert sum(state.nbytes for state in layer.state.values()) == declared_bytes > 0


def test_qwen3_5_35b_has_the_state_that_its_shapes_imply():
    layers = config_of(published.QWEN3_5_35B).decoder_layers
    assert [layer.page_bytes(16) > 0 for layer in layers] == [False, False, False, True] * 10
    assert sum(layer.slot_bytes() for layer in layers) == 30 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert sum(layer.page_bytes(16) for layer in layers) == 10 * 32 * 2 * 2 * 256 * 2


def test_no_other_package_names_a_kind_of_attention_or_a_family():
    names = re.compile(
        r"\b(gqa|mla|latent)|grouped.?query|gated.?delta|delta.?(net|rule)|deepseek|qwen|mi[sx]tral|granite",
        re.IGNORECASE,
    )
    packages = {path.parent for path in CHECKOUT.glob("*/__init__.py")}
    others = packages - {CHECKOUT / "layers", CHECKOUT / "models", CHECKOUT / "kernels"}
    sources = [path for package in others for path in package.rglob("*") if path.suffix in (".py", ".hpp", ".cpp")]
    assert {str(path.relative_to(CHECKOUT)) for path in sources if names.search(path.read_text())} == {
        "coordinator/chat/tools.py",  # These three hold the tool-call formats.
        "coordinator/chat/json_calls.py",
        "coordinator/chat/tag_calls.py",
        "tokenizer/patterns.py",
        "launch/model/sources.py",  # It has the default model.
        "store/version1_config.py",
    }
