"""Holds what the planner starts from: the model's sizes, the hardware and the user's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.host_tier import size_host_tier
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import DraftMode, Eviction, HostTier, KvBits, embedding_is_in_head
from rapidmoe.protocols.topology import DeviceInfo, Topology

NumaMode = Literal["auto", "local", "spread", "off"]

# These allow for the host memory that a GPU worker's Python and torch take, without CUDA and with it.
_PROCESS_BYTES = 256 << 20
_CUDA_PROCESS_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Holds the flags of the same names. None leaves the choice to the planner."""

    numa: NumaMode = "auto"
    threads: int | None = None
    context: int | None = None
    yarn: float = 1.0
    kv_tokens: int | None = None
    expert_cache: float | None = None
    eviction: Eviction = "frequency"
    stream_prefill: int | Literal["auto", "off"] | None = None
    second_stage: int | None = None  # This counts layers.
    draft: DraftMode = "auto"
    kv_bits: KvBits = 16
    prefix_memory: int | None = None  # This counts bytes.
    prefix_store: str | None = None


@dataclass(frozen=True, kw_only=True)
class PlanInputs:
    """Holds all that stays fixed while a plan is made. Options that no memory could satisfy are refused here.

    Attributes:
        devices: One for each GPU worker, in pipeline order.
        wants_cpu_workers: If this is false, each GPU worker refines for itself where it can.
        safe_tier_bytes: The prefix cache's host tier is no larger than this, unless the options demand it.
    """

    model: Footprint
    topology: Topology
    devices: Sequence[DeviceInfo]
    options: PlanOptions
    wants_cpu_workers: bool = True
    safe_tier_bytes: int | None = None

    def __post_init__(self) -> None:
        layer_count = len(self.model.layers)
        if len(self.devices) > layer_count:
            raise RapidMoEError(f"The model's {layer_count} layers cannot occupy {len(self.devices)} devices.")
        if self.options.second_stage and not self.model.second_stage_bytes:
            raise RapidMoEError(
                f"--second-stage is {self.options.second_stage}, but this model has no second stage. "
                "`rapidmoe convert --second-stage` adds one to a bundle of the neuron recipe."
            )
        if self.options.draft == "mtp" and not self.model.mtp:
            raise RapidMoEError(
                "--draft mtp needs a head for multi-token prediction, and this model has none that RapidMoE can run. "
                "--draft ngram works with every model."
            )
        context = self.options.context
        if context is not None and context > self.model.max_positions:
            raise RapidMoEError(
                f"--context is {context}, but the model was made for at most {self.model.max_positions} tokens."
            )
        kv_tokens = self.options.kv_tokens
        if context is not None and kv_tokens is not None and kv_tokens < context:
            raise RapidMoEError(
                f"--kv-tokens is {kv_tokens}, but the KV pool must hold one whole sequence of --context {context}. "
                "Raise the first or lower the second."
            )

    @property
    def context_limit(self) -> int:
        """Returns the longest context that the model and `--kv-tokens` allow, however much memory there is."""
        if self.options.kv_tokens is None:
            return self.model.max_positions
        return min(self.model.max_positions, self.options.kv_tokens)

    @cached_property
    def required_host_tier(self) -> HostTier:
        """Returns the prefix cache's host tier as far as the options demand it. Spare memory may enlarge it."""
        options = self.options
        return size_host_tier(self.model, options.prefix_memory or 0, has_store=options.prefix_store is not None)

    @cached_property
    def fixed_host_bytes(self) -> int:
        """Returns the host memory that every plan takes: residuals, the embedding, processes and shared regions."""
        total = self.model.total_residual_bytes(self.model.layers) + self.required_host_tier.size_bytes
        if not embedding_is_in_head(self.model.tied_head, [device.name for device in self.devices]):
            total += self.model.embedding_bytes
        if self.model.has_mtp_loaded and len(self.devices) > 1:  # The last worker looks tokens up too.
            total += self.model.embedding_bytes
        for device in self.devices:
            total += self.model.mailbox_bytes
            total += _CUDA_PROCESS_BYTES if device.is_gpu else _PROCESS_BYTES
        return total

    def free_bytes_of(self, device: DeviceInfo) -> int:
        """Returns a device's free memory. Those that have none of their own divide what the host has left evenly."""
        if device.free_bytes is not None:
            return device.free_bytes
        left_bytes = max(self.topology.free_bytes - self.fixed_host_bytes, 0)
        return left_bytes // sum(other.uses_host_memory for other in self.devices)
