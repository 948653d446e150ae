"""Runs every kernel on tiny inputs under compute-sanitizer's four tools. `make sanitize` calls this.

Each array is an allocation of its own that ends where the array does, and results and workspace start uninitialised.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import emulator
from support import variants
from support.accuracy import check
from support.backends import Direct
from support.cache_cases import CacheCase
from support.cache_truth import assert_merged, check_append, check_decode
from support.cases import Case
from support.dry_run import IdleDevice
from support.merge_cases import MergeCase

from cuflash import _gpu, _values
from cuflash._gpu import compiler
from cuflash._gpu.source import SOURCES, Program
from cuflash._host import written_arrays
from cuflash._problem import Append

TOOLS = {
    "memcheck": ["--padding", "512"],
    # Results are copied back whole, and compared. What the copy engine wrote may not count as initialised.
    "initcheck": ["--check-api-memory-access", "no"],
    "synccheck": [],
    "racecheck": [],
}
# Two tools misjudge the Hopper kernels, so each gets them in an equivalent form that it can follow.
REWRITES = {
    # It does not see the copy engine's stores, so the warps store their results themselves.
    "initcheck": {r"int kOutboxColumns = \d+": "int kOutboxColumns = 0"},
    # It does not see that a lane which releases or fills a stage after __syncwarp speaks for its warp, so all lanes do.
    "racecheck": {
        r"if \(elect_one\(\)\) (\{\s+if constexpr \(kToOtherBlockToo\))": r"\1",
        r"if \(elect_one\(\)\) (arrive_in_block)": r"\1",
        r"(freed\[stage\]\.initialize\()": r"\g<1>32 * ",
        r"if \(elect_one\(\)\) (ring\.filled\(\)\.arrive\(\))": r"\1",
        r"if \(elect_one\(\)\) (first\.hand_over)": r"if (!elect_one()) ring.filled().arrive(); else \1",
        r"(initialize\(kFillingWarps)": r"\1 * (kLoadsRows ? 32 : 1)",
    },
}
MULTIPROCESSORS = 2  # so that a block takes one tile after another

_UNALIGNED = ("shifted", "transposed", "compact", "flipped")
ATTENTION = [
    Case(variants.CAUSAL, 260, 140, batch=(1,), storages=_UNALIGNED),
    Case(variants.FULL, 70, 140, batch=(1,), sinks=True, dlse=True),
    Case(variants.ALL_DENSE, 70, 140, sinks=True, placement="host", seed=1),
    Case(variants.CAUSAL, 40, 30, batch=(1,), sinks=True, values="negative"),
    Case(variants.ALL_PACKED, 40, 70, group=1, seed=1),
    Case(variants.variant("float16", 64, "softcap key_range"), 70, 300, batch=(1,), group=1),
]
PORTABLE_ONLY = [
    Case(variants.ODD, 20, 70, batch=(1,)),
    Case(variants.SINGLE, 20, 70, batch=(1,)),
    Case(variants.DOUBLE, 20, 35, batch=(1,)),
]
CACHES = [
    CacheCase(variants.PAGED, (1, 1), (1300, 35), kv_heads=2),
    CacheCase(variants.DENSE_CACHE, (2, 2), (300, 3), kv_heads=1, num_splits=3),
    CacheCase(variants.MIXED, (1, 40), (70, 150), kv_heads=1, group=2),
    CacheCase(variants.PAGED, (40,), (300,), kv_heads=1, group=1, page_size=3),
    CacheCase(variants.SLIDING, (40,), (300,), kv_heads=1, group=3, page_size=3),
    CacheCase(variants.FP8_CACHE, (40,), (300,), kv_heads=1, group=3),
    CacheCase(variants.FP8_CACHE, (40,), (300,), kv_heads=1, group=1, page_size=3),
    CacheCase(variants.LARGE_FP8, (40,), (300,), kv_heads=1, group=3, page_size=3),
    CacheCase(variants.LARGE_CAPPED_FP8, (40,), (200,), kv_heads=1, group=1, page_size=3),
    CacheCase(variants.LARGE_BUSY_FP8, (40, 1, 70), (200, 9, 70), kv_heads=1, group=4, page_size=3),
    CacheCase(variants.LARGE_FP8, (256,), (4000,), kv_heads=1, group=1, page_size=1),
    CacheCase(variants.LARGE_BUSY_FP8, (40,), (70,), kv_heads=4, group=1, page_size=3),
    CacheCase(variants.NARROW_FP8, (150,), (3000,), kv_heads=1, group=4),
    CacheCase(variants.SLOPED_FP8, (100,), (300,), kv_heads=1, group=2),
    CacheCase(variants.SMALL_FP8, (40,), (700,), kv_heads=1, group=3),
    CacheCase(variants.CAPPED_FP8, (40,), (300,), kv_heads=1, group=3),
    CacheCase(variants.ALL_PAGED, (1, 3), (150, 20), kv_heads=1, page_size=7),
    CacheCase(variants.ALL_SPLIT, (1, 3, 1), (150, 20, 400), kv_heads=4, group=2, page_size=7),
    CacheCase(variants.ODD_CACHE, (40,), (45,), kv_heads=1, group=1),
    CacheCase(variants.variant("float16", 64, "causal paged rotary"), (40,), (45,), kv_heads=1, group=1),
    CacheCase(variants.SINGLE_CACHE, (1, 2), (40, 9), kv_heads=1),
]
MERGES = [
    MergeCase(dtypes, (2,), 7, 3, size, "bshd", ("compact",), 0, 0.2, 0)
    for dtypes, size in [(("bfloat16",) * 2, 64), (("float16", "float32") * 9, 46)]
]


class Watched(Direct):
    """Notes the kernels that are launched."""

    def __init__(self, device, run):
        super().__init__("watched", "auto")
        self.launched, self._device, self._run, load = set(), device, run, device.load

        def watched(program):
            kernel = load(program)
            return lambda *arguments: (self.launched.add(program.name), kernel(*arguments))

        device.load, device.multiprocessors = watched, MULTIPROCESSORS

    def execute(self, problem, views):
        self._run(problem, views, self._device)

    def run_all(self, *, checked=True):
        """Fails unless every file of cuda_src/kernels that this card can run was launched."""
        is_hopper = self._device.architecture == 90
        for self.family, cases in [("hopper", ATTENTION * is_hopper), ("portable", ATTENTION + PORTABLE_ONLY)]:
            for *arrays, options in map(Case.build, cases):
                check(self, *arrays, **options) if checked else self.results(*arrays, **options)
        for self.family, cases in [("auto", CACHES), ("portable", CACHES[2:3])]:
            for *arrays, options in map(CacheCase.decode, cases):
                check_decode(self, *arrays, **options) if checked else self.decode(*arrays, **options)
            for *arrays, options in map(CacheCase.append, cases):
                check_append(self, *arrays, **options) if checked else self.append(*arrays, **options)
        for parts in map(MergeCase.build, MERGES):
            merged = self.merge(*parts)
            if checked:
                assert_merged(*merged, *parts)
        wanted = {path.stem for path in (SOURCES / "kernels").glob("*.cu") if is_hopper or "hopper" not in path.stem}
        assert self.launched == wanted, f"never launched: {sorted(wanted - self.launched)}"
        return f"launched all {len(wanted)} kernels" + ", and their results are right" * checked


def run_nothing(problem, views, device):
    specs = problem.arrays.values()
    values = [view if spec.on_host else view.ctypes.data for spec, view in zip(specs, views, strict=True)]
    _gpu.plan(problem, device).launch(values, 256, 0)


def run_on_gpu(problem, views, device):
    from cupy.cuda import runtime

    plan, values, written = _gpu.plan(problem, device), [], []
    allocations = [runtime.malloc(max(plan.workspace_bytes, 1))]
    for (name, spec), view in zip(problem.arrays.items(), views, strict=True):
        if spec.on_host:
            values.append(view)
            continue
        low, high = _values.extent(spec)
        host, size = view.ctypes.data + low, high - low
        allocations.append(runtime.malloc(max(host % 16 + size, 1)))
        start = allocations[-1] + host % 16
        if name not in written_arrays(problem) or isinstance(problem, Append):
            runtime.memcpy(start, host, size, runtime.memcpyHostToDevice)
        if name in written_arrays(problem):
            written.append((host, start, size))
        values.append(start - low)
    plan.launch(values, allocations[0], 0)
    runtime.deviceSynchronize()
    for span in written:
        runtime.memcpy(*span, runtime.memcpyDeviceToHost)
    for allocation in allocations:
        runtime.free(allocation)


def rewritten(source, tool):
    for pattern, replacement in REWRITES.get(tool, {}).items():
        source = re.sub(pattern, replacement, source)
    return source


def compile_all(tools):
    card = _gpu.device(0)
    idle, target = IdleDevice(), compiler.target(card.architecture)
    idle.architecture, idle.shared_bytes = card.architecture, card.shared_bytes
    Watched(idle, run_nothing).run_all(checked=False)
    sources = {rewritten(program.source(), tool) for program in idle.programs.values() for tool in tools}
    compiler.build_all(list(sources), target)
    print(f"compiled {len(sources)} variants", flush=True)


def sanitize(executable, tools, logs):
    """Whether all are clean."""
    logs.mkdir(parents=True, exist_ok=True)

    def run(tool):
        # cuflash checks each call of the driver itself, and libraries probe it with calls that are meant to fail.
        flags = ["--tool", tool, *TOOLS[tool], "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [executable, *flags, "--show-backtrace", "device", sys.executable, __file__, "--bare", "gpu"]
        command += ["--rewrite-for", tool]
        path = logs / f"{tool}.txt"
        with path.open("w") as log:
            status = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=False).returncode
        lines = path.read_text().splitlines()
        shown = lines if len(lines) < 24 else [*lines[:18], f"... the rest is in {path}", *lines[-4:]]
        print("\n  ".join([f"{tool}: {'FAILED' if status else 'clean'}", *shown]), flush=True)
        return status == 0

    with ThreadPoolExecutor(len(tools)) as pool:
        return all(list(pool.map(run, tools)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "sanitize", help="the folder for the reports")
    parser.add_argument("--bare", choices=["gpu", "emulator"], help="only run the kernels there, with no sanitizer")
    parser.add_argument("--rewrite-for", choices=TOOLS, help="with --bare: the form of the kernels that this tool gets")
    options = parser.parse_args()
    if options.bare:
        source = Program.source
        Program.source = lambda *arguments: rewritten(source(*arguments), options.rewrite_for)
        place = (_gpu.Device(0), run_on_gpu) if options.bare == "gpu" else (emulator.EmulatedDevice(), emulator.run)
        print(Watched(*place).run_all())
        return
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    executable = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit / "bin")
    if executable is None:
        sys.exit("compute-sanitizer is neither on the PATH nor in $CUDA_HOME/bin; it comes with the CUDA toolkit")
    compile_all(options.tools)
    sys.exit(0 if sanitize(executable, options.tools, options.logs) else 1)


if __name__ == "__main__":
    main()
