"""Plans and downloads a bundle that somebody has uploaded to the hub.

Its files are stored once, in Hugging Face's cache. The bundle cache gets a folder of links to them, so that later
launches find it without a network, and so that a calibration has a place outside the cache that other programs share.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

from rapidmoe.convert.cost import require_room
from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub_model import HubModel
from rapidmoe.launch.model import cache
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import CALIBRATION, Bundle
from rapidmoe.store.manifest import MANIFEST, read_manifest
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.files import locked

log = logging.getLogger(__name__)


class HubBundle:
    """Describes a bundle on the hub, of which only the manifest need have been downloaded."""

    def __init__(self, model: HubModel, snapshot: hub.Snapshot) -> None:
        self._model = model
        self._snapshot = snapshot
        self.spec = ModelSpec.of_manifest(read_manifest(snapshot.folder))

    def fetch(self) -> Bundle:
        """Downloads what is missing, if the disk has room for it, and opens the bundle."""
        missing_bytes = hub.missing_bytes(self._model)
        require_room(missing_bytes)
        folder = cache.download_folder(self._model)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, lambda: log.info("Waiting for another download of %s to end.", self._model)):
            # The links come first, so that `rapidmoe cache` can list and delete an unfinished download.
            _link(folder, self._snapshot.folder, self._snapshot.file_sizes)
            if self._snapshot.missing_files():
                log.info(
                    "Downloading the bundle %s (%.1f GB). If this is interrupted, the same command resumes.",
                    self._model,
                    sum(missing_bytes.values()) / 1e9,
                )
            hub.download(self._model)
            bundle = _open(folder, self._model)
            _drop_stale_calibration(bundle)
        return bundle


def find_download(model: HubModel) -> Bundle | None:
    """Returns the bundle that was downloaded under this name, or None unless it is all there. It needs no network."""
    folder = cache.download_folder(model)
    if not cache.is_whole_download(folder):
        return None
    return _open(folder, model)


def _open(folder: Path, model: HubModel) -> Bundle:
    """Opens a download under the name that the user gave, since its manifest has only the name of its source."""
    bundle = Bundle(folder)
    bundle.name = str(model)
    return bundle


def _drop_stale_calibration(bundle: Bundle) -> None:
    """Unlinks an uploaded calibration that does not fit. `hf upload` leaves an earlier bundle's in the repository."""
    path = bundle.folder / CALIBRATION
    if not path.is_symlink():
        return
    try:
        bundle.calibration()
    except RapidMoEError:
        path.unlink()
        log.warning("The %s of %s is damaged or is another bundle's, so it is not used.", CALIBRATION, bundle.name)


def _link(folder: Path, snapshot: Path, names: Iterable[str]) -> None:
    """Links to these files of a snapshot, and to no other. The user's own calibration, which is no link, stays."""
    targets = {name: snapshot.absolute() / name for name in names}
    for path in folder.iterdir():
        if path.is_symlink() and path.readlink() != targets.get(path.name):
            path.unlink()
    for name in sorted(targets, key=lambda name: name == MANIFEST):  # A folder with a manifest has every link.
        path = folder / name
        if not (path.is_symlink() or path.exists()):
            path.symlink_to(targets[name])
