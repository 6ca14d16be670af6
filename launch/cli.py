"""Defines the two programs: `rapidmoe-launch` with its flags, and `rapidmoe`, whose commands are in `commands/`."""

from typing import Any

import click

from rapidmoe.launch.commands import bundles, clients, cluster, flags, host, quality, settings
from rapidmoe.launch.commands.program import ProgramGroup
from rapidmoe.launch.commands.serve import prepare_to_serve, serve
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions

_CLICK_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
_version = click.version_option(package_name="rapidmoe")


@click.command(cls=settings.ConfigurableProgram, context_settings=_CLICK_SETTINGS)
@flags.launcher
@_version
@flags.with_hardware
def launch(hardware: Hardware, chat: bool, **options: Any) -> None:
    """Serve a GGUF, a bundle or a checkpoint. A checkpoint is converted first."""
    prepare_to_serve("launcher", chat=chat)
    serve(LaunchOptions(**options), hardware, chat=chat)


@click.group(cls=ProgramGroup, context_settings=_CLICK_SETTINGS)
@_version
def rapidmoe() -> None:
    """Tools for RapidMoE. `rapidmoe-launch` starts the server."""


for configurable in (launch, host.plan, cluster.cluster):
    configurable.accept_settings_of(launch, cluster.cluster)

rapidmoe.add_command(clients.chat)
rapidmoe.add_command(clients.benchmark)
rapidmoe.add_command(cluster.cluster)
rapidmoe.add_command(host.plan)
rapidmoe.add_command(host.examine_host)
rapidmoe.add_command(bundles.convert)
rapidmoe.add_command(bundles.cache_commands)
rapidmoe.add_command(quality.calibrate)
rapidmoe.add_command(quality.evaluate)
