"""Compiles the kernels with whichever NVRTC is installed; `make old-nvrtc` installs the oldest that is supported.

An error or a serialised wgmma fails. Spills are only listed: their few bytes differ from one compiler to the next.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import offline
import sanitize
from support.dry_run import IdleDevice

from cuflash._gpu import compiler


def programs():
    """Every kernel for Hopper, its other head sizes, and the portable kernels for the oldest card."""
    hopper = IdleDevice()
    sanitize.Watched(hopper, sanitize.run_nothing).run_all(checked=False)
    found = [(program, 90) for program in hopper.programs.values()]
    for backward in (False, True):
        for sizes in ((192, 128), (256, 256)):
            found += [(program, 90) for program in offline.programs(offline.problem(*sizes, backward=backward))]
        found += [(program, 75) for program in offline.programs(offline.problem(64, None, "float16", backward), 75)]
    return found + [(program, 75) for program in offline.programs(offline.decode_problem(64, None, "float16"), 75)]


def is_sound(program, architecture):
    complaints = offline.complaints(offline.build(program, architecture).report)
    variant = " ".join(str(program.constants.get(name, "")) for name in ("element", "head_size", "value_size"))
    for line in complaints:
        print(f"{program.name} {variant} on sm_{architecture}: {line}", flush=True)
    return not any("serialized" in line or "Performance Loss" in line for line in complaints)


def main():
    version = compiler.nvrtc().getVersion()
    if version >= (12, 9):
        sys.exit("NVRTC {}.{} was loaded, and this check is for one older than 12.9".format(*version))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = list(pool.map(is_sound, *zip(*programs(), strict=True)))
    print("NVRTC {}.{}:".format(*version), f"{sum(verdicts)} of {len(verdicts)} variants are sound")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
