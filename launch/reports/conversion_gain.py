"""Estimates what converting a GGUF would gain and cost, against serving it as it is."""

from dataclasses import replace

from msgspec import Struct

from rapidmoe.convert import cost
from rapidmoe.coordinator.planner.make_plan import make_plan
from rapidmoe.coordinator.planner.speed import estimate_speed
from rapidmoe.launch.model.sources import DEFAULT_RECIPE, convert_command, has_cached_bundle
from rapidmoe.launch.planning import Hardware, converted_spec, plan_inputs
from rapidmoe.moe.profile import first_refine
from rapidmoe.protocols.plan import Plan, gib
from rapidmoe.protocols.printing import printable, two_digits
from rapidmoe.protocols.topology import Topology
from rapidmoe.store.model_store import ModelSpec

# The estimates are too rough for a smaller gain in decode to be worth a conversion and its loss of quality.
_MIN_SPEEDUP = 1.25


class ServingEstimate(Struct, frozen=True, kw_only=True):
    """Holds a plan's tokens a second in each phase, and the host memory that it takes."""

    decode: float
    prefill: float
    host_bytes: int


class ConversionGain(Struct, frozen=True, kw_only=True):
    """Compares a GGUF as it is with its bundle at an R of `refine`, on the same hardware and with the same context."""

    as_it_is: ServingEstimate
    converted: ServingEstimate
    refine: float
    conversion_s: float
    conversion_bytes: int
    command: str

    def as_line(self) -> str:
        before = self.as_it_is
        after = self.converted
        return (
            f"By the plan's estimates, converting this GGUF would raise decode from {two_digits(before.decode)} to "
            f"{two_digits(after.decode)} tokens a second at R = {self.refine:g} (prefill: {two_digits(before.prefill)} "
            f"to {two_digits(after.prefill)}; host memory: {gib(before.host_bytes)} to {gib(after.host_bytes)}). "
            f"It would cost some quality, about {cost.duration(self.conversion_s)} and "
            f"{self.conversion_bytes / 1e9:.1f} GB of disk. To convert: {self.command}"
        )


def find_conversion_gain(
    model: str, spec: ModelSpec, plan: Plan, *, hardware: Hardware, host: Topology, refine: float | None
) -> ConversionGain | None:
    """Returns the comparison for a GGUF that `plan` serves as it is, if a bundle would fit and be clearly faster.

    `model` is its name as the user gave it. A `refine` of None means the default of a new bundle.
    """
    if spec.recipe.has_residuals or plan.shortages or has_cached_bundle(model):
        return None
    bundle_spec = converted_spec(spec)
    if bundle_spec is None:
        return None
    inputs = plan_inputs(bundle_spec, replace(hardware, context=plan.context), host)
    bundle_plan = make_plan(inputs)
    if bundle_plan.shortages:
        return None
    bundle_refine = first_refine(spec.config.top_k) if refine is None else refine

    def estimate(of_spec: ModelSpec, of_plan: Plan) -> ServingEstimate:
        decode, prefill = (
            estimate_speed(of_spec, of_plan, host=host, devices=inputs.devices, refine=bundle_refine, rows=rows)
            for rows in (1, of_plan.step_rows)
        )
        return ServingEstimate(decode=decode.tokens_per_s, prefill=prefill.tokens_per_s, host_bytes=of_plan.host_bytes)

    as_it_is = estimate(spec, plan)
    converted = estimate(bundle_spec, bundle_plan)
    if converted.decode < _MIN_SPEEDUP * as_it_is.decode:
        return None
    cores = sum(len(node.cpus) for node in host.nodes)
    return ConversionGain(
        as_it_is=as_it_is,
        converted=converted,
        refine=bundle_refine,
        conversion_s=cost.conversion_seconds(spec.config, DEFAULT_RECIPE, cores),
        conversion_bytes=cost.conversion_bytes(bundle_spec.config, DEFAULT_RECIPE, bundle_spec.recipe.max_stages),
        command=printable(convert_command(model, DEFAULT_RECIPE)),
    )
