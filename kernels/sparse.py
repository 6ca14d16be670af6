"""Defines the operands of attention that sees only part of its context. Importing this does not load torch."""

from typing import TYPE_CHECKING, NamedTuple

from rapidmoe.protocols.plan import PAGE_TOKENS

if TYPE_CHECKING:
    from torch import Tensor

# `select_entries` takes rows in tiles, whose scores and candidates fit in this.
SELECTION_SCRATCH_BYTES = 64 << 20


def entries_per_page(group_tokens: int) -> int:
    """Returns how many groups of this many tokens can end within one page."""
    return -(-PAGE_TOKENS // group_tokens)


class EntryCache(NamedTuple):
    """Holds one vector, called an entry, for each group of `group_tokens` consecutive tokens of a sequence.

    It shares the KV cache's page tables. An entry lies in the page of its group's last token, so it depends on no
    later page and can be shared with a prefix. If that token is the page's n-th, the entry is its row
    n // `group_tokens`.
    """

    values: "Tensor"  # [pages, entries per page, width]: bf16, but float32 in the reference
    group_tokens: int


class ChosenGroups(NamedTuple):
    """Names the groups of `group_tokens` consecutive tokens that each row attends to.

    An index counts groups from the start of the row's sequence. It is ignored if it is negative, or if its group has
    not ended by the row's own token. A row that is left with no token to see gets zeros.

    A row's indices may be in any order, but those that count must be distinct. A padding row may repeat one. That is
    safe, but its result then depends on the device: a GPU weighs the group each time, and the others weigh it once.
    """

    indices: "Tensor"  # [T, n]
    group_tokens: int
