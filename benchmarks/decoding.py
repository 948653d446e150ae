"""Attention over a KV cache: single tokens beside the peers, and what raggedness, fp8 and long queries cost."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import cuflash
from benchmarks import checked, entrants
from benchmarks.cases import Case
from benchmarks.report import Report
from benchmarks.timing import DEVICE, Call, race

# Calls take turns on copies of the cache that together are this large, so that none is found in L2. It takes several
# even of a large cache, since the keys that a call prefetches outlast the rest there.
ROTATED_BYTES = 6e9


@dataclass(frozen=True)
class Batch:
    name: str
    lengths: tuple[int, ...]  # in the cache, the new tokens included
    tokens: int | tuple[int, ...] = 1  # new ones; a tuple packs them
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int | None = None
    fp8: bool = False
    window: int | None = None  # keys visible to the left of a query
    softcap: float | None = None
    slope: float = 0.0  # ALiBi's, for every head
    padding: int = 0  # first keys, which `key_range` hides

    def cache_bytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * self.dim * (2 if self.fp8 else 4)

    def counts(self) -> tuple[int, ...]:
        return self.tokens if isinstance(self.tokens, tuple) else (self.tokens,) * len(self.lengths)

    def options(self) -> dict[str, Any]:
        return {
            "window": None if self.window is None else (self.window, 0),
            "softcap": self.softcap,
            "alibi_slopes": torch.full((self.heads,), self.slope, device=DEVICE) if self.slope else None,
            "key_range": (self.padding, None) if self.padding else None,
        }

    def case(self) -> Case:
        """A single token sees every key, and not every peer aligns causality with the last one."""
        shape = len(self.lengths), self.lengths[-1], self.heads, self.kv_heads, self.dim
        return Case(self.name, *shape, causal=self.tokens != 1, window=self.window, softcap=self.softcap)


BESIDE_PEERS = (
    Batch("b1-8k", (8192,)),
    Batch("b1-128k", (131072,)),
    Batch("b16-8k", (8192,) * 16),
    Batch("b64-4k", (4096,) * 64),
    Batch("b256-1k", (1024,) * 256),
    Batch("mha-b8-4k", (4096,) * 8, kv_heads=32),
    Batch("mqa-b32-16k", (16384,) * 32, kv_heads=1),
    Batch("d64-b32-8k", (8192,) * 32, heads=64, dim=64),
    Batch("4tok-b16-8k", (8192,) * 16, tokens=4),
    Batch("page16-b64-4k", (4096,) * 64, page=16),
)

# The lengths in the cache, and how many tokens of each are new.
_PROMPT_SHAPES = {"prompts": ((8192,) * 2, 4096), "chunks": ((8192,) * 16, 512), "short": ((1024,) * 16, 1024)}
_PROMPT_CACHES = {
    "dense": (None, False),
    "page16": (16, False),
    "page1": (1, False),
    "fp8-page16": (16, True),
    "fp8-page1": (1, True),
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 2.0},
    "alibi": {"slope": 2**-8},
    "range": {"padding": 100},
    "both": {"softcap": 2.0, "slope": 2**-8},
}
# Widening fp8 leaves the least time to spare, so its prompts are also timed off the usual path.
_UNUSUAL_PROMPTS = (
    *(Batch(f"d{dim}", *_PROMPT_SHAPES["prompts"], dim=dim) for dim in (80, 96, 112, 144, 160, 192, 208, 224)),
    *(Batch(f"window-d{dim}", *_PROMPT_SHAPES["prompts"], dim=dim, window=1024) for dim in (64, 128, 256)),
    *(
        Batch(f"{name}-d{dim}", *_PROMPT_SHAPES["prompts"], dim=dim, **options)
        for name, options in _OPTIONS.items()
        for dim in (64, 128, 192, 256)
    ),
    *(Batch(f"mha-d{dim}", *_PROMPT_SHAPES["prompts"], 16, 16, dim) for dim in (64, 128, 256)),
    *(Batch(f"packed-d{dim}", (8192,) * 4, (2048,) * 4, dim=dim) for dim in (64, 128, 256)),
    Batch("softcap-short", *_PROMPT_SHAPES["short"], softcap=2.0),
    Batch("alibi-short", *_PROMPT_SHAPES["short"], slope=2**-8),
    Batch("group2-short", *_PROMPT_SHAPES["short"], 16),
    Batch("group2-window", *_PROMPT_SHAPES["prompts"], 16, window=1024),
    Batch("softcap-mha", *_PROMPT_SHAPES["prompts"], 16, 16, 256, softcap=2.0),
    Batch("alibi-mha", *_PROMPT_SHAPES["prompts"], 16, 16, 256, slope=2**-8),
    # These sizes widen the most padding, and their heads start amid sectors of memory.
    Batch("softcap-mha-d240", *_PROMPT_SHAPES["prompts"], 16, 16, 240, softcap=2.0),
    Batch("alibi-d240", *_PROMPT_SHAPES["prompts"], dim=240, slope=2**-8),
    Batch("alibi-mha-d240", *_PROMPT_SHAPES["prompts"], 16, 16, 240, slope=2**-8),
    Batch("alibi-window-d208", *_PROMPT_SHAPES["prompts"], dim=208, window=1024, slope=2**-8),
    Batch("window-d208", *_PROMPT_SHAPES["prompts"], dim=208, window=1024),
    Batch("group2-window-d112", *_PROMPT_SHAPES["prompts"], 16, dim=112, window=1024),
    Batch("softcap-window", *_PROMPT_SHAPES["prompts"], dim=256, window=1024, softcap=2.0),
    Batch("softcap-packed", (8192,) * 4, (2048,) * 4, dim=256, softcap=2.0),
)

# Each beside what it is held against: another batch, or `attention` on the same lengths.
COMPARED = (
    (Batch("ragged", (1024,) * 63 + (131072,), page=16), Batch("even", (3056,) * 64, page=16)),
    (Batch("fp8", (8192,) * 16, fp8=True), Batch("bfloat16", (8192,) * 16)),
    *(
        (Batch(f"{kind}-{name}-d{dim}", *shape, min(4096 // dim, 32), dim=dim, page=page, fp8=fp8), None)
        for kind, shape in _PROMPT_SHAPES.items()
        for name, (page, fp8) in _PROMPT_CACHES.items()
        for dim in (64, 128, 256)
    ),
    *(
        (replace(batch, name=f"fp8-page{page}-{batch.name}", page=page, fp8=True), None)
        for batch in _UNUSUAL_PROMPTS
        for page in (16, 1)
    ),
    (Batch("mixed-page16", (2048,) * 32 + (8192,) * 2, tokens=(1,) * 32 + (2048,) * 2, page=16), None),
)


def run(report: Report, backend: str) -> None:
    peers = [name for name in ("cudnn", "fa4", "fa2") if name in entrants.installed()] if DEVICE == "cuda" else []
    columns = {"case": ("<16", "")} | dict.fromkeys(("cuflash", *peers), (">8", ".0f")) | {"ratio": (">6", ".2f")}
    report.table("decoding", "Decoding: GB/s of the cache, which the peers always get dense", columns)
    for batch in BESIDE_PEERS:
        with report.attempt(batch.name):
            _beside_peers(report, batch, backend, peers)

    columns = {"case": ("<29", ""), "us": (">8", ".1f"), "against": (">10", ""), "its_us": (">8", ".1f")}
    report.table("caches", "Other batches and caches", columns | dict.fromkeys(("speed", "unrounded"), (">9", ".3f")))
    for batch, other in COMPARED:
        with report.attempt(batch.name):
            _compared(report, batch, other, backend)


def _compared(report: Report, batch: Batch, other: Batch | None, backend: str) -> None:
    """`attention` is faster on values that were rounded to fp8, so it gets unrounded ones too."""
    calls = {"own": _Data(batch).decode(backend)}
    calls["other"] = _Data(other).decode(backend) if other else _Data(batch).attention(backend)
    if batch.fp8 and not other:
        calls["unrounded"] = _Data(replace(batch, fp8=False)).attention(backend)
    us = {name: 1e3 * ms for name, ms in race(calls).items()}
    speeds = {"speed": us["other"] / us["own"], "unrounded": us["unrounded"] / us["own"] if "unrounded" in us else None}
    against = other.name if other else "attention"
    report.row(case=batch.name, us=us["own"], against=against, its_us=us["other"], **speeds)


def _beside_peers(report: Report, batch: Batch, backend: str, peers: list[str]) -> None:
    data = _Data(batch)
    calls = {"cuflash": data.decode(backend)}
    for name in peers:
        # torch's causal mask starts from the first key.
        if (name != "cudnn" or batch.tokens == 1) and (attend := entrants.ENTRANTS[name](batch.case())):
            with report.attempt(f"{batch.name} {name}", essential=False):
                calls[name] = data.checked_call(attend, data.dense())
    rates = {name: batch.cache_bytes() / 1e6 / ms for name, ms in race(calls).items()}
    best = max((rate for name, rate in rates.items() if name != "cuflash"), default=None)
    report.row(case=batch.name, **rates, ratio=best and rates["cuflash"] / best)


class _Data:
    """Normal random queries, and keys and values that lie end to end."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.packed = batch, isinstance(batch.tokens, tuple)
        q = torch.randn(sum(batch.counts()), batch.heads, batch.dim, device=DEVICE, dtype=torch.bfloat16)
        self.q = q if self.packed else q.unflatten(0, (len(batch.lengths), -1))
        rows = torch.randn(2, sum(batch.lengths), batch.kv_heads, batch.dim, device=DEVICE, dtype=torch.bfloat16)
        self.rows = rows.to(torch.float8_e4m3fn) if batch.fp8 else rows

    def dense(self) -> torch.Tensor:
        return self.rows.unflatten(1, (len(self.batch.lengths), -1))

    def decode(self, backend: str) -> Call:
        batch = self.batch
        lengths = torch.tensor(batch.lengths, device=DEVICE, dtype=torch.int32)
        options = batch.options() | ({"k_scale": 1.0, "v_scale": 1.0} if batch.fp8 else {})
        if self.packed:
            options["cu_seqlens_q"] = _offsets(batch.counts())
        if batch.page:
            pages = self.rows.unflatten(1, (-1, batch.page))
            order = torch.randperm(pages.shape[1], device=DEVICE)
            caches = pages.view(torch.uint8)[:, order.argsort()].view(pages.dtype)  # as bytes, for the sake of fp8
            entries = order.int().split([length // batch.page for length in batch.lengths])
            options["block_table"] = torch.nn.utils.rnn.pad_sequence(list(entries), batch_first=True)
        else:
            caches = self.dense()
        return self.checked_call(lambda q, k, v: cuflash.decode(q, k, v, lengths, backend=backend, **options), caches)

    def attention(self, backend: str) -> Call:
        attend = functools.partial(cuflash.attention, causal=True, backend=backend, **self.batch.options())
        rows = self.rows.to(self.q.dtype)
        if not self.packed:
            return self.checked_call(attend, rows.view(self.dense().shape))
        offsets = _offsets(self.batch.counts()), _offsets(self.batch.lengths)
        return self.checked_call(functools.partial(attend, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1]), rows)

    def checked_call(self, attend: Callable[..., Any], caches: torch.Tensor) -> Call:
        checked.check(self.batch.case(), [attend(self.q, *caches)], [self._expected()])
        count = math.ceil(ROTATED_BYTES / self.batch.cache_bytes())
        turns = itertools.cycle([tuple(caches.clone()) for _ in range(count)])
        return lambda: attend(self.q, *next(turns))

    def _expected(self) -> torch.Tensor:
        """The output of the last KV head in the last sequence."""
        batch, length, count = self.batch, self.batch.lengths[-1], self.batch.counts()[-1]
        q = self.q.flatten(0, -3)[-count:, -batch.heads // batch.kv_heads :].float().transpose(0, 1)
        k, v = self.rows[:, batch.padding - length :, -1].float()
        return checked.attended(batch.case(), q, k, v, batch.slope).transpose(0, 1)


def _offsets(lengths: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE, dtype=torch.int32)
