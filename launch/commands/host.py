"""Defines the commands that inspect a host: `rapidmoe plan` and `rapidmoe doctor`."""

import sys

import click

from rapidmoe.launch.commands import flags, settings
from rapidmoe.launch.commands.program import print_json, reporting_errors
from rapidmoe.launch.model import sources
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports import doctor, doctor_text, plan_report, plan_text


@click.command(cls=settings.ConfigurableProgram, short_help="Show whether a model fits, without downloading it.")
@flags.planning
@flags.as_json
@flags.with_hardware
def plan(
    hardware: Hardware, model: str | None, recipe: sources.RecipeChoice, refine: float | None, as_json: bool
) -> None:
    """Show where a launch would put a model, whether it fits, and about how fast it would be."""
    settings.log_sources()
    report = plan_report.make_report(model or sources.default_model(), recipe, refine, hardware)
    if as_json:
        print_json(report)
    else:
        click.echo(plan_text.as_text(report))


@click.command("doctor", short_help="Check this machine and its GPUs.")
@flags.as_json
@reporting_errors
def examine_host(as_json: bool) -> None:
    """Check this host: versions, instruction sets, NUMA, bandwidths and each GPU's self-test."""
    findings = doctor.examine()
    if as_json:
        print_json(findings)
    else:
        click.echo(doctor_text.as_text(findings))
    sys.exit(1 if findings.faults else 0)
