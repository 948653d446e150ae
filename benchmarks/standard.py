"""A training step's attention, forward and backward together, beside attention that stores its scores."""

import functools

import torch

from benchmarks import cases, checked, entrants
from benchmarks.cases import Case
from benchmarks.report import Report
from benchmarks.timing import peak_mib, race


def run(report: Report, backend: str) -> None:
    columns = {"case": ("<16", "")} | dict.fromkeys(("cuflash_ms", "standard_ms", "speedup"), (">12", ".2f"))
    columns |= dict.fromkeys(("cuflash_mib", "standard_mib"), (">13", ".0f"))
    report.table("standard", "Forward + backward: time, and peak memory beyond the inputs", columns)
    for case in cases.select(r"^d(64|128)-causal-4k$", backend):
        with report.attempt(case.name):
            _compare(report, case)


def _compare(report: Report, case: Case) -> None:
    inputs = case.inputs()
    truth = checked.expected(case, inputs)
    leaves, dout = [array.detach().requires_grad_() for array in inputs[:3]], inputs[3]

    def step(attend: entrants.Attention) -> checked.Tensors:
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, dout)

    calls = {
        "cuflash": functools.partial(step, entrants.cuflash(case)),
        "standard": functools.partial(step, entrants.with_stored_scores(case)),
    }
    for call in calls.values():
        checked.check(case, call(), truth)
    times = race(calls)
    report.row(
        case=case.name,
        **{f"{name}_ms": ms for name, ms in times.items()},
        speedup=times["standard"] / times["cuflash"],
        **{f"{name}_mib": peak_mib(call) for name, call in calls.items()},
    )
