"""Finds the code that converts a layer under each recipe. It needs torch, so it is not part of the `Recipe` itself."""

from collections.abc import Callable, Sequence

from rapidmoe.convert import neuron, paper
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.moe.recipes import NEURON, PAPER, SplitRecipe
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.weights.files import Appenders

# A splitter takes the host, the experts' shape, the layer's index in the model, what was observed there, and the open
# files: the layer's own, and then one for each stage of its residuals. It writes the recipe's tensors, one expert at a
# time, and returns the layer's row of `Profile.scores`.
LayerSplitter = Callable[[Host, ExpertShape, int, ObservedExperts, Sequence[Appenders]], list[float]]

LAYER_SPLITTERS: dict[SplitRecipe, LayerSplitter] = {NEURON: neuron.split_layer, PAPER: paper.split_layer}
