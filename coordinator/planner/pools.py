"""Sizes the two pools of sequence state: the KV pages, and the slots of recurrent state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanInputs
from rapidmoe.protocols.plan import MAX_RUNNING, PAGE_TOKENS, SPARE_PAGES, pages_for

HOST_POOL_CONTEXTS = 4  # In the host's memory, the default KV pool holds at most this many full contexts.
MIN_STATE_SLOTS = 3  # One sequence can then run, resume from a snapshot, and take another.
_MIN_SNAPSHOTS = 8
_POOL_TOKENS_PER_SNAPSHOT = 4096


@dataclass(frozen=True, kw_only=True)
class PoolSizes:
    """Holds the sizes of the pools, which are the same in every layer that has them."""

    kv_pages: int
    state_slots: int

    def kv_bytes(self, model: Footprint, layers: Iterable[int]) -> int:
        """Returns the size of the KV pool in these layers, with the spare page that a step's padding rows write to."""
        return (self.kv_pages + SPARE_PAGES) * model.total_page_bytes(layers)

    def state_bytes(self, model: Footprint, layers: Iterable[int]) -> int:
        return self.state_slots * model.total_state_bytes(layers)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Describes some memory that the pools may grow into, such as what is left on one device.

    Attributes:
        page_bytes: What each further KV page takes of it. It is 0 if no paged layer lies there.
        state_bytes: What each further state slot takes of it. It is 0 if no recurrent layer lies there.
    """

    spare_bytes: int
    page_bytes: int
    state_bytes: int


def required_pools(inputs: PlanInputs, context: int) -> PoolSizes:
    """Returns the pools that a launch cannot do without. Cached bases give way to these."""
    is_recurrent = any(inputs.model.state_bytes)
    return PoolSizes(
        kv_pages=pages_for(inputs.options.kv_tokens or context),
        state_slots=MIN_STATE_SLOTS if is_recurrent else 0,
    )


def enlarge_pools(inputs: PlanInputs, context: int, budgets: Sequence[Budget]) -> PoolSizes:
    """Returns the required pools, enlarged as far as is useful and as every budget allows."""
    required = required_pools(inputs, context)
    useful_pages = _useful_kv_pages(inputs, context)

    def most_pages(state_slots: int) -> int:
        """Returns the most pages that are useful and that fit beside so many slots."""
        pages = useful_pages
        for budget in budgets:
            if budget.page_bytes:
                left_bytes = budget.spare_bytes - (state_slots - required.state_slots) * budget.state_bytes
                pages = min(pages, required.kv_pages + left_bytes // budget.page_bytes)
        return pages

    def most_slots(kv_pages: int, within: Sequence[Budget]) -> int:
        """Returns the most slots that fit beside so many pages."""
        return required.state_slots + min(
            (budget.spare_bytes - (kv_pages - required.kv_pages) * budget.page_bytes) // budget.state_bytes
            for budget in within
            if budget.state_bytes
        )

    if required.state_slots == 0:
        return PoolSizes(kv_pages=most_pages(state_slots=0), state_slots=0)

    # Slots come first, because each running sequence needs one, but they leave half of the memory to the pages.
    halves = [
        replace(budget, spare_bytes=budget.spare_bytes // 2) if budget.page_bytes else budget for budget in budgets
    ]
    state_slots = min(most_slots(required.kv_pages, halves), _useful_state_slots(useful_pages))
    kv_pages = most_pages(state_slots)
    # Each pool then takes what the other cannot use.
    state_slots = min(most_slots(kv_pages, budgets), _useful_state_slots(kv_pages))
    return PoolSizes(kv_pages=most_pages(state_slots), state_slots=state_slots)


def _useful_kv_pages(inputs: PlanInputs, context: int) -> int:
    """Returns the size of the KV pool where memory is ample."""
    if inputs.options.kv_tokens is not None:
        return pages_for(inputs.options.kv_tokens)
    if any(device.uses_host_memory for device in inputs.devices):
        return HOST_POOL_CONTEXTS * pages_for(context)
    return MAX_RUNNING * pages_for(context)


def _useful_state_slots(kv_pages: int) -> int:
    """Returns the number of slots where memory is ample: one for each running sequence, and the rest for snapshots.

    A snapshot is of use only while the KV pages before it are cached too, so their number follows the pool's size. A
    tiny pool runs at most one sequence for each page, and is given one snapshot for each as well.
    """
    snapshots = max(kv_pages * PAGE_TOKENS // _POOL_TOKENS_PER_SNAPSHOT, _MIN_SNAPSHOTS)
    return max(min(MAX_RUNNING + snapshots, 2 * kv_pages), MIN_STATE_SLOTS)
