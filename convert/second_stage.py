"""Adds the second stage to the layers of a `neuron` bundle that lack it, and rewrites none of their other files.

Error feedback needs each layer's inputs, so the source runs over the calibration text again.
"""

from collections.abc import Callable
from pathlib import Path

from rapidmoe.convert import neuron, workspace
from rapidmoe.convert.observe import SourcePass
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.moe.recipes import NEURON
from rapidmoe.store.layout import layer_file, residual_file
from rapidmoe.weights.files import read_part, writing_part

_TITLE = "Adding the second stage"


def write_missing_second_stages(
    host: Host, config: ModelConfig, begin_pass: Callable[[], SourcePass], out: Path, report: workspace.ProgressCallback
) -> None:
    """Writes the files of the second stage that `out` lacks. It saves its progress after each layer, and resumes.

    `begin_pass` returns the source's pass over the calibration text, and is called only if a file is missing.
    """
    missing = [layer for layer in config.moe_layers if not (out / residual_file(layer, stage=2)).exists()]
    if missing:
        source = begin_pass()
        done, values = workspace.load_second_stage_progress(out, config) or (0, None)
        if values is not None and done <= missing[0]:
            source.restore(values)
        else:
            done = 0
        end = missing[-1] + 1
        for layer in range(done, end):
            report(_TITLE, layer, end)
            if layer in missing:
                _write_second_stage(host, config, source, layer, out)
            else:
                source.run(layer)
            workspace.save_second_stage_progress(out, layer + 1, source.saved())
        report(_TITLE, end, end)
    workspace.clear_second_stage_progress(out)


def _write_second_stage(host: Host, config: ModelConfig, source: SourcePass, layer: int, out: Path) -> None:
    shape = config.expert_shape
    stored = read_part(out / layer_file(layer))
    first_stage = read_part(out / residual_file(layer, stage=1)).experts["residual"]
    specs = NEURON.host_tensors(shape, stage=2)
    with writing_part(out / residual_file(layer, stage=2), specs) as write, source.running(layer) as observed:
        assert observed
        neuron.add_second_stage(host, shape, observed, stored=stored, first_stage=first_stage, write=write)
