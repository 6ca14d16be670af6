"""A bundle's tensors, from the config alone (docs/bundle.md). The converter fills them, and the plan adds them up."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType as Kind

from rapidmoe.layers.config import GroupedQuery, ModelConfig
from rapidmoe.moe.recipes import SplitRecipe
from rapidmoe.store.bundle import EMBEDDING, HEAD, layer_file, residual_file
from rapidmoe.weights.blocks import Q8_0
from rapidmoe.weights.tensor_spec import TensorSpec

TensorSpecs = dict[str, TensorSpec]


def total_bytes(slots: Mapping[str, TensorSpec]) -> int:
    return sum(slot.size_bytes for slot in slots.values())


def bundle_slots(config: ModelConfig, recipe: SplitRecipe) -> dict[str, TensorSpecs]:
    """By file."""
    base = recipe.device_tensors(config.expert_shape)
    residual = recipe.host_tensors(config.expert_shape)
    files = {EMBEDDING: embedding_slots(config), HEAD: head_slots(config)}
    for layer in range(config.layers):
        files[layer_file(layer)] = layer_slots(config, layer) | (base if layer in config.moe_layers else {})
    return files | {residual_file(layer): residual for layer in config.moe_layers}


def embedding_slots(config: ModelConfig) -> TensorSpecs:
    return {"embedding": _matrix(config.vocab_size, config.hidden)}


def head_slots(config: ModelConfig) -> TensorSpecs:
    """A tied head has no matrix of its own."""
    output = {} if config.tied_head else {"output": _matrix(config.vocab_size, config.hidden)}
    return output | {"norm": _floats(config.hidden)}


def layer_slots(config: ModelConfig, layer: int) -> TensorSpecs:
    """All but the routed experts."""
    hidden = config.hidden
    slots = _attention_slots(config) | {"attention_norm": _floats(hidden), "mlp_norm": _floats(hidden)}
    if width := config.mlp_width(layer):
        slots |= {"mlp_gate_up": _matrix(2 * width, hidden), "mlp_down": _matrix(hidden, width)}
    if layer in config.moe_layers:
        slots |= {"router": _floats(config.experts, hidden), "router_bias": _floats(config.experts)}
        slots |= {"shared_gate": _floats(hidden)} if config.shared_gate else {}
    return slots


def _attention_slots(config: ModelConfig) -> TensorSpecs:
    shape, hidden, heads = config.attention, config.hidden, config.heads
    if isinstance(shape, GroupedQuery):
        rows = (heads + 2 * shape.kv_heads) * shape.head_dim
        slots = {"qkv": _matrix(rows, hidden), "attention_output": _matrix(hidden, heads * shape.head_dim)}
        slots |= {"qkv_bias": _floats(rows)} if shape.bias else {}
        return slots | ({"qk_norm": _floats(heads + shape.kv_heads, shape.head_dim)} if shape.qk_norm else {})
    queries = heads * (shape.nope_dim + shape.rope_dim)
    slots = {"query_norm": _floats(shape.q_rank), "query_up": _matrix(queries, shape.q_rank)} if shape.q_rank else {}
    return slots | {
        "qkv": _matrix((shape.q_rank or queries) + shape.cache_width, hidden),
        "latent_norm": _floats(shape.kv_rank),
        "key_up": _matrix(heads * shape.kv_rank, shape.nope_dim),
        "value_up": _matrix(heads * shape.value_dim, shape.kv_rank),
        "attention_output": _matrix(hidden, heads * shape.value_dim),
    }


def _matrix(outputs: int, inputs: int) -> TensorSpec:
    return TensorSpec(Q8_0, (outputs, inputs))


def _floats(*shape: int) -> TensorSpec:
    return TensorSpec(Kind.F32, shape)
