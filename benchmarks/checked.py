"""Calls that are ready to be timed: each has first given the right result, against float32 on one KV head."""

import math
from collections.abc import Iterator, Sequence

import torch

from benchmarks.cases import Case, bias_of
from benchmarks.entrants import Attention
from benchmarks.timing import Call

_ERROR_LIMITS = {"bfloat16": 1e-2, "float32": 2e-5}

Tensors = Sequence[torch.Tensor]


def stages(case: Case, attend: Attention, inputs: Tensors, truth: Tensors) -> Iterator[tuple[str, Call]]:
    """The forward call, and then the backward one: an entrant that lacks the second keeps the first."""
    *plain, dout = inputs
    check(case, [attend(*plain)], truth[:1])
    yield "fwd", lambda: attend(*plain)

    leaves = [array.detach().requires_grad_() for array in plain]
    out = attend(*leaves)

    def backward() -> Tensors:
        return torch.autograd.grad(out, leaves, dout, retain_graph=True)

    check(case, backward(), truth[1:])
    yield "bwd", backward


def expected(case: Case, inputs: Tensors) -> list[torch.Tensor]:
    """out, dq, dk and dv of the last KV head in the last sequence, without dropout."""
    group, length = case.heads // case.kv_heads, case.lengths()[-1]
    q, k, v, dout = (
        _tail(array, length, heads).transpose(0, 1).requires_grad_()
        for array, heads in zip(inputs, (group, 1, 1, group), strict=True)
    )
    out = attended(case, q, k, v)
    return [result.detach().transpose(0, 1) for result in (out, *torch.autograd.grad(out, (q, k, v), dout))]


def attended(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slope: float = 0.0) -> torch.Tensor:
    """For the query heads of the last KV head, which come before the tokens. The queries are the newest of those.

    With causality, ALiBi may give them all one `slope`.
    """
    (group, count, _), length = q.shape, k.shape[-2]
    scores = q @ k.mT / math.sqrt(case.dim)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if (bias := bias_of(case)) is not None:
        scores = scores + bias[0, -group:]
    if case.causal:
        positions = torch.arange(length, device=q.device)
        behind, reach = positions[-count:, None] - positions, length if case.window is None else case.window
        scores = (scores - slope * behind).masked_fill((behind < 0) | (behind > reach), -math.inf)
    return scores.softmax(-1) @ v


def check(case: Case, results: Tensors, truth: Tensors) -> None:
    noise = math.sqrt(case.dropout / (1 - case.dropout))  # what dropout alone adds to the error
    for result, right in zip(results, truth, strict=True):
        error = float((_tail(result, *right.shape[:2]) - right).norm() / right.norm())
        if not 0.5 * noise <= error < _ERROR_LIMITS[case.dtype] + 1.5 * noise:
            raise AssertionError(f"WRONG RESULT, relative error {error:.3g}")


def _tail(array: torch.Tensor, tokens: int, heads: int) -> torch.Tensor:
    """The last tokens of the last heads, in float32."""
    return (array if array.ndim == 3 else array[-1])[-tokens:, -heads:].detach().float()
