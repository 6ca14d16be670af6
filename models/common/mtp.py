"""Describes a model's head for multi-token prediction (MTP) as a model of one layer, and finds its tensors."""

from msgspec import structs

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.spec import Paged
from rapidmoe.layers.gated_residual import GatedResidual
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.layers.mtp import MtpInput
from rapidmoe.layers.single_stream import SingleStream
from rapidmoe.models.common.family import TensorNames

# In a checkpoint, these names follow the prefix of the head's layer or of the head itself.
CHECKPOINT_NAMES: TensorNames = {
    "nextn.enorm": ["enorm", "pre_fc_norm_embedding"],
    "nextn.hnorm": ["hnorm", "pre_fc_norm_hidden"],
    "nextn.eh_proj": ["eh_proj", "fc"],
    "nextn.e_proj": ["fc_embedding"],
    "nextn.h_proj": ["fc_hidden"],
    "output_norm": ["shared_head.norm", "norm"],
}
GGUF_NAMES: TensorNames = {
    "output_norm": ["nextn.shared_head_norm"],
    **{f"output_hc_{part}": [f"nextn.hc_head_{part}"] for part in ("norm", "down", "up")},
}


def mtp_config(config: ModelConfig) -> ModelConfig | None:
    """Returns the config of the MTP head that a model would have, or None if no layer of its has a KV cache.

    The head is one more layer, like the last that has a KV cache and the last that has experts. It runs any indexer
    itself. It has the model's residual streams if those are gated, and otherwise one. Its output matrix is the model's.
    """
    attentions = [layer.attention for layer in config.decoder_layers]
    paged = [block for block in attentions if any(isinstance(spec, Paged) for spec in block.state().values())]
    if not paged:
        return None
    attention = paged[-1]
    if isinstance(attention, LatentAttention):
        attention = structs.replace(attention, reuses_selection=False)
    residual = config.residual if isinstance(config.residual, GatedResidual) else SingleStream()
    layer = LayerConfig(
        injection=MtpInput(streams=residual.streams, channels=residual.streams * config.hidden_size),
        attention=attention,
        feed_forward=config.moe_blocks[config.moe_layers[-1]],
    )
    return structs.replace(config, decoder_layers=(layer,), residual=residual, tied_head=True, narrow_matrices=())
