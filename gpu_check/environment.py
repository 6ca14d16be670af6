"""Describes a virtual environment that adds RapidMoE to the running Python's packages, and leaves those untouched."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from steps import Step

SCRIPTS = Path(__file__).resolve().parent
CHECKOUT = SCRIPTS.parent
WHEELS = CHECKOUT / "build/wheels"
TESTS = CHECKOUT / "tests"
# Every run deletes these two from the work folder, so they have names that no folder of the user's would.
VENV = "gpu-check-venv"
MODEL = "gpu-check-model"


@dataclass(frozen=True)
class Environment:
    """Knows the paths and the variables with which every step runs. `folder` is the work folder."""

    folder: Path
    wheels: Path
    simulated: bool

    @property
    def bin_folder(self) -> Path:
        return self.folder / VENV / "bin"

    def script(self, name: str, *arguments: str | Path) -> list[str | Path]:
        """Returns the command that runs one of this folder's scripts in the environment."""
        return [self.bin_folder / "python", SCRIPTS / name, *arguments]

    def variables(self) -> dict[str, str]:
        """Returns the environment variables for a process that uses no GPU, or that simulates its own."""
        # The running Python's folder may hold cmake and ninja.
        folders = [self.bin_folder, Path(sys.executable).parent, os.environ.get("PATH", os.defpath)]
        return os.environ | {
            "PATH": os.pathsep.join(map(str, folders)),
            "PYTHONPATH": str(TESTS),
            "PYTHONUNBUFFERED": "1",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "HF_HUB_OFFLINE": "1",
            "RAPIDMOE_HOME": str(self.folder / "home"),
        }

    def gpu_variables(self) -> dict[str, str]:
        """Returns the environment variables for a process that needs a GPU, whether real or simulated."""
        if not self.simulated:
            return self.variables()
        return self.variables() | {
            "PYTHONPATH": os.pathsep.join(map(str, [TESTS / "support/simulated", TESTS])),
            "LD_LIBRARY_PATH": str(self.folder),
            "CUDA_VISIBLE_DEVICES": "2",
        }

    def installation_steps(self) -> list[Step]:
        """Returns the steps that come before any part.

        The last fails if there is no GPU. Without that step, the tests would simulate a GPU and pass.
        """
        install: list[str | Path] = [sys.executable, SCRIPTS / "install.py", self.folder, self.wheels]
        steps = [Step("build and install", install, self.variables())]
        if self.simulated:
            build = "import sys, pathlib, support.launch; support.launch.nvml_stand_in(pathlib.Path(sys.argv[1]))"
            command: list[str | Path] = [self.bin_folder / "python", "-P", "-c", build, self.folder]
            steps.append(Step("simulate the driver", command, self.variables()))
        return [*steps, Step("find the GPU", self.script("machine.py"), self.gpu_variables())]
