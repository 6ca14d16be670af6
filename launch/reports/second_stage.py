"""Says how much of the residuals' second stage a plan loads."""

from collections.abc import Sequence

from msgspec import Struct

from rapidmoe.protocols.plan import Plan, gib
from rapidmoe.store.model_store import ModelSpec


class SecondStage(Struct, frozen=True, kw_only=True):
    """Describes the second stage under a recipe that can have one. Its fields are those of `rapidmoe plan --json`."""

    stored: bool  # The bundle has it, or a conversion would write it.
    layers: Sequence[int]  # It is loaded for these.
    moe_layers: int
    layer_bytes: int  # The host holds this much for each layer.
    max_refine: int

    def as_line(self) -> str:
        if not self.stored:
            return "The bundle has no second stage. For better quality, add it with `rapidmoe convert --second-stage`."
        loaded = len(self.layers)
        text = (
            f"The second stage is loaded for {loaded} of {self.moe_layers} layers, so R goes up to {self.max_refine}."
        )
        if loaded < self.moe_layers:
            text += f" Each further layer would take {gib(self.layer_bytes)} on the host."
        return text


def describe_second_stage(spec: ModelSpec, plan: Plan) -> SecondStage:
    config = spec.config
    return SecondStage(
        stored=bool(spec.second_stage_layers),
        layers=plan.second_stage_layers,
        moe_layers=len(config.moe_layers),
        layer_bytes=config.num_experts * spec.expert_sizes()[0].second_stage_bytes,
        max_refine=spec._replace(second_stage_layers=plan.second_stage_layers).max_refine,
    )
