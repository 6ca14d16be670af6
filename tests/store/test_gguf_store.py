"""A GGUF served as it is. The `gguf` package says what its weights are."""

import re

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.gguf_store import GgufStore, open_store
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.source import open_source

from support import ggufs, tiny
from support.floats import kl, source_logits, transformers_logits
from support.stepping import Stepper, cpu_device, typical_kl

TOKENS = tiny.random_tokens(60)


def served_logits(path):
    model = open_store(path)
    return Stepper(cpu_device(model, len(TOKENS)), model, len(TOKENS)).logits(TOKENS, [len(TOKENS)])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", "stacked"),
        ("deepseek_v2", "fused"),
        ("qwen3", "fused"),
        ("qwen2", "stacked"),
        ("mixtral", "single"),
        ("granite", "stacked"),
    ],
)
def test_every_architecture_and_layout_gives_the_logits_of_transformers(models, tmp_path, name, layout):
    path = ggufs.write_gguf(models[name], tmp_path / "model.gguf", experts=layout, split_max_tensors=20)
    assert typical_kl(transformers_logits(models[name], TOKENS), served_logits(path)) < 0.004


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k-quants")
    source = tiny.write_checkpoint(folder / "source", model="mixtral", intermediate_size=512)
    kinds = [(Kind.Q4_K, Kind.Q4_K, Kind.Q6_K), (Kind.Q5_K, Kind.Q6_K, Kind.Q8_0), (Kind.Q4_0, Kind.Q2_K, Kind.F16)]
    return ggufs.write_gguf(source, folder / "model.gguf", edit=ggufs.with_expert_kinds(kinds))


def test_experts_are_held_exactly_as_the_file_has_them_unless_their_type_has_no_kernels(k_quants, reference):
    model, tensors = open_store(k_quants), {each.name: each for each in gguf.GGUFReader(k_quants).tensors}
    for layer in range(3):
        held = reference.experts.load_base(model.bases(layer).experts["base"]).vectors
        for found, part in zip(held.unbind(2), ("gate", "up", "down"), strict=True):
            tensor = tensors[f"blk.{layer}.ffn_{part}_exps.weight"]
            expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            error = float((found - (expected.mT if part == "down" else expected)).norm() / expected.norm())
            assert 0 < error < 0.007 if tensor.tensor_type in (Kind.Q4_0, Kind.F16) else error == 0


def test_the_kernels_give_the_logits_of_those_weights_in_floats(k_quants):
    assert np.mean(sorted(map(kl, source_logits(k_quants, TOKENS), served_logits(k_quants)))[:-6]) < 0.004


def test_widening_comes_with_a_notice_of_its_cost_and_the_plan_counts_it(k_quants):
    weights = 5 * 512 * 256
    held, stored = 2 * weights * 34 / 32, weights * (2 + 18 / 32)
    notice = f"F16 and Q4_0 .* take {held / 1e6:.1f} MB, where the file has {stored / 1e6:.1f} MB"
    report = make_report(str(k_quants), "exact", None, Hardware(gpus=0))
    assert re.search(notice, open_store(k_quants).widening())
    assert report.gpus[0].base_bytes == weights * (2 * 144 + 210 + 176 + 210 + 272 + 272 + 84 + 272) // 256
    assert (report.nodes[0].residual_bytes, report.estimates.conversion_s) == (0, None)


def test_a_checkpoint_is_refused_with_the_remedy(checkpoint):
    with pytest.raises(RapidMoEError, match=r"is a checkpoint\. Name a GGUF of it"):
        GgufStore(open_source(checkpoint), "tiny")
