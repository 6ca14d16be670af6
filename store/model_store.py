"""What the workers and the coordinator ask of the model that they serve: a bundle, or a GGUF model as it is."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from rapidmoe.layers.config import ModelConfig
from rapidmoe.moe.profile import Profile
from rapidmoe.moe.recipes import RECIPES, ExpertSizes, Recipe, ServedRecipe
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import Part
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Kinds

_Loaded = TypeVar("_Loaded")


class ModelSpec(NamedTuple):
    """All that a plan needs to know of a model."""

    config: ModelConfig
    recipe_name: ServedRecipe
    kinds: tuple[Kinds, ...] = ()  # of each MoE layer, under `exact`

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.recipe_name]

    def expert_sizes(self) -> list[ExpertSizes]:
        """Returns the memory that each MoE layer's routed experts take."""
        kinds_by_layer = self.kinds or [None] * len(self.config.moe_layers)
        return [self.recipe.sizes(self.config.expert_shape, kinds) for kinds in kinds_by_layer]


class ModelStore(ABC):
    path: Path
    name: str
    config: ModelConfig
    spec: ModelSpec
    releases_files = False

    @abstractmethod
    def part(self, name: str) -> Part:
        """By the name of its file in a bundle."""

    @abstractmethod
    def bases(self, layer: int) -> Part:
        """Of a layer's part, at least what belongs to its routed experts."""

    @abstractmethod
    def residuals(self, layer: int) -> ExpertSource | None: ...

    @abstractmethod
    def residual_format(self, layer: int) -> ExpertFormat | None:
        """Without reading them."""

    @abstractmethod
    def extents(self, layer: int) -> Iterable[tuple[Path, int, int]]:
        """Where a layer is stored: files, offsets and sizes."""

    @abstractmethod
    def profile(self) -> Profile: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    def check_ahead(self, names: Iterable[str]) -> None:  # noqa: B027
        """Begins to read and check, in the background, those of these parts that have checksums."""

    def each_layer(self, layers: Iterable[int], load: Callable[[int], _Loaded]) -> list[_Loaded]:
        """With `releases_files`, each layer leaves the page cache as soon as it is loaded."""
        loaded = []
        for layer in layers:
            loaded.append(load(layer))
            for path, offset, size_bytes in self.extents(layer) if self.releases_files else ():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), offset, size_bytes, os.POSIX_FADV_DONTNEED)
        return loaded
