"""Sizes the two pools of sequence state: the KV pages, and the slots of recurrent state."""

from collections.abc import Iterable
from dataclasses import dataclass

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanInputs
from rapidmoe.protocols.plan import SPARE_PAGES, pages_for

MIN_STATE_SLOTS = 3


@dataclass(frozen=True, kw_only=True)
class PoolSizes:
    """Holds the sizes of the pools, which are the same in every layer that has them."""

    kv_pages: int
    state_slots: int

    def kv_bytes(self, model: Footprint, layers: Iterable[int]) -> int:
        return (self.kv_pages + SPARE_PAGES) * model.total_page_bytes(layers)

    def state_bytes(self, model: Footprint, layers: Iterable[int]) -> int:
        return self.state_slots * model.total_state_bytes(layers)


def required_pools(inputs: PlanInputs, context: int) -> PoolSizes:
    """Returns the pools that a launch cannot do without. Cached bases give way to these."""
    is_recurrent = any(inputs.model.state_bytes)
    return PoolSizes(kv_pages=pages_for(context), state_slots=MIN_STATE_SLOTS if is_recurrent else 0)
