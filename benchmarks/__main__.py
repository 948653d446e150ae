"""Measures cuflash on this machine's GPU. Every part but `first_call` needs torch with CUDA.

parts:
  peers       forward and backward throughput beside each installed peer and standard attention (the default)
  standard    forward + backward beside standard attention, at 4k tokens
  accuracy    the error against float64 for each dtype, beside standard attention and the peers
  documents   16 documents as `key_range` and as `mask`, beside full attention
  decoding    single tokens over a KV cache beside the peers; ragged batches, fp8 and long queries
  memory      peak memory and time of forward + backward from 8k to 1M tokens, beside standard attention's memory
  traffic     the bytes read from and written to the card's memory, beside standard attention's; needs ncu
  host_time   the host's time for a repeated call, beside torch's own attention
  llama       a training step and generation in transformers, beside attn_implementation="sdpa"
  first_call  compile time with a cold cache, and in a second process
"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.report import Report
from cuflash._commands import info

PARTS = (
    "peers",
    "standard",
    "accuracy",
    "documents",
    "decoding",
    "memory",
    "traffic",
    "host_time",
    "llama",
    "first_call",
)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="part", help="one or more of the above")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--backend", default="auto", choices=("auto", "hopper", "portable"))
    peers = parser.add_argument_group("options of peers")
    peers.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    peers.add_argument("--peers", metavar="NAMES", help="some of cuflash,cudnn,fa4,fa2,efficient,standard")
    peers.add_argument("--sustained", action="store_true", help="time the card at its power limit")
    options = parser.parse_args()
    parts = options.parts or ["peers"]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}; got {', '.join(sorted(unknown))}")
    if "peers" not in parts and (options.only or options.peers or options.sustained):
        parser.error("--only, --peers and --sustained apply to the part `peers` alone")
    driver = info.find_driver()
    if driver is None or not driver.cards:
        parser.exit(1, "The benchmarks need an NVIDIA GPU; `python -m cuflash demo` runs without one.\n")

    print(driver.cards[0])
    report = Report(driver.cards[0], options.json)
    for part in parts:
        with report.attempt(part):
            # Imported late, because `first_call` and --help can do without the seconds that torch takes.
            module = importlib.import_module(f"benchmarks.{part}")
            if part != "first_call" and not sys.modules["torch"].cuda.is_available():
                raise RuntimeError("this part needs a build of torch with CUDA")
            extras = {"only": options.only, "entrants": options.peers, "sustained": options.sustained}
            module.run(report, options.backend, **(extras if part == "peers" else {}))
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
