"""Converts a source into a bundle. Memory holds only one expert, one layer's statistics and the hidden states."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.host import local_host
from rapidmoe.convert.narrow import InputCovariance, narrow_blocks
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.products import in_floats, in_integers
from rapidmoe.convert.recipe import LAYER_SPLITTERS
from rapidmoe.convert.second_stage import write_missing_second_stages
from rapidmoe.convert.tables import write_tables
from rapidmoe.convert.texts import digest
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference.device import HOST
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import LazyTensors, TensorSpecs, is_matrix, total_bytes
from rapidmoe.models.common.source import MtpSource, SourceModel
from rapidmoe.moe.arbiter import first_profile
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName, SplitRecipe
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.store import bundle, mtp
from rapidmoe.store.fingerprint import fingerprint
from rapidmoe.store.layout import EMBEDDING, HEAD, MTP_HEAD, MTP_KIND, bundle_tensors, mtp_head_tensors, residual_file
from rapidmoe.store.manifest import Origin
from rapidmoe.store.provenance import local_location
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import Q8_0, quantize_matrix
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
    stages: int | None = None,
    narrow_matrices: bool | None = None,
) -> None:
    """Writes the bundle into `out`. It resumes if that holds a part of the result, and only verifies a whole one.

    Args:
        hub_id: The bundle's name, if its source is on the hub.
        calibration: A text to use in place of the built-in one.
        torch_device: Where the source model runs.
        hub_id_at_commit: The source's id with its commit, by which `rapidmoe eval` finds it whatever is uploaded later.
        stages: The number of stages that the residuals get. A whole bundle that has fewer gets the rest. The default is
            all that the recipe has, but leaves a whole bundle as it is.
        narrow_matrices: Whether the dense matrices get fewer than 8 bits. `workspace.has_narrow_matrices` gives the
            default.
    """
    narrow_matrices = workspace.has_narrow_matrices(out, model.source, narrow_matrices)
    config = model.config.narrowed() if narrow_matrices else model.config
    path = model.source.path
    tokenizer = model.source.tokenizer()
    sequences = workspace.sequences_for(
        out, source=model.source, tokenizer=tokenizer, text=calibration, max_positions=config.max_positions
    )
    if max(map(max, sequences)) >= config.vocab_size:
        raise RapidMoEError(f"The tokenizer in {path} has more tokens than the model's {config.vocab_size}.")
    origin = Origin(
        recipe=recipe,
        source_fingerprint=fingerprint(model.source),
        calibration_sha256=digest(sequences),
        narrow_matrices=narrow_matrices,
    )
    host = local_host()
    multiplier = partial(in_integers, host.stream) if torch_device == HOST else in_floats
    begin_pass = partial(SourcePass, model, sequences, torch_device, multiplier)
    with workspace.writing(out):
        workspace.claim(out, origin)
        if not bundle.is_bundle(out):
            stages = stages or SPLIT_RECIPES[recipe].max_stages
            mtp_specs = (
                mtp_head_tensors(model.mtp_head.config) if model.mtp_head else mtp.stored_specs(config, model.mtp)
            )
            cost.require_room({out: cost.missing_bytes(config, recipe, stages, out, mtp_bytes=total_bytes(mtp_specs))})
            _write_tokenizer(tokenizer, out)
            _write_embedding(model, out)
            write_tables(model, out, report)
            if model.mtp_head:
                _write_mtp_head(model.mtp_head, mtp_specs, host, out)
            elif mtp_specs and not (out / mtp.MTP).exists():
                mtp.write_mtp(out / mtp.MTP, mtp_specs, model.mtp)
            _LayerWriter(
                model=model,
                config=config,
                source=begin_pass(),
                recipe=SPLIT_RECIPES[recipe],
                stages=stages,
                host=host,
                out=out,
            ).write_all(report)
            if stages > 1:  # The conversion may have been begun with only one.
                write_missing_second_stages(host, config, begin_pass, out, report)
            location = hub_id_at_commit or hub_id or local_location(path)
            name = hub_id or printable(path.name)
            bundle.write_manifest(out, source=name, location=location, origin=origin, config=config, stages=stages)
        elif workspace.lacks_stages(out, stages):
            cost.require_room({out: cost.missing_second_stage_bytes(config, out)})
            write_missing_second_stages(host, config, begin_pass, out, report)
            bundle.list_second_stage(out, config)
        workspace.clear_progress(out)


def _write_tokenizer(tokenizer: Tokenizer, out: Path) -> None:
    with replacing(out / bundle.TOKENIZER) as unfinished:
        unfinished.write_text(tokenizer.definition, "utf-8")
    bundle.write_json(out / bundle.TOKENIZER_CONFIG, tokenizer.config)


def _write_embedding(model: SourceModel, out: Path) -> None:
    """Writes the embedding's file, unless an interrupted conversion has already done so."""
    if not (out / EMBEDDING).exists():
        specs = model.config.embedding_tensors()
        with writing_part(out / EMBEDDING, specs) as write:
            _copy({"embedding": model.embedding}, specs, write, covariances={})


def _write_mtp_head(head: MtpSource, specs: TensorSpecs, host: Host, out: Path) -> None:
    """Writes the file of an MTP head that can be run, unless an interrupted conversion has already done so."""
    if (out / MTP_HEAD).exists():
        return
    with writing_part(out / MTP_HEAD, specs) as write:
        _copy(head.tensors, {name: specs[name] for name in head.tensors}, write, covariances={})
        for expert in head.experts:
            for name, read in zip(("gate", "up", "down"), expert, strict=True):
                matrix = torch.from_numpy(read())
                equal_importance = torch.ones(matrix.shape[1])
                write[f"base.{name}"](quantize_blocks(host.stream, MTP_KIND, matrix, equal_importance).data)


@dataclass(frozen=True, kw_only=True)
class _LayerWriter:
    """Runs the source's layers on the calibration text, and writes their files with so many `stages` into `out`."""

    model: SourceModel
    config: ModelConfig  # This is the bundle's.
    source: SourcePass
    recipe: SplitRecipe
    stages: int
    host: Host
    out: Path

    def write_all(self, report: workspace.ProgressCallback) -> None:
        """Writes the layers that are not yet done, the head and the profile. It saves its progress after each layer."""
        config = self.config
        specs = bundle_tensors(config, self.recipe, self.stages)
        done = 0
        score_tables: list[list[float]] = []
        if progress := workspace.load_progress(self.out, config, self.recipe):
            done, values, score_tables = progress
            self.source.restore(values)
        for layer in range(done, config.num_layers):
            report("Converting layers", layer, config.num_layers)
            score_table = self._write(layer, specs)
            if score_table is not None:
                score_tables.append(score_table)
            workspace.save_progress(
                self.out, workspace.ConversionProgress(layer + 1, self.source.saved(), score_tables)
            )
        self._write_head(specs[HEAD])
        profile = first_profile(score_tables, config.top_k, self.recipe.scores_differ_by_layer)
        bundle.write_json(self.out / bundle.PROFILE, profile)
        report("Converting layers", config.num_layers, config.num_layers)

    def _write(self, layer: int, specs: dict[str, TensorSpecs]) -> list[float] | None:
        """Writes a layer's files, whose tensors are among `specs`. Returns any row of `Profile.scores`."""
        model = self.model
        config = self.config
        dense_specs = config.layer_tensors(layer)
        covariances = self._empty_covariances(dense_specs)
        # A second stage from an interrupted run would not belong to the first that is about to be written.
        (self.out / residual_file(layer, stage=2)).unlink(missing_ok=True)
        with ExitStack() as stack:
            names = bundle.layer_files(config, layer, self.stages)
            files = [stack.enter_context(writing_part(self.out / name, specs[name])) for name in names]
            write = files[0]
            observed = stack.enter_context(self.source.running(layer, covariances))
            _copy(model.layers[layer], dense_specs, write, covariances)
            if observed is None:
                return None
            visits = observed.routing.experts.cpu().flatten().bincount(minlength=config.num_experts)
            write["experts.visits"](visits.float().numpy())
            for name, biases in model.read_expert_biases(layer).items():
                write[name](biases)
            return LAYER_SPLITTERS[self.recipe](self.host, config.expert_shape, layer, observed, files)

    def _write_head(self, specs: TensorSpecs) -> None:
        """Writes the head's file, unless an interrupted conversion has already done so. All layers must have run."""
        if (self.out / HEAD).exists():
            return
        covariances = self._empty_covariances(specs)
        if covariances:
            self.source.observe_head(covariances["output"])
        with writing_part(self.out / HEAD, specs) as write:
            _copy(self.model.head, specs, write, covariances)

    def _empty_covariances(self, specs: TensorSpecs) -> dict[str, InputCovariance]:
        """Returns one for each matrix that gets fewer than 8 bits."""
        torch_device = self.source.values.hidden.device
        narrow = {name: spec for name, spec in specs.items() if is_matrix(spec) and spec.kind != Q8_0}
        return {name: InputCovariance(spec.shape[1], torch_device) for name, spec in narrow.items()}


def _copy(
    tensors: LazyTensors, specs: TensorSpecs, write: Appenders, covariances: Mapping[str, InputCovariance]
) -> None:
    """Writes tensors that are not routed experts, a chunk at a time. A narrow matrix needs its inputs' covariance."""
    for name, spec in specs.items():
        if name in covariances:
            for blocks in narrow_blocks(tensors[name], spec.kind, covariances[name]):
                write[name](blocks)
        else:
            for read in tensors[name].chunks:
                write[name](quantize_matrix(read()).data if is_matrix(spec) else read())
