"""Small models whose heads for multi-token prediction are whole, so that they can be run."""

import re

import torch

from support import tiny
from support.families import publisher_of


def write_with_head(folder, name, edit=None):
    config = tiny.MODELS[name]
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(1)

    def complete(tensors):
        shapes = {key.replace("enorm", "shared_head.norm"): (hidden,) for key in tensors if ".enorm." in key}
        if any(key.startswith("mtp.") for key in tensors):
            shapes |= _head_beside_the_model(tensors, config)
        for key, shape in shapes.items():
            tensors[key] = publisher_of(config).random_tensor(key, shape, config, generator)
        if edit:
            edit(tensors)

    return tiny.write_checkpoint(folder, model=name, edit=complete)


def _head_beside_the_model(tensors, config):
    """Qwen's head has a prefix of its own. Its layer is like the model's layers with full attention."""
    hidden, streams = config["hidden_size"], config.get("hc_count", 1)
    layer = next(match[1] for key in tensors if (match := re.match(r"(model.*layers\.\d+)\.self_attn", key)))
    shapes = {"mtp.pre_fc_norm_embedding.weight": (hidden,), "mtp.pre_fc_norm_hidden.weight": (streams * hidden,)}
    for key, tensor in tensors.items():
        if key.startswith(f"{layer}.") and ".ple." not in key:
            shapes[key.replace(layer, "mtp.layers.0")] = tensor.shape
        elif match := re.fullmatch(r"model(?:\.language_model)?\.((?:norm|hyper_connection_mixer)\..*)", key):
            shapes[f"mtp.{match[1]}"] = tensor.shape
    return shapes
