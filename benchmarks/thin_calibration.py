"""Converts a model twice from two calibration tokens for each hidden dimension: with error feedback, and without.

python benchmarks/thin_calibration.py --out thin
rapidmoe eval thin/feedback thin/none --text wiki.test.txt --text code.txt
"""

import argparse
from itertools import chain
from pathlib import Path
from unittest.mock import patch

from rapidmoe.convert import neuron, pipeline
from rapidmoe.convert.texts import calibration_sequences, evenly
from rapidmoe.launch.model.conversion import convert_model
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.model.sources import DEFAULT_MODEL, fetch

OPENINGS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    length = 2 * resolve_model(args.model).spec.config.hidden // OPENINGS
    documents = calibration_sequences(fetch(args.model).tokenizer(), None, 512)
    thin = evenly([tokens[:length] for tokens in documents if len(tokens) >= length], OPENINGS)
    print(f"Calibrating on {len(list(chain(*thin)))} tokens.")
    with patch.object(pipeline, "calibration_sequences", return_value=thin):
        convert_model(args.model, out=args.out / "feedback", recipe="neuron", agreed=True)
        with patch.object(neuron, "feedback_matrix", return_value=None):
            convert_model(args.model, out=args.out / "none", recipe="neuron", agreed=True)


if __name__ == "__main__":
    main()
