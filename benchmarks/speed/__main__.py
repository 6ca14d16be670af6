"""Times RapidMoE and its peers in turn, on the same cores. docs/performance.md explains each row.

make bench ARGS="--text wiki.test.txt --gguf granite-Q4_K_M.gguf --peer llama.cpp=PATH/llama-bench"

The `types` part needs the most room: for F32, 6 GB of memory, and 12 GB of temporary files if there are peers.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import concurrency
import delta_layer
import experts
import gguf_types
import granite
import hand_off
import sparse_attention
from expert_layer import TOP_K
from measurement import Options
from peers import Peer, PeerError
from results import Results

from rapidmoe.kernels.cpu.host import instruction_set
from rapidmoe.launch.model.sources import find_bundle
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

# Each part is given the options and a temporary folder, and yields its measurements round after round.
PARTS = {
    "types": gguf_types.measure,
    "gguf": granite.measure_gguf,
    "experts": experts.measure,
    "delta": delta_layer.measure,
    "sparse": sparse_attention.measure,
    "mailbox": hand_off.measure,
    "granite": granite.measure_serving,
    "drafts": concurrency.measure_drafts,
    "streams": concurrency.measure_streams,
    "launch": granite.measure_launch,
    "conversion": granite.measure_conversion,
}
ROUNDS = 9
TYPE_ROUNDS = 3
CAVEAT = """\
In the V3 rows at r = 2, the peers compute eight whole Q4_K experts, and RapidMoE only what it leaves to the CPU.
Granite's bundle differs in quality from the peers' file. The other rows compare equal work; see docs/performance.md."""


def parse_options() -> Options:
    """Reads the command line, and names whatever is lacking before anything is measured."""
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("make bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", dest="peers", type=Peer, action="append", default=[], metavar="'NAME=PATH [FLAGS]'")
    parser.add_argument("--gguf", type=Path, help="Granite at Q4_K_M, for the peers and the gguf part")
    parser.add_argument("--text", type=Path, help="for Granite's prompts; 100 KB is enough")
    parser.add_argument("--model", default=granite.MODEL, help="a bundle of Granite; default: the one in the cache")
    parser.add_argument("--threads", type=int, default=len(cpus))
    parser.add_argument("--rounds", type=int, help=f"default: {ROUNDS}, but {TYPE_ROUNDS} in the types part")
    types_part = parser.add_argument_group("the types part")
    names = [kind.name for kind in QUANT_TYPES]
    types_part.add_argument("--types", nargs="+", choices=names, default=names, metavar="TYPE", help="default: all")
    types_part.add_argument("--experts", type=int, default=32, help="in the layer; default: %(default)s")
    types_part.add_argument("--prompt-tokens", type=int, default=512, help="default: %(default)s")
    args = parser.parse_args()
    if not 0 < args.threads <= len(cpus) or (args.rounds is not None and args.rounds < 1):
        parser.error("it takes at least one round, and from one thread to as many as there are CPUs")
    if args.experts < TOP_K or not 1 < args.prompt_tokens <= 512:
        parser.error(f"it takes at least {TOP_K} experts, and a prompt of 2 to 512 tokens, which is one batch")
    if len({peer.name for peer in args.peers}) < len(args.peers):
        parser.error("each peer needs a name of its own")
    if "mailbox" in args.only and args.threads < 2:
        parser.error("the mailbox's two processes need a CPU each; leave it out with --only")
    if {"granite", "gguf"} & set(args.only) and not (args.text and args.text.is_file()):
        parser.error("Granite's rows need a file for --text; or leave them out with --only")
    needs_gguf = "gguf" in args.only or ("granite" in args.only and args.peers)
    if needs_gguf and not (args.gguf and args.gguf.is_file()):
        parser.error("Granite's rows need a file for --gguf; or leave them out with --only")
    if {"granite", "drafts", "streams", "launch"} & set(args.only) and not find_bundle(args.model):
        parser.error(f"there is no bundle of {args.model} yet; make it with: rapidmoe convert {args.model}")
    return Options(
        parts=args.only,
        peers=args.peers,
        gguf=args.gguf,
        text=args.text,
        model=args.model,
        cpus=tuple(cpus[: args.threads]),
        rounds=args.rounds or ROUNDS,
        type_rounds=args.rounds or TYPE_ROUNDS,
        types=[Kind[name] for name in args.types],
        experts=args.experts,
        prompt_tokens=args.prompt_tokens,
    )


def report(options: Options, results: Results) -> None:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else "this CPU"
    print(f"{options.threads} threads of {cpu_name}, with {instruction_set()} kernels")
    for table in results.tables():
        print(f"\n{table}")
    if options.peers and {"experts", "granite"} & set(options.parts):
        print(f"\n{CAVEAT}")


def main() -> None:
    options = parse_options()
    results = Results(options)
    try:
        for part in options.parts:
            print(f"Measuring {part}.", file=sys.stderr)
            os.sched_setaffinity(0, options.cpus)  # Child processes inherit it.
            with tempfile.TemporaryDirectory(prefix="rapidmoe-bench-") as folder:
                for measurement in PARTS[part](options, Path(folder)):
                    results.add(measurement)
    except PeerError as error:
        raise SystemExit(str(error)) from None
    finally:  # After a failure or Ctrl-C, whatever was measured is still printed.
        report(options, results)


if __name__ == "__main__":
    main()
