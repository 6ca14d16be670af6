"""Defines what the workers and the coordinator ask of the model that they serve, be it a bundle or a GGUF."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import TensorSpecs, is_matrix
from rapidmoe.models.common.mtp import mtp_config
from rapidmoe.models.common.yarn import with_yarn
from rapidmoe.moe.arbiter import Arbiter, full_refine
from rapidmoe.moe.profile import Profile
from rapidmoe.moe.recipes import RECIPES, ExpertSizes, Recipe, RecipeName, ServedRecipe
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.layout import MTP_HEAD, MTP_KIND, residual_files
from rapidmoe.store.manifest import Manifest
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import Part
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Kinds, MatrixFormat, MatrixParts
from rapidmoe.weights.row_table import Shards

_Loaded = TypeVar("_Loaded")


class DenseFormats(NamedTuple):
    """Gives the formats of a model's matrices outside the routed experts. A tied head's is the embedding's."""

    embedding: MatrixParts
    head: dict[str, MatrixParts]  # It has `output`, unless this is an MTP head's.
    layers: tuple[dict[str, MatrixParts], ...]  # Each layer's matrices are listed under their names in a bundle.

    @classmethod
    def declared(cls, config: ModelConfig) -> "DenseFormats":
        """Returns the formats that the model's layers declare, in which a bundle has its matrices."""

        def matrices(specs: TensorSpecs) -> dict[str, MatrixParts]:
            return {name: (MatrixFormat(spec.kind, *spec.shape),) for name, spec in specs.items() if is_matrix(spec)}

        table = matrices(config.embedding_tensors())["embedding"]
        layers = tuple(matrices(config.layer_tensors(layer)) for layer in range(config.num_layers))
        return cls(embedding=table, head={"output": table} | matrices(config.head_tensors()), layers=layers)


class ModelSpec(NamedTuple):
    """Holds all that the planner and the self-test need to know of a model."""

    config: ModelConfig
    recipe_name: ServedRecipe
    kinds: tuple[Kinds, ...] = ()  # These are the quant types of each MoE layer's experts, if they are not converted.
    stored_formats: DenseFormats | None = None  # These are a GGUF's own, if it is not converted.
    stored_table_bytes: int | None = None  # This is the size of that GGUF's tables of weights.
    second_stage_layers: tuple[int, ...] = ()  # These layers' residuals have a second stage. A plan may load fewer.
    mtp: "ModelSpec | None" = None  # This is its MTP head, if it has one that can be run.

    @classmethod
    def of_bundle(
        cls, config: ModelConfig, recipe_name: RecipeName, stages: int | None = None, *, has_mtp: bool = False
    ) -> "ModelSpec":
        """Describes a bundle whose residuals have so many stages. The default is all that the recipe has."""
        has_second_stage = (stages or RECIPES[recipe_name].max_stages) > 1
        head = mtp_config(config) if has_mtp else None
        return cls(
            config,
            recipe_name,
            second_stage_layers=tuple(config.moe_layers) if has_second_stage else (),
            mtp=cls(head, "exact", kinds=((MTP_KIND, MTP_KIND, MTP_KIND),)) if head else None,
        )

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> "ModelSpec":
        return cls.of_bundle(
            manifest.config, manifest.origin.recipe, manifest.stages, has_mtp=MTP_HEAD in manifest.files
        )

    def with_yarn(self, factor: float) -> "ModelSpec":
        """Returns the spec with its context extended, as `--yarn` asks."""
        return self._replace(
            config=with_yarn(self.config, factor), mtp=self.mtp.with_yarn(factor) if self.mtp else None
        )

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.recipe_name]

    def stages(self, layer: int) -> int:
        """Returns how many stages a layer's residuals have. A dense layer has none."""
        if layer not in self.config.moe_layers or not self.recipe.has_residuals:
            return 0
        return 2 if layer in self.second_stage_layers else 1

    @property
    def has_second_stage(self) -> list[bool]:
        """Tells for each MoE layer whether its residuals have a second stage."""
        return [layer in self.second_stage_layers for layer in self.config.moe_layers]

    @property
    def full_refine(self) -> float:
        """Returns the R from which every stage of every routed expert is read."""
        return full_refine(self.config.top_k, self.has_second_stage)

    @property
    def max_refine(self) -> int:
        """Returns the highest R that may be asked for. The wire protocol has it as a whole number."""
        return math.ceil(self.full_refine)

    def checked_refine(self, refine: float, flag: str = "--refine") -> float:
        """Returns `refine` if it is from 0 to `max_refine`. Otherwise it raises an error that names the `flag`."""
        if not 0 <= refine <= self.max_refine:
            raise RapidMoEError(f"{flag} must be from 0 to {self.max_refine}, at which this model is fully refined.")
        return refine

    @property
    def table_bytes(self) -> int:
        """Returns the size of the tables that stay on disk while the model is served, which are those of weights."""
        tables = [table for table in self.config.tables.values() if table.index_limit is None]
        return self.stored_table_bytes or sum(table.spec.size_bytes for table in tables)

    def residual_files(self, layers: Iterable[int]) -> list[str]:
        """Returns the names of the files in which a bundle has these layers' residuals."""
        return [name for layer in layers for name in residual_files(layer, self.stages(layer))]

    def dense_formats(self) -> DenseFormats:
        return self.stored_formats or DenseFormats.declared(self.config)

    def expert_sizes(self) -> list[ExpertSizes]:
        """Returns the memory that each MoE layer's routed experts take."""
        kinds_by_layer = self.kinds or [None] * len(self.config.moe_layers)
        return [self.recipe.sizes(self.config.expert_shape, kinds) for kinds in kinds_by_layer]


class Extent(NamedTuple):
    """Names a run of bytes in a file."""

    path: Path
    offset: int
    size_bytes: int


class ModelStore(ABC):
    """Gives access to a model's weights, thresholds and tokenizer. A `layer` counts all layers, dense ones too.

    Attributes:
        releases_files: The host has no room to keep the files cached, so a layer is dropped once it is loaded.
    """

    path: Path
    name: str
    config: ModelConfig
    spec: ModelSpec
    releases_files = False
    _on_layer_loaded: Callable[[], None] | None = None

    @abstractmethod
    def part(self, name: str) -> Part:
        """Returns the tensors that a bundle has in the file of this name."""

    @abstractmethod
    def bases(self, layer: int) -> Part:
        """Returns a layer's part, or at least the tensors in it that belong to its routed experts."""

    @abstractmethod
    def residuals(self, layer: int) -> list[ExpertSource]:
        """Returns each stage of a layer's residuals that `spec` lists. A recipe may have none."""

    @abstractmethod
    def residual_formats(self, layer: int) -> list[ExpertFormat]:
        """Returns the format of each of those stages, without reading them."""

    @abstractmethod
    def tables(self) -> Mapping[str, Shards]:
        """Returns where each of the config's tables is stored, and reads none of their rows."""

    @abstractmethod
    def extents(self, layer: int) -> Iterable[Extent]:
        """Returns the ranges of bytes that hold a layer on disk, so that they can be dropped from the page cache."""

    @abstractmethod
    def profile(self) -> Profile:
        """Returns the tables that turn an amount of refinement into thresholds."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    def arbiter(self, profile: Profile | None = None) -> Arbiter:
        """Returns the arbiter for the stages that `spec` lists, with this profile or else the model's own."""
        return Arbiter(profile or self.profile(), self.spec.has_second_stage)

    def use_second_stage(self, layers: tuple[int, ...]) -> None:
        """Leaves out the second stage of all but these layers, as a plan does if the host has no room for it."""
        self.spec = self.spec._replace(second_stage_layers=layers)

    def weights_digest(self) -> str:
        """Returns a hash of the files of all the weights, wherever they lie. It may have to read one that is new."""
        raise NotImplementedError

    def check_ahead(self, names: Iterable[str]) -> None:  # noqa: B027
        """Begins to read and verify, in the background, those of these parts that have checksums."""

    def watch_loading(self, on_layer_loaded: Callable[[], None]) -> None:
        """Has `each_layer` call a function after every layer."""
        self._on_layer_loaded = on_layer_loaded

    def each_layer(self, layers: Iterable[int], load: Callable[[int], _Loaded]) -> list[_Loaded]:
        """Calls `load` for each layer, and returns the results.

        With `releases_files`, it drops each layer from Linux's page cache before it loads the next.
        """
        loaded = []
        for layer in layers:
            loaded.append(load(layer))
            if self.releases_files:
                self._drop_from_page_cache(layer)
            if self._on_layer_loaded:
                self._on_layer_loaded()
        return loaded

    def _drop_from_page_cache(self, layer: int) -> None:
        for extent in self.extents(layer):
            with extent.path.open("rb") as file:
                os.posix_fadvise(file.fileno(), extent.offset, extent.size_bytes, os.POSIX_FADV_DONTNEED)
