"""Whether cost follows what is visible: equal documents in one sequence, beside full attention over it."""

import functools
from dataclasses import replace

import torch

import cuflash
from benchmarks import checked
from benchmarks.cases import Case
from benchmarks.report import Report
from benchmarks.timing import DEVICE, Call, race

DOCUMENTS = 16


def run(report: Report, backend: str, tokens: int = 16384, heads: int = 32, dim: int = 128) -> None:
    case, size = Case("documents", 1, tokens, heads, heads, dim, causal=False), tokens // DOCUMENTS
    start = torch.arange(tokens, device=DEVICE, dtype=torch.int32) // size * size
    # Each spelling's options, and the number of keys that its last query sees.
    spellings = {
        "full": ({}, tokens),
        "key_range": ({"key_range": (start[None], start[None] + size)}, size),
        "mask": ({"mask": start[:, None] == start}, size),
    }
    title = f"{DOCUMENTS} documents in {tokens} tokens, {heads} heads of size {dim}"
    columns = {"spelling": ("<10", ""), "stage": ("<5", ""), "ms": (">8", ".3f"), "speedup": (">8", ".1f")}
    report.table("documents", title, columns)

    inputs = case.inputs()
    calls: dict[str, dict[str, Call]] = {"fwd": {}, "bwd": {}}
    for name, (options, visible) in spellings.items():
        with report.attempt(name):
            attend = functools.partial(cuflash.attention, backend=backend, **options)
            truth = checked.expected(replace(case, seq=visible), inputs)
            for stage, call in checked.stages(case, attend, inputs, truth):
                calls[stage][name] = call
    for stage, entered in calls.items():
        times = race(entered)
        for name, ms in times.items():
            report.row(spelling=name, stage=stage, ms=ms, speedup=times["full"] / ms if "full" in times else None)
