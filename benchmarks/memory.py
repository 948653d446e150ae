"""Peak memory and time of causal forward + backward as the sequence grows, with rows checked against float32."""

import math
from collections.abc import Sequence

import torch

import cuflash
from benchmarks import entrants
from benchmarks.cases import Case
from benchmarks.report import Report
from benchmarks.timing import DEVICE, peak_mib, time_ms

HEADS = 2
DIM = 64
CHECKED_ROWS = 48
LONGEST_STORED = 1 << 15  # standard attention takes 17 GiB there
ERROR_LIMIT = 2e-2  # of the worst single row, in bfloat16


def run(report: Report, backend: str, lengths: Sequence[int] = (1 << 13, 1 << 15, 1 << 16, 1 << 20)) -> None:
    title = (
        f"Causal forward + backward, {HEADS} heads of size {DIM}: memory beyond the inputs, and the worst row's error"
    )
    columns = {"tokens": (">8", "d"), "ms": (">9", ".2f")}
    columns |= dict.fromkeys(("forward_mib", "out_lse_mib", "peak_mib", "standard_mib"), (">12", ".2f"))
    report.table("memory", title, columns | dict.fromkeys(("out", "dq", "dk", "dv"), (">8", ".1e")))
    for length in lengths:
        with report.attempt(f"{length} tokens"):
            _measure(report, backend, length)


def _measure(report: Report, backend: str, length: int) -> None:
    case = Case("memory", 1, length, HEADS, HEADS, DIM)
    q, k, v, dout = case.inputs()
    results: dict[str, torch.Tensor] = {}

    def forward() -> tuple[torch.Tensor, torch.Tensor]:
        return cuflash.attention(q, k, v, causal=True, return_lse=True, backend=backend)

    def step() -> None:
        out, lse = forward()
        dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True, backend=backend)
        results.update(out=out, lse=lse, dq=dq, dk=dk, dv=dv)

    sizes = {"peak_mib": peak_mib(step), "forward_mib": peak_mib(forward)}
    sizes["out_lse_mib"] = (results["out"].nbytes + results["lse"].nbytes) / 2**20
    if length <= LONGEST_STORED:
        standard, leaves = entrants.with_stored_scores(case), [array.detach().requires_grad_() for array in (q, k, v)]
        sizes["standard_mib"] = peak_mib(lambda: torch.autograd.grad(standard(*leaves), leaves, dout))
    errors = _row_errors(q, k, v, dout, results)
    results.clear()  # so that the timed step finds its memory in torch's cache
    report.row(tokens=length, ms=time_ms(step, 1), **sizes, **errors)
    if not all(error < ERROR_LIMIT for error in errors.values()):
        raise AssertionError(f"WRONG RESULT, relative errors {errors}")


def _row_errors(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dout: torch.Tensor, results: dict[str, torch.Tensor]
) -> dict[str, float]:
    """Row by row, because the first rows are so much larger that one norm over all would hide the others."""
    length, scale = q.shape[1], DIM**-0.5
    q, k, v, dout, out = (array[0].transpose(0, 1).float() for array in (q, k, v, dout, results["out"]))
    positions = torch.arange(length, device=DEVICE)
    # The first queries see so few keys that their dq is next to nothing, and has no relative error to speak of.
    rows = torch.linspace(16, length - 1, CHECKED_ROWS, dtype=torch.float64).long().to(DEVICE)

    # Some queries against every key.
    weights = (scale * q[:, rows] @ k.mT).masked_fill_(positions > rows[:, None], -math.inf).softmax(-1)
    truth = {"out": weights @ v}
    delta = (dout[:, rows] * truth["out"]).sum(-1, keepdim=True)
    truth["dq"] = scale * (weights * (dout[:, rows] @ v.mT - delta)) @ k

    # Some keys against every query. That takes every query's out and lse, which is too much for float32 at a
    # million tokens. The kernel's serve: the rows above vouch for them.
    scores = (scale * k[:, rows] @ q.mT).masked_fill_(positions < rows[:, None], -math.inf)
    weights = (scores - results["lse"][0, :, None]).exp_()
    truth["dv"] = weights @ dout
    truth["dk"] = scale * (weights * (v[:, rows] @ dout.mT - (dout * out).sum(-1)[:, None])) @ q

    return {
        name: float(((results[name][0, rows].transpose(0, 1) - right).norm(dim=-1) / right.norm(dim=-1)).max())
        for name, right in truth.items()
    }
