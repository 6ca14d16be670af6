"""Presents a stored model's head for multi-token prediction (MTP) as a model of its own."""

from collections.abc import Mapping
from typing import NoReturn

from rapidmoe.moe.arbiter import whole_expert_profile
from rapidmoe.moe.profile import Profile
from rapidmoe.store.layout import MTP_HEAD
from rapidmoe.store.model_store import Extent, ModelStore
from rapidmoe.weights.files import Part
from rapidmoe.weights.planes import ExpertFormat, ExpertSource
from rapidmoe.weights.row_table import Shards


class MtpStore(ModelStore):
    """Serves a model of one layer under the `exact` recipe, all of whose tensors are in one part."""

    def __init__(self, model: ModelStore) -> None:
        assert model.spec.mtp
        self.path = model.path
        self.name = model.name
        self.spec = model.spec.mtp
        self.config = self.spec.config
        self._part = model.part(MTP_HEAD)

    def part(self, name: str) -> Part:
        return self._part

    def bases(self, layer: int) -> Part:
        return self._part

    def residuals(self, layer: int) -> list[ExpertSource]:
        return []

    def residual_formats(self, layer: int) -> list[ExpertFormat]:
        return []

    def tables(self) -> Mapping[str, Shards]:
        return {}

    def extents(self, layer: int) -> list[Extent]:
        return []

    def profile(self) -> Profile:
        return whole_expert_profile(self.config.top_k, layers=1)

    def tokenizer(self) -> NoReturn:
        raise NotImplementedError("an MTP head has its model's tokenizer")
