from rapidmoe.gpu_worker.selftest.suite import KernelChecks
from rapidmoe.weights.kinds import Kind

from support import tiny
from support.synthetic import config_of, mixed_spec


def test_each_type_that_a_model_has_is_checked_once_for_each_length_of_row():
    experts = [
        (Kind.IQ1_S, Kind.IQ1_S, Kind.Q5_0),
        (Kind.IQ1_S, Kind.Q2_K, Kind.Q5_0),
        (Kind.Q2_K, Kind.Q2_K, Kind.F16),
    ]
    checks = KernelChecks(mixed_spec(config_of(tiny.MODELS["qwen3"]), qkv=(Kind.Q4_K, Kind.Q8_0), experts=experts))
    assert [(check.name, check.operands[0].shape[-1]) for check in checks.layers.products(rows=1)] == [
        ("linear with Q8_0", 256),
        ("linear with Q4_K", 256),
        ("linear with Q8_0", 576),
        ("linear with Q4_K and Q8_0", 256),
    ]
    assert [(check.name, check.operands[0].shape[-1]) for check in checks.experts.kernels(rows=2)] == [
        ("base_gate_up with Q2_K", 256),
        ("base_gate_up with IQ1_S", 256),
        ("base_down with F16", 160),
        ("base_down with Q5_0", 160),
    ]
