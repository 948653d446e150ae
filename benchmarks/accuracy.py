"""The error against float64 on the same inputs, for each dtype: of cuflash, standard attention and the peers."""

import dataclasses
from collections.abc import Iterator

import torch

from benchmarks import checked, entrants
from benchmarks.cases import Case
from benchmarks.report import Report

RESULTS = ("out", "dq", "dk", "dv")


def run(report: Report, backend: str, tokens: int = 2048) -> None:
    columns = {"dtype": ("<9", ""), "entrant": ("<10", "")}
    columns |= {f"{name}_{kind}": (">9", ".2e") for kind in ("norm", "max") for name in RESULTS}
    title = f"Causal, {tokens} tokens, head size 128, normal input: the error's norm over the result's, and its maximum"
    report.table("accuracy", title, columns)
    for dtype in ("bfloat16", "float16", "float32", "float64"):
        case = Case(dtype, 1, tokens, 4, 4, 128, dtype=dtype, backend=backend if dtype.endswith("16") else "auto")
        torch.manual_seed(0)
        inputs, standard = case.inputs(), entrants.with_stored_scores(case)
        exact = _results(standard, [array.double() for array in inputs])
        for name in _entrants(dtype):
            with report.attempt(f"{name} in {dtype}", essential=name in ("cuflash", "standard")):
                # A peer's kernel follows its inputs' dtype, and enters for the cases that are timed.
                timed = dataclasses.replace(case, dtype="bfloat16") if dtype == "float16" else case
                found = _results(standard if name == "standard" else entrants.ENTRANTS[name](timed), inputs)
                report.row(dtype=dtype, entrant=name, **dict(_errors(found, exact)))


def _entrants(dtype: str) -> list[str]:
    """In float64, standard attention is itself the yardstick."""
    peers = {"float64": [], "float32": ["standard", "efficient"]}.get(dtype, ["standard", "cudnn", "fa2", "fa4"])
    return [name for name in ("cuflash", *peers) if name in entrants.installed()]


def _results(attend: entrants.Attention, inputs: checked.Tensors) -> checked.Tensors:
    leaves = [array.detach().requires_grad_() for array in inputs[:3]]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[3])


def _errors(found: checked.Tensors, exact: checked.Tensors) -> Iterator[tuple[str, float]]:
    for name, result, right in zip(RESULTS, found, exact, strict=True):
        error = result.double() - right
        yield f"{name}_norm", float(error.norm() / right.norm())
        yield f"{name}_max", float(error.abs().max())
