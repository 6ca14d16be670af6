"""Runs the steps of a launch: resolve the model, plan, fetch or convert, and start.

`Server` runs them, and then watches the processes.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch.hardware.core_claims import claiming_cores
from rapidmoe.launch.hardware.preflight import check_gpus
from rapidmoe.launch.hardware.survey import HostSurvey, survey_host
from rapidmoe.launch.model.fetch import fetch_or_convert
from rapidmoe.launch.model.resolve import PendingModel, resolve_model
from rapidmoe.launch.model.sources import RecipeChoice, default_model
from rapidmoe.launch.model.template_file import read_chat_template
from rapidmoe.launch.planning import Hardware, launchable_plan
from rapidmoe.launch.prefix_store import check_model_unchanged, checked_store_folder, prepare_store
from rapidmoe.launch.reports.conversion_gain import find_conversion_gain
from rapidmoe.launch.reports.launch_report import log_plan
from rapidmoe.launch.reports.second_stage import describe_second_stage
from rapidmoe.launch.supervision.listener import Listener, listening, listening_for_http
from rapidmoe.launch.supervision.runtime import ServingSettings, running
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.control import WebAccess
from rapidmoe.protocols.endpoint import api_key_digest, private_endpoint
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan
from rapidmoe.store.model_store import ModelSpec, ModelStore

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """Holds the flags of `rapidmoe-launch` that say what to serve and to whom. `Hardware` holds the host's."""

    model: str | None = None
    recipe: RecipeChoice = "auto"
    refine: float | None = None
    chat_template: Path | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    bind: str | None = None
    http: str | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    insecure: bool = False
    allow_origin: Sequence[str] = ()
    allow_host: Sequence[str] = ()
    no_prefix_reuse: bool = False
    hang_timeout: float = 60
    drain_timeout: float = 30
    log_level: str | None = None
    yes: bool = False
    chat_shares_terminal: bool = False  # The log would write over the chat, so requests are left out of it.

    @property
    def may_expose(self) -> bool:
        """Tells whether the server may listen beyond loopback."""
        return bool(self.api_keys) or self.insecure

    @property
    def effective_log_level(self) -> str:
        """Returns the level at which the server's processes log: `log_level`, or else that of this process."""
        return self.log_level or logging.getLevelName(log.getEffectiveLevel())

    @property
    def api_key_digests(self) -> list[str]:
        return [api_key_digest(key.encode()) for key in self.api_keys]

    def web_access(self, http: Listener | None) -> WebAccess | None:
        """Returns the origins and hosts that may call this listener, or None if an API key decides that."""
        if self.api_keys or http is None:
            return None
        return WebAccess(origins=list(self.allow_origin), hosts=[*self.allow_host, http.name])


@dataclass(frozen=True, kw_only=True)
class CheckedPlan:
    """Holds a plan that fits its host, and the self-tests that its GPUs have passed."""

    plan: Plan
    host: HostSurvey
    checkups: Mapping[str, GpuCheckup]


@dataclass(frozen=True, kw_only=True)
class RunningServer:
    """Holds a ready server's supervisor, and the endpoints at which it listens."""

    supervisor: Supervisor
    endpoint: str
    http_url: str | None


@contextmanager
def launched(options: LaunchOptions, hardware: Hardware) -> Iterator[RunningServer]:
    """Runs the whole launch, and yields the server once it is ready. Leaving the context stops the server.

    The flags, the endpoints, the plan and the GPUs are all checked before any weight is downloaded.
    """
    instruction_set()  # It refuses a wrong RAPIDMOE_ISA.
    chat_template = read_chat_template(options.chat_template) if options.chat_template else None
    _warn_of_unused_store_size(hardware)
    if options.no_prefix_reuse:
        hardware = replace(hardware, prefix_memory=0, prefix_store=None)
    host = survey_host(hardware)
    check_endpoints(options)
    checked_store_folder(hardware)

    name = options.model or default_model()
    model = resolve_model(name, options.recipe)
    model.spec.checked_refine(options.refine or 0)

    checked = plan_launch(name, model.spec, host)
    gain = find_conversion_gain(
        name, model.spec, checked.plan, hardware=host.hardware, host=host.topology, refine=options.refine
    )
    if gain:
        log.info("%s", gain.as_line())

    if isinstance(model, PendingModel):
        model = fetch_or_convert(model, gpus=host.gpus(), cores=host.usable_cores, agreed=options.yes)
        # That may have taken hours, and a plan spends the memory that was free when it was made.
        checked = plan_launch(name, model.spec, host.refreshed(), passed=checked.checkups)

    with start_server(model, checked, options, chat_template) as server:
        yield server


def check_endpoints(options: LaunchOptions) -> None:
    """Raises if an endpoint cannot be used. They are not kept open, since nobody could answer during a conversion."""
    with _listening(options):
        pass


def plan_launch(
    name: str, spec: ModelSpec, host: HostSurvey, passed: Mapping[str, GpuCheckup] | None = None
) -> CheckedPlan:
    """Plans, and tests those of the plan's GPUs that have not `passed` yet. Raises unless the plan can be started."""
    plan = launchable_plan(name, spec, host.hardware, host.topology)
    checkups = dict(passed or {})
    devices = dict.fromkeys(worker.device for worker in plan.gpu_workers)
    untested = [device for device in devices if device != "cpu" and device not in checkups]
    if untested:
        checkups |= _test_gpus(untested, spec, plan)
    return CheckedPlan(plan=plan, host=host, checkups=checkups)


@contextmanager
def start_server(
    model: ModelStore, checked: CheckedPlan, options: LaunchOptions, chat_template: str | None
) -> Iterator[RunningServer]:
    """Claims the endpoints and the cores, and starts the processes. Leaving it stops them at once.

    `chat_template` is the text of the file that `options` names, as it was when it was checked.
    """
    served = model.spec._replace(second_stage_layers=checked.plan.second_stage_layers)
    refine = min(_default_refine(model, options.refine), served.max_refine)
    _check_calibration_rule(model, checked.plan)
    prefix_store = prepare_store(model, checked.plan, checked.host.hardware)
    eager_devices = {device for device, checkup in checked.checkups.items() if checkup.eager_because}
    with (
        _listening(options) as (listener, http),
        claiming_cores(checked.plan, checked.host.pinnable_nodes) as plan,
    ):
        log_plan(plan, refine=refine if model.spec.recipe.has_residuals else None, instruction_set=instruction_set())
        if model.spec.recipe.max_stages > 1:
            log.info("%s", describe_second_stage(model.spec, plan).as_line())
        if http and http.endpoint.startswith("http://"):
            log.info("Loading. The web page at %s shows the progress.", http.endpoint)
        settings = ServingSettings(
            listener=listener,
            http=http,
            refine=refine,
            sampling=SamplingOptions(
                temperature=options.temperature, top_p=options.top_p, top_k=options.top_k, min_p=options.min_p
            ),
            chat_template=chat_template,
            reuse_prefixes=not options.no_prefix_reuse,
            prefix_store=prefix_store,
            api_key_digests=options.api_key_digests,
            web_access=options.web_access(http),
            hang_timeout_s=options.hang_timeout,
            log_level=options.effective_log_level,
            logs_requests=not options.chat_shares_terminal,
        )
        with running(model, plan, settings, eager_devices) as supervisor:
            check_model_unchanged(model, plan, prefix_store)
            http_url = http.endpoint if http else None
            yield RunningServer(supervisor=supervisor, endpoint=listener.endpoint, http_url=http_url)


def _warn_of_unused_store_size(hardware: Hardware) -> None:
    """Tells a user who expects prefixes to survive a restart that they will not."""
    if hardware.prefix_store is None and hardware.prefix_store_size is not None:
        log.warning("No prefix will be kept on disk: --prefix-store-size needs a folder, which --prefix-store names.")


@contextmanager
def _listening(options: LaunchOptions) -> Iterator[tuple[Listener, Listener | None]]:
    """Opens the ZeroMQ endpoint and, if one was asked for, the HTTP endpoint."""
    with (
        listening(options.bind or private_endpoint(), options.may_expose) as listener,
        listening_for_http(options.http, options.may_expose) as http,
    ):
        yield listener, http


def _test_gpus(devices: Sequence[str], spec: ModelSpec, plan: Plan) -> dict[str, GpuCheckup]:
    """Runs the self-test on these GPUs, and returns the results by device. Raises if one of them cannot serve."""
    log.info("Testing %s. A model's first launch also compiles its kernels.", ", ".join(devices))
    checkups = check_gpus(devices, spec if plan.drafts_by_mtp else spec._replace(mtp=None), plan.kv_bits)
    faults = [checkup.fault for checkup in checkups if checkup.fault]
    if faults:
        raise RapidMoEError("\n".join(faults))
    for checkup in checkups:
        if reason := checkup.eager_because:
            log.warning("%s will launch each kernel eagerly, which is slower, because %s.", checkup.device, reason)
    return {checkup.device: checkup for checkup in checkups}


def _default_refine(model: ModelStore, requested: float | None) -> float:
    """Returns the R for requests that set none. `requested` is the value of `--refine`, or None if it was not given."""
    if requested is None:
        return model.profile().default_refine
    if not model.spec.recipe.has_residuals:
        log.warning(
            "--refine has no effect, because the GGUF is served as it is, with whole experts. "
            "--recipe neuron converts it, so that it can be refined."
        )
        return model.profile().default_refine
    return model.spec.checked_refine(requested)


def _check_calibration_rule(model: ModelStore, plan: Plan) -> None:
    """Raises if the bundle's thresholds need scores that a partial expert cache does not compute."""
    has_partial_layers = any(worker.partial_layers for worker in plan.gpu_workers)
    if model.profile().rule == "averaged" and model.spec.recipe.refines_neurons and has_partial_layers:
        raise RapidMoEError(
            f"{model.path} was calibrated with --rule averaged, which needs every neuron's score and so every base on "
            "its device. Run `rapidmoe calibrate` again without that flag, or make room: see `rapidmoe plan`."
        )
