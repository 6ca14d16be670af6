"""Finds a source's tensors by their roles, and notices those that no layer asked for."""

from collections.abc import Collection

from rapidmoe.layers.common.spec import Table
from rapidmoe.models.common import mtp
from rapidmoe.models.common.names import USUAL_NAMES
from rapidmoe.models.common.registry import RecognizedModel
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.quantized_checkpoint import SUPPORTED
from rapidmoe.weights.row_table import Shards
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensors import INTEGER_TYPES, TYPES, StoredTensor

_MTP_PREFIXES = ("mtp.", "model.mtp.")


class TensorFinder:
    """Implements `LayerSource` for one layer or, without a layer, for the embedding and the head.

    It adds the name of every tensor that it finds to `found`.
    """

    def __init__(self, source: Source, model: RecognizedModel, found: set[str], layer: int | None = None) -> None:
        self.interleaved_rope = model.interleaved_rope
        self._source = source
        self._model = model
        self._found = found
        self._layer = layer
        family = model.family
        if isinstance(source, Checkpoint):
            self._names = USUAL_NAMES | family.tensor_names
            self._transforms = family.transforms
            layer_prefixes = [f"{prefix}{layer}." for prefix in family.layer_prefixes]
        else:
            assert family.gguf is not None
            self._names = family.gguf.tensor_names
            self._transforms = {}
            layer_prefixes = [f"blk.{layer}."]
        self._prefixes = [""] if layer is None else layer_prefixes

    @classmethod
    def for_mtp_head(cls, source: Source, model: RecognizedModel) -> "TensorFinder":
        """Returns a finder for the first layer of multi-token prediction, and for the tensors around it."""
        finder = cls(source, model, found=set(), layer=model.config.num_layers)
        if isinstance(source, Checkpoint):
            finder._prefixes += [prefix + inner for prefix in _MTP_PREFIXES for inner in ("layers.0.", "")]
        finder._names = finder._names | (mtp.CHECKPOINT_NAMES if isinstance(source, Checkpoint) else mtp.GGUF_NAMES)
        return finder

    def has(self, role: str) -> bool:
        return self._find(role) is not None

    def ignore(self, roles: Collection[str]) -> None:
        """Counts any tensors of these roles as found, so that they may go unread."""
        for role in roles:
            self._find(role)

    def kind(self, role: str) -> str | None:
        tensor = self._find(role)
        return tensor.kind if tensor else None

    def tensor(self, role: str, *shape: int) -> LazyTensor:
        """Returns the tensor of a role, with any transform that the family applies to a checkpoint's values."""
        tensor = LazyTensor.of(self.stored(role, *shape))
        return tensor.map(self._transforms[role]) if role in self._transforms else tensor

    def stored(self, role: str, *shape: int, expert: int = 0) -> StoredTensor:
        """Returns where the file has a role's tensor. Raises if it is missing, or has the wrong type or shape."""
        return self._checked(role, shape, TYPES, expert)

    def stored_integers(self, role: str, *shape: int) -> StoredTensor:
        """Does what `stored` does, for a tensor of integers."""
        return self._checked(role, shape, INTEGER_TYPES)

    def table(self, table: Table) -> Shards:
        """Returns where a table is stored.

        A checkpoint may divide its rows among tensors of any lengths, whose role ends in `.{expert}`. A GGUF may have
        it outside the layer that uses it.
        """
        kinds = TYPES if table.index_limit is None else INTEGER_TYPES
        rows, columns = table.spec.shape
        shard_role = f"{table.role}.{{expert}}"
        shards: list[StoredTensor] = []
        while isinstance(self._source, Checkpoint) and (shard := self._find(shard_role, len(shards))):
            shards.append(self._checked(shard_role, (shard.rows, columns), kinds, len(shards)))
        if not shards:
            is_outside = f"{table.role}.weight" in self._source.tensors
            finder = TensorFinder(self._source, self._model, self._found) if is_outside else self
            return [finder._checked(table.role, (rows, columns), kinds)]
        found_rows = sum(shard.rows for shard in shards)
        if found_rows != rows:
            raise RapidMoEError(
                f"In {self._source.path}, the shards up to {shards[-1].name} have {found_rows:,} rows, but the config "
                f"implies {rows:,}. Is a file missing?"
            )
        return shards

    def _checked(self, role: str, shape: tuple[int, ...], kinds: Collection[str], expert: int = 0) -> StoredTensor:
        tensor = self._find(role, expert)
        if tensor is None:
            names = self._candidates(role, expert)
            if not names:
                raise RapidMoEError(f"This family's `tensor_names` have no entry for the role {role}.")
            raise RapidMoEError(
                f"{self._source.path} has no tensor {names[0]} (its role is {role}). Is a file missing?"
            )
        if tensor.kind not in kinds:
            supported = SUPPORTED if kinds is TYPES else " and ".join(kinds)
            raise RapidMoEError(f"{tensor.name} in {tensor.path} is {tensor.kind}. Supported: {supported}.")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise RapidMoEError(
                f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        return tensor

    def _find(self, role: str, expert: int = 0) -> StoredTensor | None:
        """Returns the tensor of a role and records it as used, or returns None if the source has none."""
        for name in self._candidates(role, expert):
            if name in self._source.tensors:
                self._found.add(name)
                return self._source.tensors[name]
        return None

    def _candidates(self, role: str, expert: int) -> list[str]:
        """Returns the full names that the tensor may have, with the most usual first."""
        default_stems = [] if isinstance(self._source, Checkpoint) else [role]
        stems = [stem.format(expert=expert) for stem in self._names.get(role, default_stems)]
        return [prefix + stem + suffix for prefix in self._prefixes for stem in stems for suffix in (".weight", "")]


def find_mtp_head(source: Source, model: RecognizedModel) -> dict[str, StoredTensor]:
    """Returns the tensors for multi-token prediction. They have a prefix of their own, or follow the model's layers."""
    mtp_layers = range(model.config.num_layers, model.config.num_layers + model.mtp_layers)
    layer_prefixes = (*model.family.layer_prefixes, "blk.")
    prefixes = (*_MTP_PREFIXES, *(f"{prefix}{layer}." for prefix in layer_prefixes for layer in mtp_layers))
    return {name: tensor for name, tensor in source.tensors.items() if name.startswith(prefixes)}


def refuse_unused_tensors(source: Source, model: RecognizedModel, found: set[str]) -> None:
    """Refuses a tensor that is not among the `found`, unless it is known to play no part in the model's answers.

    Those are the tensors under the family's ignored prefixes, and stored RoPE frequencies.
    """
    for name in sorted(source.tensors.keys() - found):
        if name.startswith(model.family.ignored_prefixes) or name.endswith("rotary_emb.inv_freq"):
            continue
        raise RapidMoEError(
            f"{source.tensors[name].path} holds {name}, for which this architecture and config have no place. "
            "Leaving that tensor unused could change the model's answers, so the model is refused."
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drops the axes of size 1, on which checkpoints and GGUF files differ."""
    return [size for size in shape if size != 1]
