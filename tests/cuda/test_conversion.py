import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.pipeline import convert
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.convert.torch_device import choose_torch_device
from rapidmoe.kernels.cuda import search
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.layout import layer_file
from rapidmoe.weights.codes import decode

from support import tiny
from support.floats import neurons_of, open_model
from support.kernels import make_host

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600)]


@pytest.mark.parametrize("book", [BASE, FIRST_STAGE, SECOND_STAGE], ids=["base", "first stage", "second stage"])
@pytest.mark.parametrize("with_feedback", [False, True])
def test_the_search_finds_the_codes_that_the_cpu_finds(gpu, book, with_feedback):
    mixing, vectors, stream = torch.randn(512, 512), torch.randn(19, 512), make_host().stream
    covariance = mixing @ mixing.T / 512 + torch.eye(512)
    expected, found = (
        quantize(
            stream, vectors.to(device), book, error_feedback(covariance.to(device), book) if with_feedback else None
        )
        for device in ("cpu", gpu.device)
    )
    codes, scales, values = (each.cpu() for each in found)
    assert torch.equal(values, torch.from_numpy(decode(book.entries, codes.numpy())) * scales[:, None])
    assert (codes == expected.codes).all(1).sum() >= 17  # a near tie may fall the other way, and feedback spreads that


def test_a_gpu_whose_search_is_wrong_is_not_used(simulation, monkeypatch):
    assert choose_torch_device("cuda:0") == torch.device("cuda:0")
    monkeypatch.setattr(search, "search", lambda *operands, codes, errors: codes.zero_())
    assert choose_torch_device("cuda:0") == torch.device("cpu")


@pytest.mark.parametrize("model", ["deepseek_v3", "qwen2", "qwen3", "qwen3_5"])
def test_the_calibration_pass_sees_what_it_sees_on_the_cpu(gpu, models, model):
    source, sequences, seen = open_model(models[model]), [tiny.random_tokens(40), tiny.random_tokens(9, seed=1)], []
    for torch_device in (gpu.device, torch.device("cpu")):
        run = SourcePass(source, sequences, torch_device)
        for layer in range(source.config.num_layers):
            with run.running(layer) as observed:
                powers = [expert.power for expert in observed or ()]
        assert run.values.hidden.is_cpu == (torch_device.type == "cpu")
        seen.append([each.cpu() for each in (run.values.hidden, observed.inputs, *powers, *observed.routing)])
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_a_bundle_made_on_the_gpu_is_as_good(gpu, reference, tmp_path, calibration, recipe):
    changes = {"num_hidden_layers": 1, "intermediate_size": 16, "num_local_experts": 3, "num_experts_per_tok": 2}
    source, errors, scores = open_model(tiny.write_checkpoint(tmp_path / "source", **changes)), [], []
    for torch_device in (gpu.device, torch.device("cpu")):
        convert(source, None, tmp_path / torch_device.type, recipe, calibration, lambda *_: None, torch_device)
        bundle = Bundle(tmp_path / torch_device.type)
        part, wanted = bundle.part(layer_file(0)), neurons_of(source, 0)[:, :, :2]
        stored = sum(
            reference.experts.load_base(each).vectors for each in (part.experts["base"], *bundle.residuals(0))
        )[:, :, :2]
        if recipe == "neuron":
            stored = reference.experts.rotate(stored, torch.tensor(part.arrays["experts.signs"]), inverse=True)
        errors.append(float(((stored - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()))
        scores.append(bundle.profile().scores)
    assert errors[0] == pytest.approx(errors[1], rel=0.05)  # The CPU feeds its errors back in integers.
    assert errors[0] < 0.25
    np.testing.assert_allclose(*scores, rtol=0.1)
