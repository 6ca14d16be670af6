"""Builds RapidMoE, runs and times it on the first GPU, and writes one report. It needs no network.

    python3 gpu_check                 # every part
    python3 gpu_check serving tests   # only these

Run it with a Python that has a CUDA build of torch. docs/internals/gpu-check.md says what each part does.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from environment import CHECKOUT, WHEELS, Environment
from parts import PARTS, Options, steps_of
from report import Report
from steps import run_part

PART_LIMIT_S = 470  # This leaves a part time to write its report within eight minutes.
SIMULATED_PART_LIMIT_S = 3600


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--report", type=Path, metavar="FILE", help="default: report.md in the work folder")
    parser.add_argument("--wheels", type=Path, default=WHEELS, metavar="DIR", help="default: build/wheels")
    parser.add_argument(
        "--work", type=Path, default=CHECKOUT / "build/gpu-check", metavar="DIR", help="default: build/gpu-check"
    )
    parser.add_argument("--recipe", choices=["neuron", "paper"], default="neuron", help="default: neuron")
    parser.add_argument("--time-limit", type=int, metavar="SECONDS", help=f"of each part; default: {PART_LIMIT_S}")
    parser.add_argument("--small", action="store_true", help="shrink every shape and count")
    parser.add_argument("--simulate", action="store_true", help="use the tests' simulated GPU; implies --small")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part!r}. Choose from {', '.join(PARTS)}.")
    if arguments.time_limit is not None and arguments.time_limit <= 0:
        parser.error("--time-limit must be above 0.")
    return arguments


def main() -> int:
    """Installs RapidMoE, runs the chosen parts in their usual order, and returns the exit status."""
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, it then ends the running step too.
    environment = Environment(
        folder=arguments.work.resolve(), wheels=arguments.wheels.resolve(), simulated=arguments.simulate
    )
    options = Options(recipe=arguments.recipe, small=arguments.small or arguments.simulate)
    limit_s = arguments.time_limit or (SIMULATED_PART_LIMIT_S if arguments.simulate else PART_LIMIT_S)
    report = Report(arguments.report or environment.folder / "report.md", sys.argv[1:], simulated=arguments.simulate)

    # The installation counts against the first part, so that a command for one part ends within the limit.
    deadline = time.monotonic() + limit_s
    run_part("install", environment.installation_steps(), deadline=deadline, record=report.add, stop_at_failure=True)
    if report.passed:
        chosen_parts = [part for part in PARTS if part in arguments.parts] or PARTS
        for part in chosen_parts:
            run_part(part, steps_of(part, environment, options), deadline=deadline, record=report.add)
            deadline = time.monotonic() + limit_s
    print(f"\n{report.summary()}\n\nThe report is in {report.path}.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"gpu_check: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The report holds the steps that had ended.")
