"""A Llama-shaped model of transformers on cuflash, beside attn_implementation="sdpa".

Times are by the wall clock, because generation is bound by the host. The weights are random, and each layer has the
sizes of Llama 3 8B.
"""

import itertools
import statistics
import time
from typing import Any

import torch
import transformers

from benchmarks import timing
from benchmarks.report import Report
from benchmarks.timing import DEVICE, synchronize
from cuflash.compat.transformers import register

LAYERS = 4
VOCABULARY = 1024
NEW_TOKENS = 24
MOST_SECONDS = 1.5  # of one call of `generate`
TOLERANCE = 0.1  # between two models in bfloat16; a wrong mask gives about 1


def run(report: Report, backend: str, tokens: int = 8192, context: int = 32768, heads: int = 32) -> None:
    if backend != "auto":
        raise ValueError(f"a model of transformers always runs on backend auto, got {backend}")
    columns = {"task": ("<40", ""), "sdpa_ms": (">9", ".3f"), "cuflash_ms": (">10", ".3f"), "ratio": (">6", ".2f")}
    report.table("llama", f"{LAYERS} Llama layers of width {128 * heads} in bfloat16, one sequence", columns)
    model, names = _model(heads, 2 * max(tokens, context)), ("sdpa", register())
    for task, measure, length in (("training", _training, tokens), ("generation", _generation, context)):
        with report.attempt(task):
            for row, times in measure(model, names, length).items():
                theirs, ours = (statistics.median(times[name]) for name in names)
                report.row(task=row, sdpa_ms=theirs, cuflash_ms=ours, ratio=theirs / ours)


def _model(heads: int, positions: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128 * heads,
        intermediate_size=448 * heads,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        max_position_embeddings=positions,
        initializer_range=(128 * heads) ** -0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _check(what: str, theirs: torch.Tensor, ours: torch.Tensor) -> None:
    error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
    if not error < TOLERANCE:
        raise AssertionError(f"WRONG RESULT: {what} differ from those with sdpa by {error:.3f} of their norm")


def _training(model: Any, names: tuple[str, str], length: int) -> dict[str, dict[str, list[float]]]:
    """Forward and backward, with no optimiser."""
    tokens = torch.randint(VOCABULARY, (1, length), device=DEVICE)

    def step(name: str) -> float:
        model.set_attn_implementation(name)
        model.zero_grad()
        synchronize()
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        synchronize()
        return (time.perf_counter() - start) * 1e3

    model.train()
    gradients = []
    for name in names:
        step(name)
        gradients.append(torch.cat([x.grad.flatten() for x in model.model.layers[0].self_attn.parameters()]))
    _check("the gradients", *gradients)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _, name in itertools.product(range(timing.ROUNDS), names):
        time.sleep(timing.PAUSE_MS / 1e3)
        times[name].append(step(name))
    model.zero_grad()
    return {f"training step, {length} tokens": times}


class _Clock:
    """A streamer. `generate` brings the prompt and then each token to the host, and hands it over."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter() * 1e3)

    def end(self) -> None:
        pass


def _generation(model: Any, names: tuple[str, str], context: int) -> dict[str, dict[str, list[float]]]:
    """The default cache grows with each token. Both sides remember shapes, so new and repeated ones are kept apart."""
    tokens = torch.randint(VOCABULARY, (1, context), device=DEVICE)

    def generate(name: str, length: int, count: int, **options: Any) -> Any:
        model.set_attn_implementation(name)
        prompt = tokens[:, :length]
        return model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, **options
        )

    def intervals(name: str, length: int, count: int, **options: Any) -> list[float]:
        generate(name, length, count, streamer=(clock := _Clock()), **options)
        return [later - earlier for earlier, later in itertools.pairwise(clock.times)]

    model.eval()
    # One token is left to choose, so that rounding cannot send the two down different paths.
    forced = {"suppress_tokens": list(range(1, VOCABULARY)), "output_logits": True, "return_dict_in_generate": True}
    logits = [generate(name, context - 2 * NEW_TOKENS, 2, **forced).logits for name in names]
    for step, pair in enumerate(zip(*logits, strict=True)):
        _check(f"the logits of token {step}", *pair)

    prompt, new, repeated = ({name: [] for name in names} for _ in range(3))
    for length, name in itertools.product((context - NEW_TOKENS, context), names):
        first = intervals(name, length, NEW_TOKENS, max_time=MOST_SECONDS)
        second = intervals(name, length, max(len(first), 2))
        prompt[name].append(second[0])
        new[name] += first[1:]
        repeated[name] += second[1:]
    rows = {
        f"prompt of {context} tokens": prompt,
        f"token at {context}, new lengths": new,
        f"token at {context}, repeated lengths": repeated,
    }
    return {row: times for row, times in rows.items() if all(times.values())}
