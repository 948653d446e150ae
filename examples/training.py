"""Trains one model three times: with cuflash, with torch's attention, and with torch's under another seed."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from examples.model import Attention, Transformer

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
IGNORED = -100  # a target that adds no loss
UNTIMED_STEPS = 3  # These compile kernels and fill the allocator's cache.
CURVE_POINTS = 10


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    lengths: Tensor | None = None


class Run(NamedTuple):
    curve: Tensor  # the mean loss of each stretch of steps
    tokens_per_second: float
    peak_mib: float | None


# Turns excerpts of the text, one byte longer than the context, into a batch.
Task = Callable[[Tensor, torch.Generator], Batch]


def compare(task: Task, ours: Attention, theirs: Attention, arguments: Sequence[str] | None = None) -> dict[str, Run]:
    options = parse(arguments)
    text = torch.frombuffer(bytearray(options.text), dtype=torch.uint8).to(DEVICE).long()
    print(f"{torch.cuda.get_device_name() + ', bfloat16' if ON_GPU else 'CPU, float32'}; {len(text)} bytes of text")
    print(f"{options.layers} layers of {options.heads} heads; batches of {options.batch} x {options.context} tokens")
    runs = {}
    for name, attention, seed in (("cuflash", ours, 0), ("torch", theirs, 0), ("torch, new seed", theirs, 1)):
        print(f"training with {name} ...", flush=True)
        runs[name] = train(task, attention, seed, text, options)
    show(runs, options.steps)
    return runs


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="any text file (default: Python's own language reference)")
    sizes = {"steps": (300, 200), "batch": (16, 8), "context": (1024, 128), "layers": (4, 2), "heads": (4, 2)}
    for name, (on_gpu, on_cpu) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=on_gpu if ON_GPU else on_cpu, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.steps < CURVE_POINTS or min(getattr(options, name) for name in sizes) < 1:
        parser.error(f"--steps must be at least {CURVE_POINTS}, and the other sizes at least 1")
    try:
        options.text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text cannot be read: {error}")
    if len(options.text) <= options.context:
        parser.error(f"--text must be longer than the context of {options.context} bytes, got {len(options.text)}")
    return options


def train(task: Task, attention: Attention, seed: int, text: Tensor, options: argparse.Namespace) -> Run:
    torch.manual_seed(seed)
    # Batches have a generator of their own, because the two attentions draw differently for their dropout.
    generator = torch.Generator(DEVICE).manual_seed(1000 + seed)
    model = Transformer(attention, options.layers, options.heads, options.context).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1), 2 * (options.steps - step), options.steps) / options.steps
    )
    excerpts = text.unfold(0, options.context + 1, 1)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()

    losses = []
    for step in range(options.steps):
        if step == UNTIMED_STEPS:
            start = clock()
        chosen = torch.randint(len(excerpts), (options.batch,), device=DEVICE, generator=generator)
        batch = task(excerpts[chosen], generator)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            logits = model(batch.tokens, batch.lengths)
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), batch.targets.flatten(), ignore_index=IGNORED
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())

    rate = (options.steps - UNTIMED_STEPS) * options.batch * options.context / (clock() - start)
    curve = torch.stack([part.mean() for part in torch.stack(losses).cpu().tensor_split(CURVE_POINTS)])
    return Run(curve, rate, torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else None)


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def show(runs: dict[str, Run], steps: int) -> None:
    def line(label: str, cells: Sequence[str]) -> None:
        print(f"{label:22}" + "".join(f"{cell:>17}" for cell in cells))

    print()
    line("", list(runs))
    for point, part in enumerate(torch.arange(1, steps + 1).tensor_split(CURVE_POINTS)):
        line(f"loss, steps {part[0]}-{part[-1]}", [f"{run.curve[point]:.4f}" for run in runs.values()])
    line("tokens a second", [f"{run.tokens_per_second:,.0f}" for run in runs.values()])
    if ON_GPU:
        line("peak memory, MiB", [f"{run.peak_mib:,.0f}" for run in runs.values()])
    line("mean gap to torch", [f"{(run.curve - runs['torch'].curve).abs().mean():.4f}" for run in runs.values()])
