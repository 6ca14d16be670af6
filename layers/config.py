"""A model's shape and constants, in the same words for every architecture."""

from msgspec import Struct

from rapidmoe.kernels.router_config import Router
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import LayerCount, Positive, RopeTheta, Size, SizeOrZero
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits, Plan
from rapidmoe.shm.link import LinkShape
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights.codes import ROTATION_BLOCK


class GroupedQuery(Struct, frozen=True, tag="grouped-query"):
    kv_heads: Size
    head_dim: Size
    bias: bool = False  # on queries, keys and values
    qk_norm: bool = False  # of each head's query and key, before rope

    @property
    def rope_dim(self) -> int:
        return self.head_dim

    @property
    def cache_width(self) -> int:
        return 2 * self.kv_heads * self.head_dim


class Latent(Struct, frozen=True, tag="latent"):
    """Multi-head latent attention. Of a head's query and key, `nope_dim` elements stay and `rope_dim` turn."""

    q_rank: SizeOrZero  # 0: queries come straight from the hidden state
    kv_rank: Size
    nope_dim: Size
    rope_dim: Size
    value_dim: Size

    @property
    def cache_width(self) -> int:
        return self.kv_rank + self.rope_dim


class Yarn(Struct, frozen=True):
    factor: Positive
    original_positions: Size
    beta_fast: Positive  # a pair that turns more often than this in the original length keeps its frequency
    beta_slow: Positive  # one that turns less often is slowed by the whole factor


class Rope(Struct, frozen=True):
    theta: RopeTheta
    gain: Positive = 1.0
    yarn: Yarn | None = None


class ModelConfig(Struct, frozen=True, kw_only=True):
    architecture: str
    layers: LayerCount
    hidden: Size
    heads: Size
    attention: GroupedQuery | Latent
    attention_scale: Positive
    rope: Rope
    router: Router
    experts: Size
    expert_width: Size
    shared_width: SizeOrZero = 0  # of the expert that every token takes
    shared_gate: bool = False
    dense_layers: SizeOrZero = 0  # they come first, and have one plain MLP instead of experts
    dense_width: SizeOrZero = 0
    vocab_size: Size
    max_positions: Size
    norm_eps: Positive
    embedding_scale: Positive = 1.0
    branch_scale: Positive = 1.0  # of what attention and the experts add to the hidden state
    logit_scale: Positive = 1.0
    tied_head: bool = False

    def __post_init__(self) -> None:
        attention, router = self.attention, self.router
        widths = {"shared expert's width": self.shared_width, "dense width": self.dense_width}
        if isinstance(attention, Latent):
            widths |= {name: getattr(attention, name) for name in attention.__struct_fields__}
        else:
            widths["head size"] = attention.head_dim
        kv_heads = attention.kv_heads if isinstance(attention, GroupedQuery) else 1
        on_offer = self.experts // router.groups * router.kept_groups
        for holds, complaint in (
            (self.hidden % ROTATION_BLOCK == 0, f"its hidden size, {self.hidden}, is not a multiple of 256"),
            *((size % 32 == 0, f"its {name}, {size}, is not a multiple of 32") for name, size in widths.items()),
            (self.heads % kv_heads == 0, f"{self.heads} heads do not divide among {kv_heads} KV heads"),
            (self.experts % router.groups == 0, f"{self.experts} experts do not make {router.groups} equal groups"),
            (router.kept_groups <= router.groups, f"it keeps {router.kept_groups} of {router.groups} groups"),
            (self.top_k <= on_offer, f"it routes to {self.top_k} of {on_offer} experts"),
            (self.dense_layers < self.layers, "none of its layers has experts"),
            (self.dense_width > 0 or self.dense_layers == 0, "its dense layers have no width"),
        ):
            if not holds:
                raise RapidMoEError(f"RapidMoE cannot run this model: {complaint}.")

    @property
    def top_k(self) -> int:
        return self.router.top_k

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(count=self.experts, width=self.expert_width, hidden=self.hidden, top_k=self.top_k)

    @property
    def moe_layers(self) -> range:
        """Profiles, thresholds and refiners know only these, and number them by their place here."""
        return range(self.dense_layers, self.layers)

    def mlp_width(self, layer: int) -> int:
        """Of a dense layer's MLP, or of another's shared expert."""
        return self.shared_width if layer in self.moe_layers else self.dense_width

    @property
    def expert_weights(self) -> int:
        return len(self.moe_layers) * self.experts * self.expert_width * 3 * self.hidden

    def page_bytes(self, kv_bits: KvBits = 16) -> int:
        """Of one layer's keys and values: bf16, or int8 with a bf16 scale for every 32."""
        return PAGE_TOKENS * self.attention.cache_width // 32 * (64 if kv_bits == 16 else 34)

    def checked_refine(self, refine: float, flag: str = "--refine") -> float:
        if not 0 <= refine <= self.top_k:
            raise RapidMoEError(f"{flag} must be from 0 to {self.top_k}, this model's experts a token.")
        return refine

    def mailbox_shape(self, rows: int, slices: int = 1, staging_bytes: int = 0) -> MailboxShape:
        return MailboxShape(rows, self.top_k, self.expert_width, self.hidden, slices, staging_bytes)

    def planned_mailbox(self, plan: Plan) -> MailboxShape:
        return self.mailbox_shape(plan.step_rows, plan.slices, plan.transfers.staging_bytes)

    def link_shape(self, slots: int, rows: int) -> LinkShape:
        return LinkShape(slots, rows, self.hidden)
