"""Times RapidMoE and its peers in turn, on the same cores. docs/performance.md explains each row.

make bench ARGS="--text wiki.test.txt --gguf granite-Q4_K_M.gguf --peer llama.cpp=PATH/llama-bench"

The experts take 6 GB of memory, and 4 GB of temporary files if there are peers.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import delta_layer
import experts
import granite
import hand_off
from measurement import Options
from peers import Peer
from results import Results

from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch.model.sources import find_bundle

# Each part is given the options and a temporary folder, and yields its measurements round after round.
PARTS = {
    "experts": experts.measure,
    "delta": delta_layer.measure,
    "mailbox": hand_off.measure,
    "granite": granite.measure_serving,
    "launch": granite.measure_launch,
    "conversion": granite.measure_conversion,
}
CAVEAT = """\
Only the exact and delta rows compare equal work. In the V3 rows at r = 2, the peers compute eight whole Q4_K experts,
and RapidMoE only what it leaves to the CPU. The Granite rows differ in quality; see docs/performance.md."""


def parse_options() -> Options:
    """Reads the command line, and names whatever is lacking before anything is measured."""
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("make bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", dest="peers", type=Peer, action="append", default=[], metavar="'NAME=PATH [FLAGS]'")
    parser.add_argument("--gguf", type=Path, help="Granite at Q4_K_M, for the peers")
    parser.add_argument("--text", type=Path, help="for Granite's prompts; 100 KB is enough")
    parser.add_argument("--model", default=granite.MODEL, help="a bundle of Granite; default: the one in the cache")
    parser.add_argument("--threads", type=int, default=len(cpus))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if not 0 < args.threads <= len(cpus) or args.rounds < 1:
        parser.error("it takes at least one round, and from one thread to as many as there are CPUs")
    if len({peer.name for peer in args.peers}) < len(args.peers):
        parser.error("each peer needs a name of its own")
    if "mailbox" in args.only and args.threads < 2:
        parser.error("the mailbox's two processes need a CPU each; leave it out with --only")
    if "granite" in args.only and not (args.text and args.text.is_file()):
        parser.error("Granite's rows need a file for --text; or leave them out with --only")
    if "granite" in args.only and args.peers and not (args.gguf and args.gguf.is_file()):
        parser.error("the peers need a file for --gguf")
    if {"granite", "launch"} & set(args.only) and not find_bundle(args.model):
        parser.error(f"there is no bundle of {args.model} yet; make it with: rapidmoe convert {args.model}")
    return Options(
        parts=args.only,
        peers=args.peers,
        gguf=args.gguf,
        text=args.text,
        model=args.model,
        cpus=tuple(cpus[: args.threads]),
        rounds=args.rounds,
    )


def report(options: Options, results: Results) -> None:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else "this CPU"
    print(f"{options.threads} threads of {cpu_name}, with {instruction_set()} kernels\n")
    print(results.table())
    if options.peers:
        print(f"\n{CAVEAT}")


def main() -> None:
    options = parse_options()
    results = Results()
    try:
        for part in options.parts:
            print(f"Measuring {part}.", file=sys.stderr)
            os.sched_setaffinity(0, options.cpus)  # Child processes inherit it.
            with tempfile.TemporaryDirectory(prefix="rapidmoe-bench-") as folder:
                for measurement in PARTS[part](options, Path(folder)):
                    results.add(measurement)
    finally:  # After a failure or Ctrl-C, whatever was measured is still printed.
        report(options, results)


if __name__ == "__main__":
    main()
