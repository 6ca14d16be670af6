"""The conversion from start to finish. Memory holds one expert, one layer's statistics and the hidden states."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.host import local_host
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.recipe import LAYER_SPLITTERS
from rapidmoe.convert.texts import digest
from rapidmoe.kernels.reference.device import HOST
from rapidmoe.models.source import LazyTensor, SourceModel
from rapidmoe.moe.arbiter import first_profile
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.store import bundle, layout
from rapidmoe.store.fingerprint import fingerprint
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import Q8_0, quantize_matrix
from rapidmoe.weights.files import Appenders, replacing, writing_part


def convert(
    model: SourceModel,
    hub_id: str | None,
    out: Path,
    recipe: RecipeName,
    calibration: Path | None,
    report: workspace.Report,
    place: torch.device = HOST,
    hub_id_at_commit: str | None = None,
) -> None:
    """Does nothing if `out` already holds the result, and resumes if it holds a part. Tensors are held in `place`.

    The bundle is named `hub_id`, and `rapidmoe eval` finds its source by `hub_id_at_commit` whatever is uploaded later.
    """
    config, path, tokenizer = model.config, model.source.path, model.source.tokenizer()
    sequences = workspace.sequences_for(out, model.source, tokenizer, calibration, config.max_positions)
    if max(map(max, sequences)) >= config.vocab_size:
        raise RapidMoEError(f"The tokenizer in {path} has more tokens than the model's {config.vocab_size}.")
    origin = bundle.Origin(recipe, fingerprint(model.source), digest(sequences))
    with workspace.writing(out):
        workspace.claim(out, origin)
        if not bundle.is_bundle(out):
            cost.require_room({out: cost.missing_bytes(config, recipe, out)})
            _write_ends(model, tokenizer, out)
            _write_layers(model, SourcePass(model, sequences, place), recipe, out, report)
            location = hub_id_at_commit or hub_id or path.absolute().as_uri()
            bundle.write_manifest(out, hub_id or printable(path.name), location, origin, config)
        workspace.clear_progress(out)


def _write_layers(
    model: SourceModel, source: SourcePass, name: RecipeName, out: Path, report: workspace.Report
) -> None:
    config, recipe, host = model.config, SPLIT_RECIPES[name], local_host()
    files = layout.bundle_slots(config, recipe)
    done, hidden, scores = workspace.load_progress(out, config) or (0, source.hidden.cpu().numpy(), [])
    source.hidden = torch.from_numpy(hidden).to(source.hidden.device)
    for layer in range(done, config.layers):
        report("Converting layers", layer, config.layers)
        with ExitStack() as stack:
            write: Appenders = {}
            for file in bundle.layer_files(config, layer):
                write |= stack.enter_context(writing_part(out / file, files[file]))
            _copy(model.layers[layer], layout.layer_slots(config, layer), write)
            if observed := source.run(layer):
                visits = observed.routing.experts.cpu().flatten().bincount(minlength=config.experts)
                write["experts.visits"](visits.float().numpy())
                scores.append(LAYER_SPLITTERS[recipe](host, config.expert_shape, layer, observed, write))
            del observed  # before the next layer's pass
        workspace.save_progress(out, layer + 1, source.hidden.cpu().numpy(), scores)
    bundle.write_json(out / bundle.PROFILE, first_profile(scores, config.top_k, recipe.scores_differ_by_layer))
    report("Converting layers", config.layers, config.layers)


def _write_ends(model: SourceModel, tokenizer: Tokenizer, out: Path) -> None:
    """Everything before the first layer and after the last."""
    with replacing(out / bundle.TOKENIZER) as unfinished:
        unfinished.write_text(tokenizer.definition, "utf-8")
    bundle.write_json(out / bundle.TOKENIZER_CONFIG, tokenizer.config)
    for file, slots, tensors in (
        (bundle.HEAD, layout.head_slots(model.config), model.head),
        (bundle.EMBEDDING, layout.embedding_slots(model.config), {"embedding": model.embedding}),
    ):
        if not (out / file).exists():
            with writing_part(out / file, slots) as write:
                _copy(tensors, slots, write)


def _copy(tensors: Mapping[str, LazyTensor], slots: layout.TensorSpecs, write: Appenders) -> None:
    for name, slot in slots.items():
        for read in tensors[name]:
            write[name](quantize_matrix(read()).data if slot.kind == Q8_0 else read())
