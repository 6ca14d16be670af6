"""Presents a checkpoint or a GGUF file as the tensors that its layers declare."""

import logging
from typing import NamedTuple

import numpy as np

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import LazyTensors, table_name
from rapidmoe.layers.common.streams import HEAD_BRANCH
from rapidmoe.models.common.finder import TensorFinder, find_mtp_head, refuse_unused_tensors
from rapidmoe.models.common.mtp import mtp_config
from rapidmoe.models.common.registry import RecognizedModel, recognize
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.lazy_tensor import LazyTensor, StoredMatrix
from rapidmoe.weights.row_table import Shards
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensors import Floats, StoredTensor

log = logging.getLogger(__name__)


class MtpSource(NamedTuple):
    """Holds the tensors of an MTP head that can be run, in the form in which `SourceModel` has a model's."""

    config: ModelConfig
    tensors: LazyTensors  # These are the layer's, and those that read its output.
    experts: list[list[StoredMatrix]]


class SourceModel:
    """Holds a model's tensors by role. Opening it checks their names, types and shapes. Values are read on demand.

    Attributes:
        head: The head's tensors. A tied head's `output` is the embedding.
        layers: Each layer's tensors but the routed experts, by their names in a bundle.
        experts: By layer and expert, where gate, up and down are stored.
        tables: Where each of the config's tables is stored.
        mtp: The tensors of any head for multi-token prediction, by their names in the source.
        mtp_head: That head, if RapidMoE can run it.
    """

    def __init__(self, source: Source) -> None:
        model = recognize(source)
        config = model.config
        self.source = source
        self.recognized = model
        self.config = config
        found: set[str] = set()

        finder = TensorFinder(source, model, found)
        table_shape = (config.vocab_size, config.hidden_size)
        self.embedding = finder.tensor("token_embd", *table_shape)
        if config.tied_head and finder.has("output"):
            _require_tied(finder.stored("output", *table_shape), self.embedding)
        self.head: LazyTensors = {
            "output": self.embedding if config.tied_head else finder.tensor("output", *table_shape),
            **config.residual.read(finder, HEAD_BRANCH, config.hidden_size),
        }

        self.layers: list[LazyTensors] = []
        self.experts: dict[int, list[list[StoredMatrix]]] = {}
        self._expert_biases: dict[int, LazyTensors] = {}
        self.tables: dict[str, Shards] = {}
        for layer, blocks in enumerate(config.decoder_layers):
            finder = TensorFinder(source, model, found, layer)
            self.layers.append(blocks.read(finder, config.hidden_size, config.residual))
            for name, table in blocks.tables().items():
                self.tables[table_name(name, layer)] = finder.table(table)
            finder.ignore(model.family.ignored_roles)
            if layer in config.moe_blocks:
                moe = config.moe_blocks[layer]
                self.experts[layer] = [
                    moe.find_expert(finder, config.hidden_size, expert) for expert in range(moe.num_experts)
                ]
                self._expert_biases[layer] = moe.read_expert_biases(finder, config.hidden_size)
        self.mtp = find_mtp_head(source, model)
        self.mtp_head = _read_mtp_head(source, model) if self.mtp else None
        refuse_unused_tensors(source, model, found | self.mtp.keys())

    def read_expert(self, layer: int, expert: int) -> list[Floats]:
        """Returns gate [width, hidden], up [width, hidden] and down [hidden, width]."""
        return [read() for read in self.experts[layer][expert]]

    def read_expert_biases(self, layer: int) -> dict[str, Floats]:
        """Returns an MoE layer's `ExpertShape.bias_tensors`."""
        specs = self.config.expert_shape.bias_tensors()
        return {name: self._expert_biases[layer][name].read().reshape(spec.shape) for name, spec in specs.items()}


def _read_mtp_head(source: Source, model: RecognizedModel) -> MtpSource | None:
    """Returns the source's MTP head, or None if it is not what `mtp_config` describes. The model runs without it."""
    config = mtp_config(model.config)
    if config is None:
        return None
    hidden_size = config.hidden_size
    finder = TensorFinder.for_mtp_head(source, model)
    try:
        tensors = config.decoder_layers[0].read(finder, hidden_size, config.residual)
        tensors |= config.residual.read(finder, HEAD_BRANCH, hidden_size)
        experts = [config.moe.find_expert(finder, hidden_size, expert) for expert in range(config.num_experts)]
    except RapidMoEError as error:
        log.debug("The MTP head cannot be run: %s", error)
        return None
    return MtpSource(config, tensors, experts)


def _require_tied(head: StoredTensor, embedding: LazyTensor) -> None:
    """Refuses a stored copy of a tied head that differs, as the config and the weights are then different models."""
    for read_head, read_embedding in zip(LazyTensor.of(head).chunks, embedding.chunks, strict=True):
        if not np.array_equal(read_head(), read_embedding()):
            raise RapidMoEError(
                f"{head.name} in {head.path} differs from the embedding, though tie_word_embeddings is true. "
                "Set that to false in config.json to use this head."
            )
