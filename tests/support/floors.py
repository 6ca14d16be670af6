"""The lowest versions that pyproject.toml allows. Run as a script, it prints them for `make test-floors` to install."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# The lowest huggingface_hub and rich import these, which their newest versions do not bring.
ALSO_NEEDED = ["commonmark", "httpcore", "httpx<1"]


def declared_floors():
    """Returns each dependency's lowest version by its name. torch is left out, as it takes minutes to install."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    floors = {}
    for requirement in map(Requirement, project["dependencies"]):
        (floors[requirement.name],) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    del floors["torch"]
    return floors


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in declared_floors().items()), *ALSO_NEEDED)
