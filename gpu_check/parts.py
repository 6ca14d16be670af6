"""The steps of each part. Every step is a process of its own, so that a fault of the GPU ends only that one."""

from dataclasses import dataclass, replace

from environment import MODEL, Environment
from steps import Step

_BENCHMARKED = {"bench-deepseek": "DeepSeek-V3", "bench-qwen": "Qwen3-235B"}
PARTS = ["serving", *_BENCHMARKED, "tests"]


@dataclass(frozen=True)
class Options:
    recipe: str
    small: bool

    @property
    def arguments(self) -> list[str]:
        return ["--recipe", self.recipe, "--size", "small" if self.small else "full"]


def steps_of(part: str, environment: Environment, options: Options) -> list[Step]:
    if part == "serving":
        return _serving(environment, options)
    if part == "tests":
        return _tests(environment, options)
    return _benchmarks(_BENCHMARKED[part], environment, options)


def _serving(environment: Environment, options: Options) -> list[Step]:
    def step(title: str, task: str) -> Step:
        command = environment.script("serving.py", task, environment.folder / MODEL, *options.arguments)
        return Step(title, command, environment.gpu_variables())

    return [
        Step("rapidmoe doctor", [environment.commands / "rapidmoe", "doctor"], environment.gpu_variables()),
        replace(step("convert a random model", "convert"), fallback=step("convert it on the CPU", "convert-on-cpu")),
        _or_eagerly(step("one worker", "one-worker")),
        _or_eagerly(step("two workers on one card", "two-workers")),
        _or_eagerly(step("a quarter of the bases cached", "quarter-cached")),
    ]


def _benchmarks(model: str, environment: Environment, options: Options) -> list[Step]:
    def step(title: str, subject: str) -> Step:
        command = environment.script("benchmark.py", subject, model, *options.arguments)
        return Step(title, command, environment.gpu_variables())

    return [
        _or_eagerly(step("kernels and the hand-off", "experts")),
        _or_eagerly(step("a whole layer", "layer")),
        step("the CPU refiner", "refiner"),
    ]


def _tests(environment: Environment, options: Options) -> list[Step]:
    markers = "cuda and not sweep" if options.small else "cuda"
    return [Step("the GPU tests", environment.script("run_tests.py", markers), environment.variables())]


def _or_eagerly(step: Step) -> Step:
    """The self-test cannot foresee every way in which graphs may fail."""
    eager = Step(f"{step.title}, eagerly", step.command, {**step.variables, "RAPIDMOE_EAGER": "1"})
    return replace(step, fallback=eager)
