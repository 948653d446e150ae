"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from cuflash._commands import demo, info
from cuflash._errors import BackendError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cuflash", description="Exact FlashAttention for Python arrays.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser("demo", help="run attention, check it, and compare it with standard attention")
    demo_parser.add_argument("--length", type=_positive, help="tokens (default: 4096 on a GPU, 2048 on the CPU)")
    demo_parser.add_argument("--backend", choices=("auto", "hopper", "portable", "cpu"), default="auto")
    commands.add_parser("info", help="report the GPU, driver, CuPy and NVRTC, and what to install")
    options = parser.parse_args(arguments)
    if options.command == "info":
        info.run()
        return 0
    try:
        return 0 if demo.run(options.backend, options.length) else 1
    except (BackendError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)
