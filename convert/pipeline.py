"""Converts a source into a bundle. Memory holds only one expert, one layer's statistics and the hidden states."""

from contextlib import ExitStack
from pathlib import Path

import torch

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.host import local_host
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.recipe import LAYER_SPLITTERS
from rapidmoe.convert.tables import write_tables
from rapidmoe.convert.texts import digest
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference.device import HOST
from rapidmoe.layers.common.spec import LazyTensors, TensorSpecs, is_matrix, total_bytes
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.arbiter import first_profile
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName, SplitRecipe
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.store import bundle, mtp
from rapidmoe.store.fingerprint import fingerprint
from rapidmoe.store.layout import EMBEDDING, HEAD, bundle_tensors
from rapidmoe.store.manifest import Origin
from rapidmoe.store.provenance import local_location
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import quantize_matrix
from rapidmoe.weights.files import Appenders, replacing, writing_part


def convert(
    model: SourceModel,
    hub_id: str | None,
    out: Path,
    recipe: RecipeName,
    calibration: Path | None,
    report: workspace.ProgressCallback,
    torch_device: torch.device = HOST,
    hub_id_at_commit: str | None = None,
) -> None:
    """Writes the bundle into `out`. It resumes if that holds a part of the result, and only verifies a whole one.

    Args:
        hub_id: The bundle's name, if its source is on the hub.
        calibration: A text to use in place of the built-in one.
        torch_device: Where the source model runs.
        hub_id_at_commit: The source's id with its commit, by which `rapidmoe eval` finds it whatever is uploaded later.
    """
    config = model.config
    path = model.source.path
    tokenizer = model.source.tokenizer()
    sequences = workspace.sequences_for(
        out, source=model.source, tokenizer=tokenizer, text=calibration, max_positions=config.max_positions
    )
    if max(map(max, sequences)) >= config.vocab_size:
        raise RapidMoEError(f"The tokenizer in {path} has more tokens than the model's {config.vocab_size}.")
    origin = Origin(recipe=recipe, source_fingerprint=fingerprint(model.source), calibration_sha256=digest(sequences))
    with workspace.writing(out):
        workspace.claim(out, origin)
        if not bundle.is_bundle(out):
            mtp_specs = mtp.stored_specs(config, model.mtp)
            cost.require_room({out: cost.missing_bytes(config, recipe, out, mtp_bytes=total_bytes(mtp_specs))})
            _write_tokenizer(tokenizer, out)
            _write_head_and_embedding(model, out)
            write_tables(model, out, report)
            if mtp_specs and not (out / mtp.MTP).exists():
                mtp.write_mtp(out / mtp.MTP, mtp_specs, model.mtp)
            _write_layers(
                model, SourcePass(model, sequences, torch_device), recipe=SPLIT_RECIPES[recipe], out=out, report=report
            )
            location = hub_id_at_commit or hub_id or local_location(path)
            bundle.write_manifest(
                out, source=hub_id or printable(path.name), location=location, origin=origin, config=config
            )
        workspace.clear_progress(out)


def _write_tokenizer(tokenizer: Tokenizer, out: Path) -> None:
    with replacing(out / bundle.TOKENIZER) as unfinished:
        unfinished.write_text(tokenizer.definition, "utf-8")
    bundle.write_json(out / bundle.TOKENIZER_CONFIG, tokenizer.config)


def _write_head_and_embedding(model: SourceModel, out: Path) -> None:
    """Writes the files of the head and the embedding, unless an interrupted conversion has already done so."""

    def write_file(name: str, tensors: LazyTensors, specs: TensorSpecs) -> None:
        if not (out / name).exists():
            with writing_part(out / name, specs) as write:
                _copy(tensors, specs, write)

    write_file(HEAD, model.head, model.config.head_tensors())
    write_file(EMBEDDING, {"embedding": model.embedding}, model.config.embedding_tensors())


def _write_layers(
    model: SourceModel, source: SourcePass, recipe: SplitRecipe, out: Path, report: workspace.ProgressCallback
) -> None:
    """Writes the layers that are not yet done, and then the profile. It saves its progress after each layer."""
    config = model.config
    host = local_host()
    files = bundle_tensors(config, recipe)
    done = 0
    score_tables: list[list[float]] = []
    progress = workspace.load_progress(out, config)
    if progress:
        done, values, score_tables = progress
        source.values = values.map(lambda array: torch.from_numpy(array).to(source.values.hidden.device))
    for layer in range(done, config.num_layers):
        report("Converting layers", layer, config.num_layers)
        score_table = _write_layer(model, source, layer, recipe=recipe, host=host, files=files, out=out)
        if score_table is not None:
            score_tables.append(score_table)
        workspace.save_progress(out, layer + 1, source.values.map(lambda tensor: tensor.cpu().numpy()), score_tables)
    bundle.write_json(out / bundle.PROFILE, first_profile(score_tables, config.top_k, recipe.scores_differ_by_layer))
    report("Converting layers", config.num_layers, config.num_layers)


def _write_layer(
    model: SourceModel,
    source: SourcePass,
    layer: int,
    *,
    recipe: SplitRecipe,
    host: Host,
    files: dict[str, TensorSpecs],
    out: Path,
) -> list[float] | None:
    """Runs a layer on the calibration text, and writes its files with the tensors that `files` lists.

    It returns the layer's row of `Profile.scores`, or None for a dense layer.
    """
    config = model.config
    with ExitStack() as stack:
        write: Appenders = {}
        for name in bundle.layer_files(config, layer):
            write |= stack.enter_context(writing_part(out / name, files[name]))
        _copy(model.layers[layer], config.layer_tensors(layer), write)
        observed = source.run(layer)
        if observed is None:
            return None
        visits = observed.routing.experts.cpu().flatten().bincount(minlength=config.num_experts)
        write["experts.visits"](visits.float().numpy())
        for name, biases in model.read_expert_biases(layer).items():
            write[name](biases)
        return LAYER_SPLITTERS[recipe](host, config.expert_shape, layer, observed, write)


def _copy(tensors: LazyTensors, specs: TensorSpecs, write: Appenders) -> None:
    """Writes tensors that are not routed experts, a chunk at a time. Matrices are rounded to Q8_0."""
    for name, spec in specs.items():
        for read in tensors[name].chunks:
            write[name](quantize_matrix(read()).data if is_matrix(spec) else read())
