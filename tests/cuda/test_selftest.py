import re

import pytest

from rapidmoe.gpu_worker.selftest import run as selftest
from rapidmoe.gpu_worker.selftest.suite import KernelChecks
from rapidmoe.kernels.cuda.channel import CudaChannel
from rapidmoe.kernels.cuda.dense import CudaDense
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.experts import CudaExperts
from rapidmoe.kernels.cuda.formats.table import BLOCKS
from rapidmoe.kernels.cuda.gpu import _PINNED, Gpu
from rapidmoe.kernels.device import CpuChannel, DenseOps, Device, ExpertOps
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.blocks import Q8_0
from rapidmoe.weights.kinds import Kind

from support import recorded_ggufs, tiny
from support.cuda import only_simulated
from support.synthetic import config_of, mixed_spec

pytestmark = pytest.mark.cuda
CONFIG = config_of(tiny.MODELS["granite"])


@pytest.fixture
def _only_the_hand_off(monkeypatch):
    monkeypatch.setattr(KernelChecks, "__iter__", lambda checks: iter([checks.experts.hand_off(1)]))
    monkeypatch.setattr(selftest, "HAND_OFF_TIMEOUT_S", 5)


def test_a_sound_gpu_passes_and_every_operation_is_tried(gpu, monkeypatch):
    called = set()
    for kind in (CudaDevice, CudaDense, CudaExperts, CudaChannel):
        monkeypatch.setattr(
            kind, "__getattribute__", lambda self, name: called.add(name) or object.__getattribute__(self, name)
        )
    for name, recipe, kv_bits in (("glm5_flash", "neuron", 16), ("qwen3_8", "paper", 8), ("gpt_oss", "exact", 16)):
        config = config_of(tiny.MODELS[name])
        kinds = ((Kind.MXFP4,) * 3,) * len(config.moe_layers) if recipe == "exact" else ()
        assert selftest.self_test(gpu, ModelSpec(config, recipe, kinds), kv_bits=kv_bits) is None
    offered = {name for group in (Device, DenseOps, ExpertOps, CpuChannel) for name in vars(group) if name[0] != "_"}
    assert offered - called == {
        "graph_rows",
        "copy_page",
        "averaged_thresholds",
    }


@pytest.mark.sweep
@pytest.mark.parametrize("name", recorded_ggufs.NAMES)
def test_a_sound_gpu_passes_the_checks_that_a_familys_blocks_declare(gpu, monkeypatch, name):
    monkeypatch.setattr(KernelChecks, "__iter__", lambda checks: checks.layers.block_operations((1,)))
    assert selftest.self_test(gpu, ModelSpec(config_of(tiny.MODELS[name]), "neuron"), kv_bits=8) is None


def test_a_wrong_kernel_is_named_and_refused(gpu, monkeypatch):
    monkeypatch.setitem(BLOCKS, Q8_0, BLOCKS[Q8_0]._replace(offset=3))
    with pytest.raises(RapidMoEError, match="cuda:0 failed its self-test in linear with Q8_0: the result is wrong"):
        selftest.self_test(gpu, ModelSpec(CONFIG, "neuron"))


def test_a_mixed_gguf_passes_at_a_hidden_size_that_only_it_may_have(gpu):
    config = config_of(tiny.MODELS["granite"], hidden_size=288, num_attention_heads=9, num_key_value_heads=3)
    spec = mixed_spec(config, qkv=(Q8_0, Kind.F16, Q8_0), experts=[(Q8_0, Kind.MXFP4, Kind.F16)] * 3)
    assert selftest.self_test(gpu, spec) is None


def test_a_wrong_type_is_named_though_only_the_last_layers_experts_have_it(gpu, monkeypatch):
    monkeypatch.setitem(BLOCKS, Kind.Q4_0, BLOCKS[Kind.Q4_0]._replace(offset=7))
    monkeypatch.setattr(KernelChecks, "__iter__", lambda checks: checks.experts.kernels(2))
    spec = ModelSpec(CONFIG, "exact", ((Q8_0, Q8_0, Q8_0), (Q8_0, Q8_0, Q8_0), (Q8_0, Q8_0, Kind.Q4_0)))
    with pytest.raises(RapidMoEError, match="self-test in base_down with Q4_0: the result is wrong"):
        selftest.self_test(gpu, spec)


@only_simulated
def test_a_kernel_that_faults_is_named_though_every_later_call_fails(gpu, monkeypatch):
    monkeypatch.setattr(CudaDense, "linear", lambda dense, x, _: dense.rms_norm(x, x[0, :5].clone(), 1.0))
    with pytest.raises(RapidMoEError, match="self-test in linear with Q8_0: an access is"):
        selftest.self_test(gpu, ModelSpec(CONFIG, "neuron"))


@only_simulated
@pytest.mark.usefixtures("_only_the_hand_off")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cuStreamWriteValue32_v2", "stream flags .* cuStreamWriteValue32_v2 failed with CUDA_ERROR_NOT_SUPPORTED"),
        ("cuStreamWaitValue32_v2", "stream flags .* cuStreamWaitValue32_v2 failed"),
        ("lost write", "stream flags .* did not answer"),
        ("stale graph", "CUDA graphs .* the result is wrong"),
        ("cuMemHostRegister_v2", "the driver would not pin host memory: cuMemHostRegister_v2 failed"),
        ("capture", "CUDA graphs .* during capture"),
    ],
)
def test_without_flags_or_graphs_it_falls_back_and_says_why(gpu, simulation, fault, reason):
    simulation.faults.add(fault)
    assert re.match(reason, selftest.self_test(gpu, ModelSpec(CONFIG, "paper")))
    assert simulation.registered.keys() <= {buffer.data_ptr() for buffer in _PINNED}  # The mailbox is not among them.


@pytest.mark.usefixtures("_only_the_hand_off")
def test_eager_launches_can_be_asked_for(gpu, monkeypatch):
    monkeypatch.setenv("RAPIDMOE_EAGER", "1")
    assert selftest.self_test(gpu, ModelSpec(CONFIG, "paper")) == "RAPIDMOE_EAGER is set"


@only_simulated
def test_a_gpu_that_torch_cannot_reach_is_refused(simulation):
    with pytest.raises(RapidMoEError, match="Cannot use cuda:9: torch cannot reach it"):
        Gpu("cuda:9")
