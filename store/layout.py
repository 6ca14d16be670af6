"""Says which tensors each file of a bundle holds (docs/internals/bundle.md), from the config and the recipe alone."""

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import TensorSpecs
from rapidmoe.moe.recipes import SplitRecipe

EMBEDDING = "embedding.gguf"
HEAD = "head.gguf"


def layer_file(layer: int) -> str:
    return f"layer-{layer:03}.gguf"


def residual_file(layer: int) -> str:
    return f"residual-{layer:03}.gguf"


def bundle_tensors(config: ModelConfig, recipe: SplitRecipe) -> dict[str, TensorSpecs]:
    """Returns the tensors of each GGUF file, by the file's name."""
    recipe.check_shape(config.expert_shape)
    files = {EMBEDDING: config.embedding_tensors(), HEAD: config.head_tensors()}
    for layer in range(config.num_layers):
        files[layer_file(layer)] = config.layer_tensors(layer)
    for layer in config.moe_layers:
        files[layer_file(layer)] |= recipe.device_tensors(config.expert_shape)
        files[residual_file(layer)] = recipe.host_tensors(config.expert_shape)
    return files
