"""Finds a source's tensors by role, and keeps count of those that nobody asked for."""

import re

from rapidmoe.models.names import USUAL_NAMES, Names
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensors import TYPES, StoredTensor

_LAYER = re.compile(r"(?:model\.layers|blk)\.(\d+)\.")


class Catalogue:
    def __init__(self, source: Source, names: Names) -> None:
        self._source = source
        self._names = USUAL_NAMES | names if isinstance(source, Checkpoint) else None
        self._unused = set(source.tensors)

    def find(self, role: str, layer: int | None = None, expert: int = 0) -> StoredTensor | None:
        for name in self._spellings(role, layer, expert):
            if name in self._source.tensors:
                self._unused.discard(name)
                return self._source.tensors[name]
        return None

    def get(self, role: str, shape: tuple[int, ...], layer: int | None = None, expert: int = 0) -> StoredTensor:
        if not (tensor := self.find(role, layer, expert)):
            name = next(iter(self._spellings(role, layer, expert)), f"for {role} in layer {layer}")
            raise RapidMoEError(f"{self._source.path} has no tensor {name}. Is a file missing?")
        if tensor.kind not in TYPES:
            raise RapidMoEError(
                f"{tensor.name} in {tensor.path} is {tensor.kind}. Supported: F32, BF16, F16 and block-scaled FP8."
            )
        if tensor.shape not in (shape, (1, *shape)):
            raise RapidMoEError(
                f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        return tensor

    def refuse_leftovers(self, layers: int, spare_layers: int) -> None:
        """A tensor that is left out changes the model. Only the spare layers, which predict further tokens, may be."""
        for name in sorted(self._unused):
            spare = (found := _LAYER.match(name)) and layers <= int(found[1]) < layers + spare_layers
            if not spare and not name.endswith("rotary_emb.inv_freq"):
                raise RapidMoEError(
                    f"{self._source.tensors[name].path} holds {name}, for which this architecture and config have no "
                    "place. RapidMoE does not run a model without one of its tensors."
                )

    def _spellings(self, role: str, layer: int | None, expert: int) -> list[str]:
        stems, prefix = ([role], "blk") if self._names is None else (self._names.get(role, []), "model.layers")
        start = "" if layer is None else f"{prefix}.{layer}."
        return [start + stem.format(expert=expert) + end for stem in stems for end in (".weight", "")]
