"""Edits a bundle as its author could, with checksums that match."""

import hashlib
import json
from pathlib import Path

import msgspec

RELEASED = Path(__file__).parents[1] / "released/v1"


def forge(folder, edit=lambda manifest: None):
    """Lists the files as they are, lets `edit` change the manifest, and then signs its config."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for name in manifest["files"]:
        content = (folder / name).read_bytes()
        manifest["files"][name] = {"size_bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit(manifest)
    manifest["config_sha256"] = hashlib.sha256(msgspec.json.encode(manifest["config"], order="sorted")).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
