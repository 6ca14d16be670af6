"""Implements manifold-constrained hyper-connections (mHC) between several residual streams.

Before each block, a projection of all the streams gives three sets of weights for the token. The first sums the streams
into the block's input, and the second says how much of its output each stream gets. The third mixes the streams with
each other. Sinkhorn's iteration makes its rows and columns sum to 1, so that the streams neither grow nor fade.
"""

import math
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.kernels.streams import BlockInput, HyperWeights
from rapidmoe.layers.common.spec import KernelUse, LayerSource, LazyTensors, TensorSpecs, require
from rapidmoe.layers.common.streams import HEAD_BRANCH, MLP_BRANCH, Branch, Loaded, ResidualStreams
from rapidmoe.protocols.keys import Positive
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device

_MAX_SINKHORN_ROUNDS = 1000  # Published models have 20. A stranger's config must not be able to stall a kernel.


class HyperConnections(ResidualStreams, frozen=True, kw_only=True, tag="mhc"):
    """Declares and applies the hyper-connection of each branch, and the norm that follows it.

    The projections stay in float32, as their publishers compute them.
    """

    sinkhorn_rounds: int
    eps: Positive  # It is added to the weights for reading, and to each sum that Sinkhorn's iteration divides by.
    averaging_head: bool = False  # The head reads the mean of the streams, and has no projection.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            1 <= self.sinkhorn_rounds <= _MAX_SINKHORN_ROUNDS,
            f"it has {self.sinkhorn_rounds} Sinkhorn rounds, and not 1 to {_MAX_SINKHORN_ROUNDS}",
        )

    def block_input(self, owner: Loaded, branch: Branch, hidden: "Tensor") -> BlockInput:
        ops = owner.ops
        streams = self.by_stream(hidden)
        norm = owner.tensors[f"{branch.prefix}norm"]
        if self._averages(branch):
            return BlockInput(ops.rms_norm(ops.average_streams(streams), norm, owner.config.norm_eps))
        weights = HyperWeights(
            projection=owner.tensors[f"{branch.prefix}hc_fn"],
            scales=owner.tensors[f"{branch.prefix}hc_scale"],
            bias=owner.tensors[f"{branch.prefix}hc_base"],
            norm=norm,
            norm_eps=owner.config.norm_eps,
            eps=self.eps,
            sinkhorn_rounds=self.sinkhorn_rounds,
        )
        return ops.hyper_connect(streams, weights)

    def tensors(self, branch: Branch, hidden_size: int) -> TensorSpecs:
        shapes = self._shapes(branch, hidden_size)
        tensors = {f"{branch.prefix}hc_{part}": floats(*shape) for part, shape in shapes.items()}
        return tensors | {f"{branch.prefix}norm": floats(hidden_size)}

    def read(self, source: LayerSource, branch: Branch, hidden_size: int) -> LazyTensors:
        tensors = {
            f"{branch.prefix}hc_{part}": source.tensor(f"{branch.streams_role}_{part}", *shape)
            for part, shape in self._shapes(branch, hidden_size).items()
        }
        return tensors | {f"{branch.prefix}norm": source.tensor(branch.norm_role, hidden_size)}

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the streams before the layer, between its blocks, and after it."""
        return 3 * self.streams * hidden_size

    def multiply_adds(self, hidden_size: int) -> int:
        """Counts the projection. Applying the weights takes as much work again, for each of them over one stream."""
        projection = math.prod(self._shapes(MLP_BRANCH, hidden_size)["fn"])
        return projection + projection // self.streams

    @classmethod
    def samples(cls) -> list[Self]:
        return [cls(streams=4, sinkhorn_rounds=20, eps=1e-6)]

    def kernel_uses(self, hidden_size: int) -> list[KernelUse]:
        """Lists what a block and the head call, with random weights."""

        def connect(branch: Branch, device: "Device", batch: "Batch", state: None, streams: "Tensor") -> object:
            read = device.dense.hyper_connect(streams, self._random_weights(device, branch, hidden_size))
            if read.write_weights is None:
                return read.x
            return *read, device.dense.write_streams(streams, read.x, read.write_weights, mix=read.mix, scale=1.0)

        def average(device: "Device", batch: "Batch", state: None, streams: "Tensor") -> "Tensor":
            return device.dense.average_streams(streams)

        shapes: list[tuple[int, ...]] = [(self.streams, hidden_size)]
        block = KernelUse(name="hyper_connect and write_streams", row_shapes=shapes, call=partial(connect, MLP_BRANCH))
        if self.averaging_head:
            return [block, KernelUse(name="average_streams", row_shapes=shapes, call=average)]
        return [block, KernelUse(name="hyper_connect", row_shapes=shapes, call=partial(connect, HEAD_BRANCH))]

    def _averages(self, branch: Branch) -> bool:
        return self.averaging_head and not branch.writes

    def _shapes(self, branch: Branch, hidden_size: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of a branch's projection, bias and scales, by the last parts of their roles."""
        if self._averages(branch):
            return {}
        group_sizes = [self.streams, self.streams, self.streams**2] if branch.writes else [self.streams]
        logits = sum(group_sizes)
        return {"fn": (logits, self.streams * hidden_size), "base": (logits,), "scale": (len(group_sizes),)}

    def _random_weights(self, device: "Device", branch: Branch, hidden_size: int) -> HyperWeights:
        """Returns the same weights at every call. They give logits of a variance near 1."""
        random = np.random.default_rng(0)
        shapes = self._shapes(branch, hidden_size)

        def normal(shape: tuple[int, ...], deviation: float = 1.0) -> "Tensor":
            return device.load_array(random.standard_normal(shape, np.float32) * np.float32(deviation))

        return HyperWeights(
            projection=normal(shapes["fn"], deviation=(self.streams * hidden_size) ** -0.5),
            scales=normal(shapes["scale"]),
            bias=normal(shapes["base"]),
            norm=normal((hidden_size,)),
            norm_eps=1e-6,
            eps=self.eps,
            sinkhorn_rounds=self.sinkhorn_rounds,
        )
