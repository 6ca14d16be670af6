"""Implements the input of a head for multi-token prediction (MTP; DeepSeek-AI, 2024)."""

from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.layers.common.spec import Carried, Injection, LayerSource, LazyTensors, TensorSpecs, matrix
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats
from rapidmoe.weights.tensors import Floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.layers.common.decoder import Layer

# This carried value is [T, streams, 2, H]: for each stream, the next token's embedding and then the model's state.
MTP_INPUT = "mtp_input"


class MtpInput(Injection, frozen=True, kw_only=True, tag="mtp_input"):
    """Normalizes an embedding and a hidden state, and projects the two together, for each residual stream."""

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        halves = carried[MTP_INPUT].view(len(x), 2 * self.streams, -1)
        normed = layer.ops.rms_norm(halves, layer.tensors["mtp_norm"], layer.config.norm_eps)
        return layer.ops.linear(normed.view(len(x) * self.streams, -1), layer.matrices["mtp_projection"]).view(x.shape)

    def tensors(self, hidden_size: int) -> TensorSpecs:
        return {
            "mtp_norm": floats(2 * self.streams, hidden_size),
            "mtp_projection": matrix(hidden_size, 2 * hidden_size),
        }

    def carried_widths(self) -> dict[str, int]:
        return {MTP_INPUT: 2 * self.channels}

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the inputs' norms and their projection."""
        return 3 * self.channels

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the norms and the projection, which a checkpoint may have as one matrix for each input."""
        embedding_norm = source.tensor("nextn.enorm", hidden_size)
        stream_norms = source.tensor("nextn.hnorm", self.channels)

        def interleave_norms() -> Floats:
            return np.stack(
                np.broadcast_arrays(embedding_norm.read(), stream_norms.read().reshape(self.streams, -1)), 1
            )

        if source.has("nextn.e_proj"):
            halves = [source.tensor(f"nextn.{part}_proj", hidden_size, hidden_size) for part in "eh"]
            projection = LazyTensor((lambda: np.hstack([half.read().reshape(hidden_size, -1) for half in halves]),))
        else:
            projection = source.tensor("nextn.eh_proj", hidden_size, 2 * hidden_size)
        return {"mtp_norm": LazyTensor((interleave_norms,)), "mtp_projection": projection}

    @classmethod
    def sample(cls, streams: int, hidden_size: int) -> Self:
        return cls(streams=streams, channels=streams * hidden_size)
