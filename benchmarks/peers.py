"""Forward and backward throughput, beside every peer that is installed."""

import itertools
import statistics

import torch

from benchmarks import cases, checked
from benchmarks.cases import Case
from benchmarks.entrants import ENTRANTS, installed
from benchmarks.report import Report
from benchmarks.timing import Call, race


def run(report: Report, backend: str, only: str = "", entrants: str | None = None, sustained: bool = False) -> None:
    names = entrants.split(",") if entrants else installed()
    if absent := set(names) - set(installed()):
        raise ValueError(f"the entrants here are {', '.join(installed())}; got {', '.join(sorted(absent))}")
    chosen = cases.select(only, backend)
    title = f"TFLOP/s (torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}); ratio: cuflash / best peer"
    columns = {"progress": (">8", ""), "case": ("<20", ""), "stage": ("<5", "")}
    report.table("peers", title, columns | dict.fromkeys(names, (">9", ".0f")) | {"ratio": (">6", ".2f")})
    for number, case in enumerate(chosen, 1):
        with report.attempt(case.name):
            _race(report, case, names, sustained, f"{number}/{len(chosen)}")
    _summarize(report)


def _race(report: Report, case: Case, names: list[str], sustained: bool, progress: str) -> None:
    inputs = case.inputs()
    truth = checked.expected(case, inputs)
    calls: dict[str, dict[str, Call]] = {"fwd": {}, "bwd": {}}
    for name in names:
        with report.attempt(f"{case.name}, {name}", essential=name == "cuflash"):
            if attend := ENTRANTS[name](case):
                for stage, call in checked.stages(case, attend, inputs, truth):
                    calls[stage][name] = call
    for stage, entered in calls.items():
        times = race(entered, sustained)
        others = [ms for name, ms in times.items() if name != "cuflash"]
        ratio = min(others) / times["cuflash"] if others and "cuflash" in times else None
        rates = {name: case.flops(stage) / ms / 1e9 for name, ms in times.items()}
        report.row(progress=progress, case=case.name, stage=stage, **rates, ratio=ratio, ms=times)


def _summarize(report: Report) -> None:
    rows = report.tables["peers"]
    columns = {"cases": ("<8", ""), "stage": ("<5", ""), "compared": (">9", "")}
    report.table("summary", "Ratios", columns | dict.fromkeys(("geomean", "worst"), (">8", ".3f")))
    for extras, stage in itertools.product((False, True), ("fwd", "bwd")):
        group = [row for row in rows if row["stage"] == stage and row["case"].startswith("with-") == extras]
        if ratios := [row["ratio"] for row in group if row["ratio"]]:
            report.row(
                cases="with-*" if extras else "plain",
                stage=stage,
                compared=f"{len(ratios)} of {len(group)}",
                geomean=statistics.geometric_mean(ratios),
                worst=min(ratios),
            )
