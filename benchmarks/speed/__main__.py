"""Times RapidMoE and its peers in turn, on the same cores. docs/performance.md explains each row.

make bench ARGS="--text wiki.test.txt --gguf granite-Q4_K_M.gguf --peer llama.cpp=PATH/llama-bench"

The experts take 6 GB of memory, and 4 GB of temporary files if there are peers.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import delta_layer
import experts
import granite
import hand_off
from peers import Peer

from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch.model.sources import find_bundle
from rapidmoe.protocols.printing import table

# Each yields (work, who did it, seconds), round after round. A figure that is not a time has a unit for its `who`.
PARTS = {
    "experts": experts.measure,
    "delta": delta_layer.measure,
    "mailbox": hand_off.measure,
    "granite": granite.measure_serving,
    "launch": granite.measure_launch,
    "conversion": granite.measure_conversion,
}
UNITS = ("GB/s", "% of read bandwidth", "mean refined")
CAVEAT = """\
Only the exact and delta rows compare equal work. In the V3 rows at r = 2, the peers compute eight whole Q4_K experts,
and RapidMoE only what it leaves to the CPU. The Granite rows differ in quality; see docs/performance.md."""


def rounded(value):
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def spread(values, unit):
    return f"{rounded(statistics.median(values))} {unit} ({rounded(min(values))} to {rounded(max(values))})"


def duration(seconds):
    unit, size = ("s", 1) if min(seconds) >= 1 else ("ms", 1e-3) if min(seconds) >= 1e-4 else ("us", 1e-6)
    return spread([each / size for each in seconds], unit)


def rows(samples):
    """The first to do a work is RapidMoE as it ships. Ratios are taken within a round, as a machine drifts."""
    for work, by_who in samples.items():
        ours = next(iter(by_who.values()))
        for n, (who, values) in enumerate(by_who.items()):
            if who in UNITS:
                yield [work * (n == 0), "", spread(values, who), ""]
            else:
                ratios = [theirs / own for theirs, own in zip(values, ours, strict=False)]
                yield [work * (n == 0), who, duration(values), spread(ratios, "x") * (n > 0)]


def parse():
    parser = argparse.ArgumentParser("make bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", dest="peers", type=Peer, action="append", default=[], metavar="'NAME=PATH [FLAGS]'")
    parser.add_argument("--gguf", type=Path, help="Granite at Q4_K_M, for the peers")
    parser.add_argument("--text", type=Path, help="for Granite's prompts; 100 KB is enough")
    parser.add_argument("--model", default=granite.MODEL, help="a bundle of Granite; default: the one in the cache")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if not 0 < args.threads <= len(os.sched_getaffinity(0)) or args.rounds < 1:
        parser.error("it takes at least one round, and from one thread to as many as there are CPUs")
    if len({peer.name for peer in args.peers}) < len(args.peers):
        parser.error("each peer needs a name of its own")
    if "mailbox" in args.only and args.threads < 2:
        parser.error("the mailbox's two processes need a CPU each; leave it out with --only")
    if "granite" in args.only and not (args.text and args.text.is_file()):
        parser.error("Granite's rows need a file for --text; or leave them out with --only")
    if "granite" in args.only and args.peers and not (args.gguf and args.gguf.is_file()):
        parser.error("the peers need a file for --gguf")
    if {"granite", "launch"} & set(args.only) and not find_bundle(args.model, None):
        parser.error(f"there is no bundle of {args.model} yet; make it with: rapidmoe convert {args.model}")
    return args


def report(args, samples):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{args.threads} threads of {cpu[1] if cpu else 'this CPU'}, with {instruction_set()} kernels\n")
    print(table(["Work", "By", "Median (range)", "RapidMoE is faster by"], rows(samples)))
    if args.peers:
        print(f"\n{CAVEAT}")


def main():
    args, samples = parse(), defaultdict(lambda: defaultdict(list))
    args.cpus = tuple(sorted(os.sched_getaffinity(0))[: args.threads])
    try:
        for part in args.only:
            print(f"Measuring {part}.", file=sys.stderr)
            os.sched_setaffinity(0, args.cpus)  # children inherit it
            with tempfile.TemporaryDirectory(prefix="rapidmoe-bench-") as folder:
                for work, who, value in PARTS[part](args, Path(folder)):
                    samples[work][who].append(value)
    finally:  # after a failure or Ctrl-C, what there is
        report(args, samples)


if __name__ == "__main__":
    main()
