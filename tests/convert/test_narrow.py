import gguf
import numpy as np
import pytest
import torch

from rapidmoe.convert.narrow import InputCovariance, narrow_blocks
from rapidmoe.store.bundle import Bundle
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor

from support import ggufs, tiny
from support.floats import convert_quietly

each_kind = pytest.mark.parametrize("kind", [Kind.Q5_0, Kind.IQ4_NL])


def rounded(weights, kind, inputs):
    """As the `gguf` package reads it."""
    covariance = InputCovariance(weights.shape[1], torch.device("cpu"))
    covariance.add(inputs)
    blocks = np.concatenate(list(narrow_blocks(LazyTensor((weights.numpy().copy,)), kind, covariance)))
    return torch.from_numpy(gguf.dequantize(blocks.reshape(len(weights), -1), gguf.GGMLQuantizationType[kind.name]))


@each_kind
@pytest.mark.parametrize("columns", [160, 1280])
def test_feedback_cuts_the_error_on_new_inputs_with_the_same_correlations(kind, columns):
    weights, mixing = torch.randn(40, columns), torch.randn(24, columns)
    seen, new = (torch.randn(8000, 24) @ mixing + torch.randn(8000, columns)).split([7000, 1000])
    fed_back, plain = (new @ (rounded(weights, kind, x) - weights).T for x in (seen, torch.randn(7000, columns)))
    assert fed_back.norm() < 0.7 * plain.norm()
    assert plain.norm() < (0.05 if kind == Kind.Q5_0 else 0.09) * (new @ weights.T).norm()


def test_with_independent_inputs_it_is_no_worse_than_ggmls_own_rounding():
    weights, kind = torch.randn(64, 256), gguf.GGMLQuantizationType.Q5_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    assert (rounded(weights, Kind.Q5_0, torch.randn(20000, 256)) - weights).norm() < (theirs - weights).norm()


@each_kind
def test_zero_weights_and_inputs_that_are_never_used_give_finite_blocks(kind):
    weights = torch.randn(3, 64) * torch.tensor([[0], [1], [1e-12]])
    found = rounded(weights, kind, torch.zeros(5, 64))
    assert not found[0].any()
    assert (found - weights).norm() < 0.12 * weights.norm()


def test_a_bundle_is_narrow_unless_it_is_asked_to_keep_q8_0(bundle, checkpoint, calibration, tmp_path):
    def kinds(folder):
        formats = Bundle(folder).spec.dense_formats()
        return {name: parts[0].kind for name, parts in (formats.layers[0] | formats.head).items()}

    wide = convert_quietly(checkpoint, tmp_path, calibration, stages=1, narrow_matrices=False)
    assert kinds(bundle) == {"qkv": Kind.Q5_0, "attention_output": Kind.Q5_0, "output": Kind.IQ4_NL}
    assert kinds(wide) == dict.fromkeys(kinds(bundle), Kind.Q8_0)


def test_a_ggufs_matrices_are_not_narrowed_by_default(calibration, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", model="mixtral", num_hidden_layers=1)
    bundle = convert_quietly(ggufs.write_gguf(source, tmp_path / "m.gguf"), tmp_path / "out", calibration, stages=1)
    assert not Bundle(bundle).config.narrow_matrices
