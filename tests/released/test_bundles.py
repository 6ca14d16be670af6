"""What a release stored opens in every later one. `record.py` wrote `v1` at commit 6f55683; it is never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.launch import Server

RECORDS = sorted(Path(__file__).parent.glob("v*/*.json"))
# Another instruction set rounds a few activations the other way, which moves the mean by up to 0.01. Leaving out all
# refinement moves it by 0.2 or more.
ROUNDING_NATS = 0.03
# A `neuron` bundle of version 1 chose whole neurons, and its tables of thresholds are upgraded to choose vectors.
UPGRADED_TABLES_ERROR = 0.1


def distance(logprobs, others):
    return np.abs(np.subtract(logprobs, others)).mean()


def test_both_recipes_and_a_calibration_are_among_the_records():
    assert {"neuron", "paper", "calibrated"} <= {word for record in RECORDS for word in record.stem.split("-")}


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record.parent.name}/{record.stem}")
def test_a_released_bundle_tokenizes_and_scores_at_least_as_well_as_it_did(record, tmp_path):
    expected = json.loads(record.read_text())
    bundle = shutil.copytree(record.with_suffix(""), tmp_path / "bundle")
    with Server(bundle, devices="cpu") as server, server.client() as client:
        assert client.tokenize(prompt=expected["text"]) == expected["tokens"]
        assert client.tokenize(messages=expected["messages"]) == expected["prompt"]
        unrefined, fully_refined = (run for run in expected["runs"] if run["refine"] is not None)
        for run in expected["runs"]:
            scores = client.score(expected["tokens"], refine=run["refine"], phase=run["phase"])
            if "neuron" in record.stem and run not in (unrefined, fully_refined):
                best = fully_refined["logprobs"]
                assert distance(scores.logprobs, best) < distance(run["logprobs"], best) + ROUNDING_NATS
                assert scores.usage.mean_refined == pytest.approx(run["refined"], rel=UPGRADED_TABLES_ERROR)
            else:
                assert distance(scores.logprobs, run["logprobs"]) < ROUNDING_NATS
                assert scores.usage.mean_refined == pytest.approx(run["refined"], rel=0.02)
