"""A GPU that cannot serve is found before any weight is downloaded."""

import os

import pytest

from rapidmoe.launch.hardware.gpus import Driver
from rapidmoe.launch.hardware.preflight import cuda_mismatch

from support import tiny
from support.hub import serving
from support.launch import nvml_stand_in, refused, run

ADA, BLACKWELL = (8, 9), (12, 0)


@pytest.mark.parametrize(
    ("torch_cuda", "driver"),
    [
        ((13, 0), Driver("580.65.06", (13, 0), BLACKWELL)),
        ((13, 2), Driver("580.65.06", (13, 0), ADA)),
        ((12, 8), Driver("535.183.01", (12, 2), ADA)),
        ((12, 6), Driver("590.44.01", (13, 1), ADA)),
        ((12, 8), Driver("570.86.16", (12, 8), BLACKWELL)),
    ],
)
def test_a_driver_runs_any_torch_of_its_own_major_cuda_or_an_earlier_one(torch_cuda, driver):
    assert cuda_mismatch(torch_cuda, driver) is None


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "message"),
    [
        ((13, 0), Driver("575.57.08", (12, 9), ADA), "driver 580 or newer, and this host has 575.57.08. Upgrade"),
        ((12, 8), Driver("470.256.02", (11, 4), ADA), "driver 525 or newer"),
        ((14, 0), Driver("580.65.06", (13, 0), ADA), "CUDA 14.0, which needs a newer driver"),
        ((12, 6), Driver("570.86.16", (12, 8), BLACKWELL), "a Blackwell GPU needs 12.8"),
    ],
)
def test_a_mismatch_names_the_driver_or_the_torch_that_would_work(torch_cuda, driver, message):
    found = cuda_mismatch(torch_cuda, driver)
    assert message in found
    assert ("torch==2.10.0" in found) == (driver.cuda >= (12, 0))


def test_an_old_driver_is_named_before_the_model_is_fetched(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('the check must not load torch')")
    (tmp_path / "torch/version.py").write_text("cuda = '13.0'")
    old = {"DRIVER_VERSION": "570.86.16", "DRIVER_CUDA": "12080", "CUDA_VISIBLE_DEVICES": "0"}
    with serving(tmp_path) as hub:
        tiny.write_checkpoint(hub.root / "a/b", num_hidden_layers=1)
        environment = hub.env | nvml_stand_in(tmp_path) | old | {"PYTHONPATH": str(tmp_path)}
        message = refused("rapidmoe-launch", "--model", "a/b", "--gpus", 1, env=environment)
        assert not hub.sent
    assert "needs NVIDIA driver 580 or newer, and this host has 570.86.16" in message
    doctor = run("rapidmoe", "doctor", env=os.environ | environment)
    assert doctor.returncode == 1
    assert "torch==2.10.0" in doctor.stdout
