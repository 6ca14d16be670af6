"""Sets the shapes, counts and cores of the benchmarks."""

from dataclasses import dataclass

from rapidmoe.kernels.cuda.bandwidth import COPY_BYTES
from rapidmoe.launch.hardware.topology import discover_nodes
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.protocols.plan import CHUNK_ROWS, STEP_ROWS, CpuAffinity
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

from support import published, tiny
from support.synthetic import config_of

HAND_OFF_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes of one run of the benchmarks: the real ones, or small ones for a simulated GPU."""

    models: dict[str, ModelConfig]  # Each has one MoE layer.
    tokens: int  # One timing covers this many, each with its own experts, so that no cache holds their weights.
    repeats: int
    uncached_bytes: int  # A kernel is timed on as many copies of its weights as make up this much.
    decode_context: int  # Each decoding sequence has this many tokens in its KV cache.
    decode_rows: tuple[int, ...]  # A decode step is timed at each of these batch sizes.
    prefill_contexts: tuple[int, ...]  # A prefill step is timed after each of these numbers of tokens.
    prefill_rows: int
    chunk_rows: int  # A step of streamed prefill has this many rows.
    kinds: tuple[Kind, ...]  # The products of these quant types are timed.


def _one_layer(settings: dict[str, object]) -> ModelConfig:
    """Returns the config of a model with these config.json settings, cut down to a single MoE layer."""
    config: ModelConfig = config_of(settings, num_hidden_layers=1, first_k_dense_replace=0)
    return config


_FEW_NEURONS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIZES = {
    "full": Sizes(
        models={"DeepSeek-V3": _one_layer(published.DEEPSEEK_V3), "Qwen3-235B": _one_layer(published.QWEN3_235B)},
        tokens=32,
        repeats=10,
        uncached_bytes=COPY_BYTES,
        decode_context=8192,
        decode_rows=(1, 16),
        prefill_contexts=(0, 8192, 32768),
        prefill_rows=STEP_ROWS,
        chunk_rows=CHUNK_ROWS,
        kinds=tuple(QUANT_TYPES),
    ),
    "small": Sizes(
        models={
            "DeepSeek-V3": _one_layer(tiny.MODELS["deepseek_v3"] | _FEW_NEURONS | {"n_routed_experts": 12}),
            "Qwen3-235B": _one_layer(tiny.MODELS["qwen3"] | _FEW_NEURONS),
        },
        tokens=2,
        repeats=1,
        uncached_bytes=1,
        decode_context=32,
        decode_rows=(1, 9),
        prefill_contexts=(0, 32),
        prefill_rows=10,
        chunk_rows=12,
        kinds=(Kind.F16, Kind.NVFP4),
    ),
}


def refiner_cores() -> CpuAffinity:
    """Returns the first node's cores but one, which is left to the thread that drives the GPU."""
    node = next(node for node in discover_nodes() if node.cpus)
    return CpuAffinity(node=node.id, cpus=node.cpus[1:] or node.cpus, own_cores=len(node.cpus) > 1)
