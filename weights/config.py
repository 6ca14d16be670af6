"""A model's shape and constants, in the same words for every architecture."""

from typing import Annotated

from msgspec import Meta, Struct

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import PAGE_TOKENS
from rapidmoe.shm.link import LinkShape
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights.codes import ROTATION_BLOCK

Size = Annotated[int, Meta(ge=1)]


class ModelConfig(Struct, frozen=True, kw_only=True):
    architecture: str
    layers: Size
    hidden: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    experts: Size
    top_k: Size
    expert_width: Size
    vocab_size: Size
    max_positions: Size
    norm_eps: float
    rope_theta: float
    attention_scale: float
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of what attention and the experts add to the hidden state
    logit_scale: float = 1.0
    tied_head: bool = False

    def __post_init__(self) -> None:
        for holds, complaint in (
            (self.hidden % ROTATION_BLOCK == 0, f"its hidden size, {self.hidden}, is not a multiple of 256"),
            (self.head_dim % 32 == 0, f"its head size, {self.head_dim}, is not a multiple of 32"),
            (self.heads % self.kv_heads == 0, f"{self.heads} heads do not divide among {self.kv_heads} KV heads"),
            (self.top_k <= self.experts, f"it routes to {self.top_k} of {self.experts} experts"),
        ):
            if not holds:
                raise RapidMoEError(f"RapidMoE cannot run this model: {complaint}.")

    @property
    def expert_weights(self) -> int:
        return self.layers * self.experts * self.expert_width * 3 * self.hidden

    @property
    def page_bytes(self) -> int:
        """Of one layer's keys and values, in bf16."""
        return PAGE_TOKENS * self.kv_heads * self.head_dim * 2 * 2

    def checked_refine(self, refine: float, flag: str = "--refine") -> float:
        if not 0 <= refine <= self.top_k:
            raise RapidMoEError(f"{flag} must be from 0 to {self.top_k}, this model's experts a token.")
        return refine

    def mailbox_shape(self, rows: int) -> MailboxShape:
        return MailboxShape(rows, self.top_k, self.expert_width, self.hidden)

    def link_shape(self, slots: int, rows: int) -> LinkShape:
        return LinkShape(slots, rows, self.hidden)
