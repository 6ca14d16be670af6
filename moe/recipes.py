"""Defines the recipes, which say how an expert is divided between a device and the host (docs/internals/method.md).

Flags, manifests and messages hold a recipe's name. Code that depends on the recipe asks the object in `RECIPES`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Literal, NamedTuple

from rapidmoe.moe.biases import load_biases
from rapidmoe.moe.exact import ExactExperts
from rapidmoe.moe.experts import WHOLLY_RESIDENT, Residency, RoutedExperts, Rule, per_token
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.files import Part
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import (
    BASE_CODE,
    BLOCK_WEIGHTS,
    FIRST_STAGE_CODE,
    SECOND_STAGE_CODE,
    TAIL_BLOCK,
    BlockFormat,
    Code,
    Kinds,
    expert_bytes,
)
from rapidmoe.weights.tensor_spec import TensorSpec, floats

if TYPE_CHECKING:
    from rapidmoe.kernels.device import Base, Device

RecipeName = Literal["neuron", "paper"]  # A bundle has one of these.
ServedRecipe = Literal["neuron", "paper", "exact"]

_MOST_KEPT_NEURONS = 64


class ExpertSizes(NamedTuple):
    """Holds the memory that one layer's routed experts take."""

    base_bytes: int  # This is for one expert.
    residual_bytes: int  # This is for the first stage of one expert.
    second_stage_bytes: int  # This is for one expert too, or is 0 if the recipe has no second stage.
    common_bytes: int  # The device holds this much for the whole layer, however few of the bases it has.


class Scoring(NamedTuple):
    """Holds a layer's constants for `ExpertOps.score_vectors`."""

    noise: float = 0.0
    rough_gain: float = 1.0


class Recipe(ABC):
    """Describes one way to hold and compute routed experts.

    Attributes:
        max_stages: The most stages that a residual can have. It is 0 if there are no residuals.
        refines_neurons: The CPU refines parts of neurons, chosen by scores that need each routed expert's base.
        slice_alignment: When several CPU workers divide an expert, each slice starts at a multiple of this.
    """

    name: ServedRecipe
    max_stages: int
    refines_neurons: bool
    slice_alignment: int

    def __str__(self) -> str:
        return self.name

    @property
    def has_residuals(self) -> bool:
        """Tells whether the CPU refines from residuals, so that the model must be converted and `refine` matters."""
        return self.max_stages > 0

    @property
    def refines_whole_experts(self) -> bool:
        return self.has_residuals and not self.refines_neurons

    @abstractmethod
    def sizes(self, shape: ExpertShape, kinds: Kinds | None = None) -> ExpertSizes:
        """Returns one layer's sizes. `kinds` are the source's quant types, which matter only if it is not converted."""

    @abstractmethod
    def overlapping_fraction(self, refined_fraction: float) -> float:
        """Returns the fraction of the work on bases that neither waits for the CPU nor keeps the CPU waiting.

        The device does that work while the CPU refines. `refined_fraction` is `refine` divided by top-k.
        """

    def scoring(self, part: Part) -> Scoring:
        """Reads a layer's constants for scoring neurons. A recipe that scores none returns the defaults."""
        return Scoring()

    def load_experts(
        self,
        device: Device,
        part: Part,
        *,
        shape: ExpertShape,
        layer: int,
        stages: int,
        rule: Rule = per_token,
        cached: tuple[Base, Residency] | None = None,
    ) -> RoutedExperts:
        """Builds the forward pass of one layer's routed experts. `layer` counts MoE layers only.

        The CPU holds so many `stages` of their residuals. This loads every base from `part`, unless the expert cache
        holds the layer and gives its slots as `cached`.
        """
        base, residency = cached or (device.experts.load_base(part.experts["base"]), WHOLLY_RESIDENT)
        return self._build(
            device, part, shape=shape, layer=layer, stages=stages, base=base, residency=residency, rule=rule
        )

    @abstractmethod
    def _build(
        self,
        device: Device,
        part: Part,
        *,
        shape: ExpertShape,
        layer: int,
        stages: int,
        base: Base,
        residency: Residency,
        rule: Rule,
    ) -> RoutedExperts: ...


class ExactRecipe(Recipe):
    """Serves a GGUF's experts as they are: each is a base, and has no residual."""

    name = "exact"
    max_stages = 0
    refines_neurons = False
    slice_alignment = BLOCK_WEIGHTS

    def sizes(self, shape: ExpertShape, kinds: Kinds | None = None) -> ExpertSizes:
        assert kinds
        base_bytes = expert_bytes(BlockFormat(shape.width, shape.hidden, kinds))
        bias_bytes = sum(spec.size_bytes for spec in shape.bias_tensors().values())
        return ExpertSizes(base_bytes=base_bytes, residual_bytes=0, second_stage_bytes=0, common_bytes=bias_bytes)

    def overlapping_fraction(self, refined_fraction: float) -> float:
        return 0.0  # There is no refinement to overlap.

    def _build(
        self,
        device: Device,
        part: Part,
        *,
        shape: ExpertShape,
        layer: int,
        stages: int,
        base: Base,
        residency: Residency,
        rule: Rule,
    ) -> RoutedExperts:
        return ExactExperts(
            device=device,
            layer=layer,
            base=base,
            activation=shape.activation,
            biases=load_biases(device, part.arrays),
            residency=residency,
        )


class SplitRecipe(Recipe):
    """Describes a recipe whose converter splits each expert into a base and a residual, and stores them in a bundle.

    Attributes:
        quantized_weights_per_s: The speed of its quantizers on one middling core.
        scores_differ_by_layer: Its scores are in each layer's own units, so one threshold cannot serve all layers.
    """

    name: RecipeName
    quantized_weights_per_s: float
    scores_differ_by_layer: bool

    @abstractmethod
    def device_tensors(self, shape: ExpertShape) -> dict[str, TensorSpec]:
        """Returns the tensors that a layer's file holds for its routed experts (docs/internals/bundle.md)."""

    @abstractmethod
    def host_tensors(self, shape: ExpertShape, stage: int) -> dict[str, TensorSpec]:
        """Returns the tensors of the file that holds one stage of a layer's residuals. The first stage is 1."""

    def check_shape(self, shape: ExpertShape) -> None:
        """Refuses experts that cannot be converted. Rotations and codes need whole blocks of 64."""
        if shape.hidden % TAIL_BLOCK:
            raise RapidMoEError(
                f"The {self.name} recipe cannot convert this model: its hidden size, {shape.hidden}, is not a multiple "
                f"of {TAIL_BLOCK}. A GGUF of it can be served as it is."
            )

    def conversion_products(self, shape: ExpertShape, tokens: int) -> int:
        """Returns the multiply-adds that converting a layer takes, beyond those of running it on `tokens` tokens."""
        return 0

    def sizes(self, shape: ExpertShape, kinds: Kinds | None = None) -> ExpertSizes:
        """Adds up the sizes of the recipe's tensors, whose names begin with what they belong to. `kinds` is unused."""
        self.check_shape(shape)
        on_device = self.device_tensors(shape)
        second_stage = self.host_tensors(shape, stage=2) if self.max_stages > 1 else {}

        def size_bytes(tensors: dict[str, TensorSpec], prefix: str) -> int:
            return sum(spec.size_bytes for name, spec in tensors.items() if name.startswith(prefix))

        return ExpertSizes(
            base_bytes=size_bytes(on_device, "base.") // shape.count,
            residual_bytes=size_bytes(self.host_tensors(shape, stage=1), "residual.") // shape.count,
            second_stage_bytes=size_bytes(second_stage, "residual.") // shape.count,
            common_bytes=size_bytes(on_device, "experts."),
        )


class NeuronRecipe(SplitRecipe):
    """Codes each neuron's three vectors in a rotated space, and refines the vectors that matter."""

    name = "neuron"
    max_stages = 2
    refines_neurons = True
    slice_alignment = 32
    quantized_weights_per_s = 15e6
    scores_differ_by_layer = True

    def kept_count(self, shape: ExpertShape) -> int:
        """Returns how many of a layer's neurons stay unquantized: 64, or one in 16 if that is fewer."""
        return min(_MOST_KEPT_NEURONS, -(-shape.count * shape.width // 16))

    def device_tensors(self, shape: ExpertShape) -> dict[str, TensorSpec]:
        kept = self.kept_count(shape)
        tensors = self._coded_tensors("base", shape, BASE_CODE) | {
            "experts.visits": floats(shape.count),
            "experts.signs": floats(shape.hidden),
            "experts.rough_gain": floats(1),
            "experts.noise": floats(1),
            "experts.kept_owners": TensorSpec(Kind.I32, (kept,)),
            "experts.kept_vectors": floats(kept, 3, shape.hidden),
        }
        if shape.biased:
            tensors["experts.kept_biases"] = floats(kept, 2)
        return tensors | shape.bias_tensors()

    def host_tensors(self, shape: ExpertShape, stage: int) -> dict[str, TensorSpec]:
        return self._coded_tensors("residual", shape, FIRST_STAGE_CODE if stage == 1 else SECOND_STAGE_CODE)

    def conversion_products(self, shape: ExpertShape, tokens: int) -> int:
        """Counts the work of GPTQ-style error feedback: the inputs' covariance, its factors, and the feedback."""
        covariance = shape.hidden**2 * tokens
        factorizations = 4 * shape.hidden**3
        error_feedback = shape.weights * 2 // 3 * shape.hidden  # Only gate and up get it.
        return covariance + factorizations + error_feedback

    def overlapping_fraction(self, refined_fraction: float) -> float:
        """Counts the down projection, which is one matrix of three, for the neurons that stay rough."""
        return (1 - refined_fraction) / 3

    def scoring(self, part: Part) -> Scoring:
        return Scoring(
            noise=float(part.arrays["experts.noise"][0]), rough_gain=float(part.arrays["experts.rough_gain"][0])
        )

    def _build(
        self,
        device: Device,
        part: Part,
        *,
        shape: ExpertShape,
        layer: int,
        stages: int,
        base: Base,
        residency: Residency,
        rule: Rule,
    ) -> RoutedExperts:
        scoring = self.scoring(part)
        return NeuronExperts(
            device=device,
            layer=layer,
            base=base,
            stages=stages,
            rough_gain=scoring.rough_gain,
            vector_gain=math.cbrt(scoring.rough_gain),
            noise=scoring.noise,
            signs=device.load_array(part.arrays["experts.signs"]),
            kept_owners=device.load_array(part.arrays["experts.kept_owners"]),
            kept_vectors=device.load_array(part.arrays["experts.kept_vectors"]),
            kept_biases=device.load_array(part.arrays["experts.kept_biases"]) if shape.biased else None,
            rule=rule,
            activation=shape.activation,
            biases=load_biases(device, part.arrays),
            residency=residency,
        )

    def _coded_tensors(self, prefix: str, shape: ExpertShape, code: Code) -> dict[str, TensorSpec]:
        """Returns the codebook, codes and scales of a layer's bases or residuals, under names that begin with `prefix`.

        Each neuron has three vectors of the hidden size, with one scale each. So down is stored transposed.
        """
        code_bytes = code.vector_bytes(shape.hidden)
        return {
            f"{prefix}.codebook": TensorSpec(Kind.I8, (code.entries, code.dims)),
            f"{prefix}.gate_up": TensorSpec(Kind.I8, (shape.count, shape.width, 2, code_bytes)),
            f"{prefix}.gate_up_scales": floats(shape.count, shape.width, 2),
            f"{prefix}.down": TensorSpec(Kind.I8, (shape.count, shape.width, code_bytes)),
            f"{prefix}.down_scales": floats(shape.count, shape.width),
        }


class PaperRecipe(SplitRecipe):
    """Stores experts in GGUF's block types, and refines the critical experts whole."""

    name = "paper"
    max_stages = 1
    refines_neurons = False
    slice_alignment = BLOCK_WEIGHTS
    quantized_weights_per_s = 4.5e6
    scores_differ_by_layer = False

    def device_tensors(self, shape: ExpertShape) -> dict[str, TensorSpec]:
        bases = block_tensors("base", shape, gate_up=Kind.IQ1_M, down=Kind.IQ1_M)
        return bases | {"experts.visits": floats(shape.count)} | shape.bias_tensors()

    def host_tensors(self, shape: ExpertShape, stage: int) -> dict[str, TensorSpec]:
        residuals = block_tensors("residual", shape, gate_up=Kind.Q2_K, down=Kind.Q4_K)
        return residuals | {"importance": floats(shape.count, shape.hidden)}

    def overlapping_fraction(self, refined_fraction: float) -> float:
        return 1 - 2 / 3 * refined_fraction  # This is everything but the critical experts' gate and up.

    def _build(
        self,
        device: Device,
        part: Part,
        *,
        shape: ExpertShape,
        layer: int,
        stages: int,
        base: Base,
        residency: Residency,
        rule: Rule,
    ) -> RoutedExperts:
        return PaperExperts(
            device=device,
            layer=layer,
            base=base,
            rule=rule,
            activation=shape.activation,
            biases=load_biases(device, part.arrays),
            residency=residency,
        )


def block_tensors(prefix: str, shape: ExpertShape, gate_up: Kind, down: Kind) -> dict[str, TensorSpec]:
    """Returns the three matrices of a layer's bases or residuals, under names that begin with `prefix`."""
    # Rows are made of whole blocks.
    padded_width = shape.width + -shape.width % BLOCK_WEIGHTS
    padded_hidden = shape.hidden + -shape.hidden % BLOCK_WEIGHTS
    return {
        f"{prefix}.gate": TensorSpec(gate_up, (shape.count, shape.width, padded_hidden)),
        f"{prefix}.up": TensorSpec(gate_up, (shape.count, shape.width, padded_hidden)),
        f"{prefix}.down": TensorSpec(down, (shape.count, shape.hidden, padded_width)),
    }


NEURON = NeuronRecipe()
PAPER = PaperRecipe()
EXACT = ExactRecipe()

SPLIT_RECIPES: dict[RecipeName, SplitRecipe] = {recipe.name: recipe for recipe in (NEURON, PAPER)}
RECIPES: dict[ServedRecipe, Recipe] = {recipe.name: recipe for recipe in (NEURON, PAPER, EXACT)}
