"""Prints the versions and the hardware that a report is about, and fails if there is no GPU to use."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from environment import CHECKOUT
from rapidmoe.launch.hardware.gpus import installed_driver
from rapidmoe.launch.hardware.preflight import missing_gpu_software
from rapidmoe.launch.hardware.topology import discover, usable_cores
from rapidmoe.protocols.plan import gib


def checkout_version() -> str:
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        return "a copy without git"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False).stdout.strip()


def cpu_model() -> str:
    """Returns the CPU's name, which neither psutil nor `platform` knows on Linux, or else its architecture."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def main() -> None:
    host = discover()
    driver = installed_driver()
    print(f"RapidMoE: {checkout_version()}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, on {platform.platform()}")
    print(f"CPU: {cpu_model()}, with {usable_cores()} cores and {gib(host.free_bytes)} free")
    print(f"NVIDIA driver: {driver.version if driver else 'none'}")
    if not host.devices:
        sys.exit("There is no GPU to check. Does nvidia-smi list one? --simulate runs the check without.")
    if problem := missing_gpu_software():
        sys.exit(f"The GPUs cannot be used: {problem}")
    for device in host.devices:
        print(f"{device.name} has {gib(device.free_bytes or 0)} free")


if __name__ == "__main__":
    main()
