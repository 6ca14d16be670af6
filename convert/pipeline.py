"""The conversion from start to finish. Memory holds one layer's codes, one float expert and the hidden states."""

import hashlib
import shutil
from pathlib import Path

import torch

from rapidmoe import models
from rapidmoe.convert import neuron, paper, workspace
from rapidmoe.convert.observe import SourcePass
from rapidmoe.convert.recipe import Recipe
from rapidmoe.convert.rig import local_host
from rapidmoe.convert.texts import MAX_TOKENS, calibration_sequences
from rapidmoe.models.common import Weights, read_embedding, read_head
from rapidmoe.moe.arbiter import first_profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights import bundle
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part, quantize_matrix, replacing, write_part

RECIPES: dict[bundle.RecipeName, Recipe] = {"neuron": neuron.RECIPE, "paper": paper.RECIPE}


def estimate_seconds(config: ModelConfig, recipe: Recipe) -> float:
    return config.expert_weights / recipe.weights_per_core_second / torch.get_num_threads()


def estimate_bytes(config: ModelConfig, recipe: Recipe) -> int:
    """The bundle, and the saved hidden states beside it."""
    attention = config.layers * 2 * (config.heads + config.kv_heads) * config.head_dim
    q8_rows = attention + config.vocab_size * (1 if config.tied_head else 2)
    float_rows = config.layers * config.experts + 2 * MAX_TOKENS
    return config.layers * sum(recipe.layer_bytes(config)) + config.hidden * (q8_rows * 34 // 32 + float_rows * 4)


def convert(
    source: Path,
    hub_id: str | None,
    out: Path,
    recipe: bundle.RecipeName,
    calibration: Path | None,
    report: workspace.Report,
) -> None:
    """Does nothing if `out` already holds the result, and resumes if it holds a part."""
    checkpoint = Checkpoint(source)
    config = models.read_config(checkpoint)
    sequences = calibration_sequences(checkpoint.tokenizer(), calibration, config.max_positions)
    if max(map(max, sequences)) >= config.vocab_size:
        raise RapidMoEError(f"The tokenizer in {source} has more tokens than the model's {config.vocab_size}.")
    origin = bundle.Origin(recipe, checkpoint.fingerprint(), hashlib.sha256(repr(sequences).encode()).hexdigest())
    with workspace.writing(out):
        workspace.claim(out, origin)
        if not bundle.is_bundle(out):
            _check_disk(estimate_bytes(config, RECIPES[recipe]), out)
            _write_ends(checkpoint, config, out)
            _write_layers(SourcePass(checkpoint, config, sequences), config, RECIPES[recipe], out, report)
            bundle.write_manifest(out, hub_id or source.name, hub_id or source.resolve().as_uri(), origin, config)
        workspace.clear_progress(out)


def _check_disk(total_bytes: int, out: Path) -> None:
    needed = total_bytes - sum(path.stat().st_size for path in out.iterdir())
    if needed > (free := shutil.disk_usage(out).free):
        raise RapidMoEError(
            f"The conversion needs {needed / 1e9:.2f} GB more in {out}, and {free / 1e9:.2f} GB are free. "
            "Make room, or choose another disk with --out or RAPIDMOE_HOME."
        )


def _write_layers(source: SourcePass, config: ModelConfig, recipe: Recipe, out: Path, report: workspace.Report) -> None:
    host = local_host()
    source.hidden, scores = workspace.load_progress(out) or (source.hidden, [])
    for layer in range(len(scores), config.layers):
        report("Converting layers", layer, config.layers)
        weights, observed = source.run(layer)
        split = recipe.split_layer(host, config, layer, observed)
        del observed  # before the next layer's pass
        write_part(out / bundle.layer_file(layer), _with_weights(split.device_side, weights))
        write_part(out / bundle.residual_file(layer), split.host_side)
        scores.append(split.scores)
        workspace.save_progress(out, source.hidden, scores)
    bundle.write_json(out / bundle.PROFILE, first_profile(scores, config.top_k, recipe.equal_shares))
    report("Converting layers", config.layers, config.layers)


def _write_ends(checkpoint: Checkpoint, config: ModelConfig, out: Path) -> None:
    """Everything before the first layer and after the last."""
    tokenizer = checkpoint.tokenizer()
    with replacing(out / bundle.TOKENIZER) as unfinished:
        unfinished.write_text(tokenizer.definition, "utf-8")
    bundle.write_json(out / bundle.TOKENIZER_CONFIG, tokenizer.config)
    write_part(out / bundle.HEAD, _with_weights(Part(), read_head(checkpoint, config)))
    embedding = read_embedding(checkpoint, config)
    write_part(out / bundle.EMBEDDING, Part({"embedding": quantize_matrix(embedding.numpy())}))


def _with_weights(part: Part, weights: Weights) -> Part:
    matrices = {name: quantize_matrix(matrix.numpy()) for name, matrix in weights.matrices.items()}
    return Part(matrices, {**part.arrays, **{name: t.numpy() for name, t in weights.tensors.items()}}, part.experts)
