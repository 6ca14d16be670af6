"""Downloads the wheels that `gpu_check` installs on a machine without a network."""

import argparse
import subprocess
import sys
from pathlib import Path

from environment import WHEELS

# A machine that is set up for PyTorch and transformers usually lacks these, but has what they depend on.
PACKAGES = [
    "gguf",
    "llguidance",
    "msgspec",
    "prompt_toolkit",
    "pyzmq",
    "starlette",
    "uvicorn",
    "wcwidth",
    "webencodings",
]
# pip takes only the tags that it is given. These are the versions of glibc from CentOS 7 to Debian 11.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help=f"to fetch besides {', '.join(PACKAGES)}")
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="of the GPU machine; default: 3.12")
    parser.add_argument("--wheels", type=Path, default=WHEELS, metavar="DIR", help="default: build/wheels")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", arguments.wheels]
    command += ["--python-version", arguments.python, *(f"--platform={platform}" for platform in _PLATFORMS)]
    return subprocess.run([*command, "--", *PACKAGES, *arguments.packages], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
