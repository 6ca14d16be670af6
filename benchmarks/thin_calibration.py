"""Converts a model twice from very little calibration text: once with error feedback, and once without.

python benchmarks/thin_calibration.py --out thin
rapidmoe eval thin/feedback thin/none --text wiki.test.txt --text code.txt

A large model gets few calibration tokens for each hidden dimension. This puts a small model in the same position.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

from rapidmoe.convert import neuron, workspace
from rapidmoe.convert.texts import WINDOW_TOKENS, calibration_sequences, pick_evenly
from rapidmoe.launch.model.conversion import convert_model
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.model.sources import DEFAULT_MODEL, fetch

TOKENS_PER_HIDDEN_DIMENSION = 2
SEQUENCES = 16


def thin_sequences(model: str) -> list[list[int]]:
    """Returns the openings of some of the built-in calibration sequences."""
    hidden = resolve_model(model).spec.config.hidden_size
    length = TOKENS_PER_HIDDEN_DIMENSION * hidden // SEQUENCES
    sequences = calibration_sequences(fetch(model).tokenizer(), path=None, max_positions=WINDOW_TOKENS)
    openings = [tokens[:length] for tokens in sequences if len(tokens) >= length]
    return pick_evenly(openings, SEQUENCES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    sequences = thin_sequences(args.model)
    print(f"Calibrating on {sum(len(tokens) for tokens in sequences)} tokens.")
    with patch.object(workspace, "calibration_sequences", return_value=sequences):
        convert_model(args.model, out=args.out / "feedback", recipe="neuron", agreed=True)
        with patch.object(neuron, "error_feedback", return_value=None):
            convert_model(args.model, out=args.out / "none", recipe="neuron", agreed=True)


if __name__ == "__main__":
    main()
