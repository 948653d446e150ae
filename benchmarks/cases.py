"""The shapes and options that are timed, and their inputs."""

import functools
import itertools
import re
from dataclasses import dataclass, replace

import torch

from benchmarks.timing import DEVICE

_OPTIONS = ("packed", "window", "dropout", "softcap", "bias", "deterministic")


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    seq: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = True
    v_dim: int | None = None
    packed: bool = False  # sequences of seq / 64 to seq tokens, end to end
    window: int | None = None  # keys visible to the left of the query
    dtype: str = "bfloat16"
    dropout: float = 0.0
    softcap: float | None = None
    bias: bool = False  # one (1, heads, seq, seq) bias that needs no gradient
    deterministic: bool = False
    backend: str = "auto"  # cuflash's

    def features(self) -> set[str]:
        """What an entrant must offer beyond plain bfloat16 attention."""
        return {name for name in _OPTIONS if getattr(self, name)} | ({self.dtype} - {"bfloat16"})

    def lengths(self) -> list[int]:
        if not self.packed:
            return [self.seq] * self.batch
        spread = torch.rand(self.batch, generator=torch.Generator().manual_seed(1))
        return [max(1, int(self.seq * 64.0 ** -float(share))) for share in spread]

    def flops(self, stage: str = "fwd") -> float:
        """Counts visible (query, key) pairs only, and the backward pass as 2.5 forward passes."""

        def pairs(length: int) -> int:
            reach = min(length, length if self.window is None else self.window + 1)
            return reach * (reach + 1) // 2 + (length - reach) * reach if self.causal else length * length

        forward = 2.0 * self.heads * (self.dim + (self.v_dim or self.dim)) * sum(map(pairs, self.lengths()))
        return forward * {"fwd": 1.0, "bwd": 2.5}[stage]

    def inputs(self) -> list[torch.Tensor]:
        """Normal random q, k, v and dout, heads after tokens."""
        tokens = (sum(self.lengths()),) if self.packed else (self.batch, self.seq)
        v_dim = self.v_dim or self.dim
        tails = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, v_dim), (self.heads, v_dim)
        return [_normal((*tokens, *tail), self.dtype) for tail in tails]

    def offsets(self) -> torch.Tensor | None:
        if not self.packed:
            return None
        return torch.tensor([0, *itertools.accumulate(self.lengths())], device=DEVICE, dtype=torch.int32)


@functools.lru_cache(maxsize=1)
def bias_of(case: Case) -> torch.Tensor | None:
    """Remembered, so that all entrants and the check see the same one."""
    return _normal((1, case.heads, case.seq, case.seq), case.dtype) if case.bias else None


def _normal(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=getattr(torch, dtype))


def _grid_case(dim: int, causal: bool, seq: int) -> Case:
    """16k tokens of a model that is 2048 wide, as in the FlashAttention papers."""
    name = f"d{dim}-{'causal' if causal else 'full'}-{seq // 1024}k"
    return Case(name, 16384 // seq, seq, 2048 // dim, 2048 // dim, dim, causal)


CASES = (
    *itertools.starmap(_grid_case, itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384))),
    Case("gpt2-1k", 32, 1024, 12, 12, 64),
    Case("vit-197", 256, 197, 12, 12, 64, causal=False),
    Case("llama-gqa-8k", 2, 8192, 32, 8, 128),
    Case("window1k-gqa-8k", 2, 8192, 32, 8, 128, window=1023),
    Case("d192v128-4k", 2, 4096, 32, 32, 192, v_dim=128),
    Case("packed-gqa", 24, 4096, 32, 8, 128, packed=True),
    Case("with-dropout-d64", 8, 2048, 32, 32, 64, dropout=0.1),
    Case("with-dropout-d128", 4, 4096, 16, 16, 128, dropout=0.1),
    Case("with-softcap", 4, 4096, 16, 16, 128, softcap=2.0),
    Case("with-bias", 8, 2048, 16, 16, 64, causal=False, bias=True),
    Case("with-deterministic", 4, 4096, 16, 16, 128, deterministic=True),
    Case("with-float32", 4, 2048, 16, 16, 64, dtype="float32"),
)


def select(pattern: str, backend: str = "auto") -> list[Case]:
    """The cases whose names match a regular expression."""
    chosen = [replace(case, backend=backend) for case in CASES if re.search(pattern, case.name)]
    if not chosen:
        raise ValueError(f"no case matches {pattern!r}; they are {', '.join(case.name for case in CASES)}")
    return chosen
