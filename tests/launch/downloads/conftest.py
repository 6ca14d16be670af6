import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from rapidmoe.launch.downloads import hub as client
from rapidmoe.launch.downloads import hub_errors

from support.hub import serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The mock hub, with this process pointed at it. `pauses` has the waits before retries, which take no time."""
    with serving(tmp_path) as server:
        endpoint = server.env["HF_ENDPOINT"]
        for name in ("NO_PROXY", "RAPIDMOE_HOME"):
            monkeypatch.setenv(name, server.env[name])
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads/hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        server.pauses = []
        clock = SimpleNamespace(monotonic=time.monotonic, time=time.time, sleep=server.pauses.append)
        monkeypatch.setattr(hub_errors, "time", clock)
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        yield server
    client._snapshot.cache_clear()
    huggingface_hub.HfFileSystem.clear_instance_cache()
