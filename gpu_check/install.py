"""`install.py FOLDER WHEELS` builds the checkout into a venv in FOLDER that also sees this Python's packages."""

import os
import re
import shlex
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from environment import CHECKOUT, VENV

_TEST_PACKAGES = ["pytest", "pytest-timeout", "pytest-xdist", "transformers"]


def create_venv(folder: Path) -> Path:
    """Creates a venv that also sees the running Python's packages, and returns its Python.

    `system_site_packages` would not do, because the running Python may be in a venv itself.
    """
    venv.create(folder, symlinks=True, clear=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    inherited = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        inherited.append(site.getusersitepackages())
    (packages / "inherited.pth").write_text("\n".join(inherited) + "\n")
    return folder / "bin/python"


def needed_packages() -> list[str]:
    """Returns the names of the packages that building, running and testing RapidMoE need."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"] + _TEST_PACKAGES
    return [_normalized(re.split(r"[<>=]", requirement)[0]) for requirement in requirements]


def _normalized(package: str) -> str:
    return package.lower().replace("_", "-")


def _is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return True


def main(folder: Path, wheels: Path) -> None:
    """Creates the venv in `folder`, and installs into it the `wheels` that this Python lacks and then the checkout."""
    with_wheels = {_normalized(wheel.name.partition("-")[0]) for wheel in wheels.glob("*.whl")}
    missing = [package for package in needed_packages() if package not in with_wheels and not _is_installed(package)]
    if missing:
        fetch = f"python3 gpu_check/fetch_wheels.py --python {sysconfig.get_python_version()} {shlex.join(missing)}"
        sys.exit(
            f"Neither {sys.executable} nor {wheels} has {', '.join(missing)}. Run `make setup`, or on a machine with a "
            f"network run `{fetch}` and bring its build/wheels here."
        )
    python = create_venv(folder / VENV)
    # Without --isolated, the user's own settings of pip could send it to an index or to another folder.
    install: list[str | Path] = [python, "-P", "-m", "pip", "--isolated", "install", "--quiet"]
    install += ["--no-index", "--no-deps", "--disable-pip-version-check"]
    to_install = sorted(package for package in with_wheels if not _is_installed(package))
    if to_install:
        print(f"Installing {', '.join(to_install)} from wheels.")
        subprocess.run([*install, "--find-links", wheels, *to_install], check=True)
    print(f"Building RapidMoE on {len(os.sched_getaffinity(0))} CPUs.")
    build_folder = f"--config-settings=build-dir={folder}/native/{{wheel_tag}}"
    subprocess.run([*install, "--ignore-installed", "--no-build-isolation", build_folder, CHECKOUT], check=True)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]))
    except subprocess.CalledProcessError:
        sys.exit("pip failed, as it says above.")
