"""The bytes that cross the card's memory bus, beside standard attention's. Nsight Compute counts them."""

import csv
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import cases, checked, entrants
from benchmarks.report import Report

CASE = "^d128-causal-4k$"
ENTRANTS = {"cuflash": entrants.cuflash, "standard": entrants.with_stored_scores}
COUNTERS = {"dram__bytes_read.sum": "read_mb", "dram__bytes_write.sum": "written_mb"}

# A kernel that does nothing comes before each call, and tells their kernels apart in the profile.
_mark = functools.partial(torch.cuda._sleep, 1)
_MARK_NAME = "spin_kernel"


def run(report: Report, backend: str) -> None:
    columns = {"entrant": ("<10", ""), "stage": ("<5", ""), "kernels": (">8", "d")}
    columns |= dict.fromkeys(COUNTERS.values(), (">11", ".0f"))
    report.table("traffic", f"Memory traffic of {CASE.strip('^$')}", columns)
    calls = itertools.product(ENTRANTS, ("fwd", "bwd"))
    for (entrant, stage), totals in zip(calls, totals_by_call(_profile(backend)), strict=True):
        report.row(entrant=entrant, stage=stage, **totals)


def totals_by_call(profile: str) -> list[dict[str, float]]:
    """`profile` is a table with a line for each counter of each kernel, among the profiler's own messages."""
    lines = csv.DictReader(line for line in profile.splitlines() if line.startswith('"'))
    calls: list[dict[str, float]] = []
    for (_, kernel), counters in itertools.groupby(lines, lambda line: (line["ID"], line["Kernel Name"])):
        if _MARK_NAME in kernel:
            calls.append(dict.fromkeys(("kernels", *COUNTERS.values()), 0))
            continue
        calls[-1]["kernels"] += 1
        for line in counters:
            calls[-1][COUNTERS[line["Metric Name"]]] += float(line["Metric Value"].replace(",", "")) / 1e6
    return calls


def _profile(backend: str) -> str:
    if (ncu := shutil.which("ncu")) is None:
        raise RuntimeError("this part needs ncu, which comes with the CUDA toolkit, on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "profile.csv"
        command = [ncu, "--csv", "--print-units", "base", "--log-file", str(log), "--metrics", ",".join(COUNTERS)]
        command += ["--profile-from-start", "off", "--cache-control", "none", "--clock-control", "none"]
        status = subprocess.run([*command, sys.executable, "-m", __name__, backend], check=False).returncode
        if status:
            raise RuntimeError(f"ncu ended with status {status}: {log.read_text() if log.exists() else ''}")
        return log.read_text()


def _make_calls(backend: str) -> None:
    (case,) = cases.select(CASE, backend)
    inputs = case.inputs()
    truth = checked.expected(case, inputs)
    calls = [call for entrant in ENTRANTS.values() for _, call in checked.stages(case, entrant(case), inputs, truth)]
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        for call in calls:
            _mark()
            call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    _make_calls(sys.argv[1])
