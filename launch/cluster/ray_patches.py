"""Changes the two unsafe things in Ray that no setting reaches.

Both patches replace a private name. If another version of Ray lacks that name, they raise before anything is exposed.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from ray._common.tls_utils import add_port_to_grpc_server
from ray._private.node import Node
from ray.serve._private import replica as serve_replica


def without_api_server() -> AbstractContextManager[object]:
    """Keeps `ray.init` from starting Ray's API server.

    Ray starts it even with the dashboard and usage reporting off. It then does nothing but ask three clouds' metadata
    services where it runs.
    """
    return mock.patch.object(Node, "start_api_server")


def keep_replica_port_on_loopback() -> None:
    """Makes the gRPC port that Ray Serve opens in this replica listen on loopback, instead of on every interface.

    The port serves calls between deployments, which we do not make. Ray opens it once the replica has been constructed.
    """

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port_to_grpc_server(server, "127.0.0.1:0")

    mock.patch.object(serve_replica, "add_port_to_grpc_server", add_loopback_port).start()
