"""What a repeated call costs the host, beside torch's own attention."""

import functools
import statistics

import torch
from torch.nn.functional import scaled_dot_product_attention

import cuflash
from benchmarks.report import Report
from benchmarks.timing import DEVICE, Call, host_ms, synchronize

SHAPE = (1, 2, 128, 64)
ROUNDS = 15


def run(report: Report, backend: str, burst: int = 200) -> None:
    """A burst is far shorter than the driver's queue, so no launch waits for the GPU."""
    columns = {"call": ("<32", ""), "median_us": (">10", ".1f"), "least_us": (">10", ".1f")}
    report.table("host_time", f"Host time of one causal call on float16 {SHAPE}", columns)
    tensors = [torch.randn(SHAPE, device=DEVICE, dtype=torch.float16) for _ in "qkv"]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    ours = functools.partial(cuflash.attention, causal=True, layout="bhsd", backend=backend)
    theirs = functools.partial(scaled_dot_product_attention, is_causal=True)
    calls: dict[str, Call] = {}

    def enter(name: str, call: Call) -> None:
        with report.attempt(name):
            call()
            calls[name] = call

    enter("torch's attention", functools.partial(theirs, *tensors))
    enter("cuflash from torch", functools.partial(ours, *tensors))
    if DEVICE == "cuda":
        import cupy

        enter("cuflash from CuPy", functools.partial(ours, *(cupy.asarray(x.cpu().numpy()) for x in tensors)))
    enter("torch's attention, autograd on", functools.partial(theirs, *leaves))
    enter("cuflash from torch, autograd on", functools.partial(ours, *leaves))

    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            synchronize()
            times[name].append(host_ms(call, burst) * 1e3)
    for name, rounds in times.items():
        report.row(call=name, median_us=statistics.median(rounds), least_us=min(rounds))
