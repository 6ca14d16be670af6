"""Lists the steps of each part. Every step is a process of its own, so a fault of the GPU ends only that one."""

from dataclasses import dataclass, replace

from environment import MODEL, Environment
from steps import Step

_BENCHMARK_MODELS = {"bench-deepseek": "DeepSeek-V3", "bench-qwen": "Qwen3-235B"}
PARTS = ["serving", *_BENCHMARK_MODELS, "bench-types", "tests"]


@dataclass(frozen=True)
class Options:
    """Holds the choices that are passed on to the scripts."""

    recipe: str
    small: bool

    @property
    def arguments(self) -> list[str]:
        return ["--recipe", self.recipe, "--size", "small" if self.small else "full"]


def steps_of(part: str, environment: Environment, options: Options) -> list[Step]:
    """Returns the commands that make up one of the `PARTS`, in the order in which they run."""
    if part == "serving":
        return _serving(environment, options)
    if part == "tests":
        return _tests(environment, options)
    if part == "bench-types":
        return [_with_eager_fallback(_benchmark("every quant type", "types", "DeepSeek-V3", environment, options))]
    return _benchmarks(_BENCHMARK_MODELS[part], environment, options)


def _serving(environment: Environment, options: Options) -> list[Step]:
    def step(title: str, task: str) -> Step:
        command = environment.script("serving.py", task, environment.folder / MODEL, *options.arguments)
        return Step(title, command, environment.gpu_variables())

    return [
        Step("rapidmoe doctor", [environment.bin_folder / "rapidmoe", "doctor"], environment.gpu_variables()),
        replace(step("convert a random model", "convert"), fallback=step("convert it on the CPU", "convert-on-cpu")),
        _with_eager_fallback(step("one worker", "one-worker")),
        _with_eager_fallback(step("two workers on one card", "two-workers")),
        _with_eager_fallback(step("a quarter of the bases cached", "quarter-cached")),
    ]


def _benchmarks(model: str, environment: Environment, options: Options) -> list[Step]:
    def step(title: str, subject: str) -> Step:
        return _benchmark(title, subject, model, environment, options)

    return [
        _with_eager_fallback(step("kernels and the hand-off", "experts")),
        _with_eager_fallback(step("a whole layer", "layer")),
        step("the CPU refiner", "refiner"),
    ]


def _benchmark(title: str, subject: str, model: str, environment: Environment, options: Options) -> Step:
    command = environment.script("benchmark.py", subject, model, *options.arguments)
    return Step(title, command, environment.gpu_variables())


def _tests(environment: Environment, options: Options) -> list[Step]:
    markers = "cuda and not sweep" if options.small else "cuda"
    return [Step("the GPU tests", environment.script("run_tests.py", markers), environment.variables())]


def _with_eager_fallback(step: Step) -> Step:
    """Returns the step with a fallback that repeats it without CUDA graphs, whose faults the self-test may miss."""
    eager = Step(f"{step.title}, eagerly", step.command, {**step.variables, "RAPIDMOE_EAGER": "1"})
    return replace(step, fallback=eager)
