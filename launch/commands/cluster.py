"""Defines `rapidmoe cluster`. Ray is an optional extra, and is imported only when this command runs."""

from importlib.util import find_spec
from typing import Any

import click

from rapidmoe.launch.cluster.environment import set_ray_variables
from rapidmoe.launch.commands import flags, settings
from rapidmoe.launch.commands.serve import prepare_to_serve
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.launch.supervision.listener import listening_for_http
from rapidmoe.protocols.errors import RapidMoEError

_DEFAULT_HTTP = "127.0.0.1:8000"
_HOW_TO_INSTALL = "Install the extra from RapidMoE's folder, on every host: pip install '.[ray]'"


@click.command(cls=settings.ConfigurableProgram, short_help="Serve several replicas behind one address.")
@flags.clustering
@flags.planning
@flags.serving
@flags.with_hardware
def cluster(hardware: Hardware, replicas: int | None, address: str | None, **values: Any) -> None:
    """Serve several replicas of a model behind one HTTP address, on this host or on a Ray cluster.

    The flags are the launcher's, and describe one replica. Without --gpus, --cores and --memory, the replicas on a host
    share it evenly. Without --http, the address is 127.0.0.1:8000.
    """
    if not find_spec("ray"):
        raise RapidMoEError(f"`rapidmoe cluster` needs Ray Serve. {_HOW_TO_INSTALL}")
    prepare_to_serve("gateway")
    options = LaunchOptions(**values)
    set_ray_variables(is_local=address is None)
    with listening_for_http(options.http or _DEFAULT_HTTP, options.may_expose) as listener:
        assert listener
        try:  # Ray reads its variables when it is imported.
            from rapidmoe.launch.cluster.serve import serve_cluster
        except ImportError as error:
            raise RapidMoEError(f"Ray Serve is incomplete or too old here: {error}. {_HOW_TO_INSTALL}") from None
        serve_cluster(options, hardware, listener, replicas=replicas, address=address)
