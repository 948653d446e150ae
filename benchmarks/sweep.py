"""Times other tilings beside the chosen one: they are built in parallel, checked, and raced in one run.

    python -m benchmarks.sweep --only '^d128-causal' --stage fwd tile_keys=96 stages=2,outbox_columns=0

A variant sets fields of the tuples in cuflash/_gpu/hopper_tiling/ or portable_tiling.py, in every launch of the pass.
"""

import argparse
import ast
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import cases, checked, entrants, timing
from benchmarks.report import Report
from cuflash import BackendError, _call, _gpu, attention_backward
from cuflash._arrays import _torch_memory
from cuflash._gpu import compiler, hopper, hopper_choice, hopper_tiling, portable_tiling
from cuflash._gpu.source import Program


@contextlib.contextmanager
def retiled(backend: str, stage: str, variant: str) -> Iterator[None]:
    pairs = [setting.split("=") for setting in variant.split(",") if variant != "default"]
    changes = {name: ast.literal_eval(value) for name, value in pairs}
    module = {"hopper": hopper_tiling, "portable": portable_tiling}[backend]
    name = {"fwd": "forward", "bwd": "backward"}[stage]
    choose = getattr(module, name)

    def changed(*arguments: Any, **keywords: Any) -> Any:
        chosen = choose(*arguments, **keywords)
        return [one._replace(**changes) for one in chosen] if isinstance(chosen, list) else chosen._replace(**changes)

    def chosen_way(builder: Any, ways: Any = hopper._backward_ways) -> Any:
        """The variant may not suit the way that a case's lengths do not choose, so that one is not compiled."""
        return [ways(builder)[-1 if hopper_choice.sees_few_keys(builder) else 0]]

    def chosen_tiling(builder: Any, tilings: Any = hopper._forward_tilings) -> Any:
        """Nor may it suit the other heights of a forward tile."""
        with mock.patch.object(module, name, choose):
            chosen = hopper_choice.fastest(builder, tilings(builder))
        return [chosen._replace(**changes) if stage == "fwd" else chosen]

    _forget_plans()
    try:
        with (
            mock.patch.object(module, name, changed),
            mock.patch.multiple(hopper, _backward_ways=chosen_way, _forward_tilings=chosen_tiling),
        ):
            yield
    finally:
        _forget_plans()


def _forget_plans() -> None:
    _call.prepare.cache_clear()
    _torch_memory._shortcuts.cache_clear()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+", metavar="FIELD=VALUE[,...]")
    parser.add_argument("--only", required=True, metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--stage", choices=("fwd", "bwd"), default="fwd")
    parser.add_argument("--backend", choices=("hopper", "portable"), default="hopper")
    options = parser.parse_args()
    report = Report(torch.cuda.get_device_name())
    sweep(report, options.only, options.backend, options.stage, ["default", *options.variants])
    return 1 if report.failures else 0


def sweep(report: Report, only: str, backend: str, stage: str, variants: list[str]) -> None:
    def results(case: cases.Case, inputs: list[torch.Tensor]) -> timing.Call:
        *arrays, dout = inputs
        attend: Any = entrants.cuflash(case)
        if stage == "fwd":
            return lambda: [attend(*arrays)]
        options = attend.keywords | ({"seed": 0} if case.dropout else {})
        out, lse = attend(*arrays, return_lse=True, **options)
        return lambda: list(attention_backward(dout, *arrays, out, lse, **options))

    chosen, sources = cases.select(only, backend), set()

    def record(_: _gpu.Device, program: Program) -> Any:
        sources.add(program.source())
        return lambda *_: None

    with mock.patch.multiple(_gpu.Device, load=record, preload=mock.DEFAULT):
        for case in chosen:
            inputs = case.inputs()
            for variant in variants:
                with retiled(backend, stage, variant):
                    results(case, inputs)()
    with contextlib.suppress(BackendError):  # a variant that fails is reported when it is used
        compiler.build_all(list(sources), compiler.target(_gpu.device(0).architecture))

    columns = {variant: (f">{max(len(variant), 7)}", ".0f") for variant in variants}
    report.table("sweep", f"TFLOP/s, {stage}", {"case": ("<20", ""), **columns})
    for case in chosen:
        inputs, graphs = case.inputs(), {}
        truth = checked.expected(case, inputs)
        for variant in variants:
            # A graph keeps its plan's kernels, so all variants can be raced side by side.
            with report.attempt(f"{case.name}, {variant}"), retiled(backend, stage, variant):
                call, graph = results(case, inputs), torch.cuda.CUDAGraph()
                checked.check(case, call(), truth[:1] if stage == "fwd" else truth[1:])
                with torch.cuda.graph(graph):
                    call()
                graphs[variant] = graph, call
        times = timing.race({variant: graph.replay for variant, (graph, _) in graphs.items()})
        report.row(case=case.name, **{variant: case.flops(stage) / ms / 1e9 for variant, ms in times.items()})


if __name__ == "__main__":
    sys.exit(main())
