"""Attention over sequences that are sharded over the ranks of a `torch.distributed` group.

Keys and values travel round a ring. Each rank attends to the shard that it holds while the next one is on its way.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cuflash import _api, _cache_api, _settings
from cuflash._arrays import _torch, _torch_autograd

__all__ = ["ring_attention", "shard", "unshard"]


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    group: Any = None,
    zigzag: bool = True,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "bshd",
    window: _api.Window | None = None,
    alibi_slopes: _api.Small = None,
    softcap: float | None = None,
    sinks: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """This rank's shard of what `cuflash.attention` would return for the whole sequences. It is differentiable.

    Every rank of the group must make the call, and its backward pass, with the same shapes and options.

    Args:
        q, k, v: This rank's shards, as `shard` cuts them: torch tensors with at least one batch axis. `causal`,
            `window` and `alibi_slopes` need q and k to be of one length.
        group: The process group, by default all ranks.
        zigzag: As given to `shard`.
        sinks: A tensor. Its gradient is this rank's share, as is that of any weight that all ranks hold.

    `cuflash.attention` describes the other arguments and the results.
    """
    settings = _settings.read_settings(
        window, causal, scale, layout, softcap, 0.0, deterministic, backend, return_lse, False
    )
    tensors = {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks})
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {_settings.show(tensor)}")
        if name != "sinks" and tensor.ndim < 4:
            raise ValueError(f"{name} must have batch, sequence, head and channel axes, got {tuple(tensor.shape)}")
    if torch.is_grad_enabled():
        _torch_autograd.check_differentiable({"alibi_slopes": alibi_slopes}, settings)
    _torch.autocast(tensors)

    axis, ring = -3 if layout == "bshd" else -2, _Ring.of(group, zigzag)
    positional = settings.window != (None, None) or alibi_slopes is not None
    if positional and q.shape[axis] != k.shape[axis]:
        raise ValueError(
            f"causal, window and alibi_slopes need q and k of one length, got {q.shape[axis]} and {k.shape[axis]}"
        )
    if positional and zigzag and q.shape[axis] % 2:
        raise ValueError(f"a zigzag shard is two equal chunks, so its length must be even, got {q.shape[axis]}")
    options = {"scale": scale, "layout": layout, "alibi_slopes": alibi_slopes, "softcap": softcap, "backend": backend}
    plan = _Plan(ring, axis, settings.window, positional, options | {"deterministic": deterministic})
    if sinks is not None:
        sinks = sinks.to(q.device)
    out, lse = _RingAttention.apply(plan, tensors["q"], tensors["k"], tensors["v"], sinks)
    return (out, lse) if return_lse else out


def shard(whole: Any, *, axis: int = 1, group: Any = None, zigzag: bool = True) -> Any:
    """This rank's part of a tensor that every rank holds, cut along the sequence `axis`. It is differentiable.

    With `zigzag`, rank `r` of `n` gets chunks `r` and `2n - 1 - r` of `2n`: an early and a late one, so that causal
    attention gives every rank the same work. Without it, rank `r` gets chunk `r` of `n`.
    """
    ring = _Ring.of(group, zigzag)
    mine = ring.chunks(ring.rank)
    count = ring.size * len(mine)
    if whole.shape[axis] % count:
        raise ValueError(f"the length of axis {axis} must be a multiple of {count}, got {whole.shape[axis]}; pad it")
    chunks = whole.tensor_split(count, axis)
    return torch.cat([chunks[number] for number in mine], axis)


def unshard(part: Any, *, axis: int = 1, group: Any = None, zigzag: bool = True) -> Any:
    """The whole tensor, on every rank, from each rank's `part`. It undoes `shard`, and has no gradient."""
    ring = _Ring.of(group, zigzag)
    if part.requires_grad and torch.is_grad_enabled():
        raise ValueError("unshard has no gradient, but its tensor requires one; detach it, or take the loss per shard")
    if zigzag and part.shape[axis] % 2:
        raise ValueError(f"a zigzag shard is two equal chunks, so its length must be even, got {part.shape[axis]}")
    mine = ring.sendable(part)
    parts = [torch.empty_like(mine) for _ in range(ring.size)]
    dist.all_gather(parts, mine, group=ring.group)
    chunks: dict[int, Any] = {}
    for rank, theirs in enumerate(parts):
        chunks.update(zip(ring.chunks(rank), theirs.tensor_split(1 + zigzag, axis), strict=True))
    return torch.cat([chunks[number] for number in sorted(chunks)], axis).to(part.device)


class _Ring(NamedTuple):
    group: Any
    rank: int
    size: int
    zigzag: bool

    @classmethod
    def of(cls, group: Any, zigzag: bool) -> "_Ring":
        if not isinstance(zigzag, bool):
            raise TypeError(f"zigzag must be True or False, got {_settings.show(zigzag)}")
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError(f"group must contain the calling rank, {dist.get_rank()}")
        return cls(dist.group.WORLD if group is None else group, rank, dist.get_world_size(group), zigzag)

    def chunks(self, rank: int) -> tuple[int, ...]:
        """Which of the sequence's equal chunks a rank holds."""
        return (rank, 2 * self.size - 1 - rank) if self.zigzag else (rank,)

    def sendable(self, tensor: Any) -> Any:
        """gloo sends only host memory."""
        return (tensor.cpu() if dist.get_backend(self.group) == "gloo" else tensor).contiguous()

    def circulate(self, *tensors: Any) -> Iterator[tuple[int, Sequence[Any]]]:
        """Yields each rank's number and tensors, starting with this one's, while the next are in transit."""
        held: Sequence[Any] = tensors
        for step in range(self.size):
            transfer = _Transfer(self, held, tag=0) if step + 1 < self.size else None
            try:
                yield (self.rank - step) % self.size, held
            finally:  # Ranks that all refuse an argument leave no transfer behind.
                held = transfer.wait() if transfer else held


class _Transfer:
    """Sends tensors to the next rank, and receives their like from the previous one, in the background."""

    def __init__(self, ring: _Ring, tensors: Sequence[Any], tag: int) -> None:
        self.device = tensors[0].device
        self.outgoing = [ring.sendable(tensor) for tensor in tensors]
        self.incoming = [torch.empty_like(tensor) for tensor in self.outgoing]
        operations = [
            dist.P2POp(move, tensor, dist.get_global_rank(ring.group, peer % ring.size), ring.group, tag + index)
            for move, buffers, peer in (
                (dist.isend, self.outgoing, ring.rank + 1),
                (dist.irecv, self.incoming, ring.rank - 1),
            )
            for index, tensor in enumerate(buffers)
        ]
        self.requests = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Any]:
        """With NCCL it is the stream that waits, not the host."""
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.incoming]


class _Block(NamedTuple):
    """One call of the kernels: some of this rank's queries against some of the keys that it holds."""

    queries: slice
    keys: slice
    options: dict[str, Any]
    is_diagonal: bool  # Each query is in exactly one such block, which therefore takes the sinks.


class _Plan(NamedTuple):
    ring: _Ring
    axis: int
    window: tuple[int | None, int | None]
    positional: bool
    options: dict[str, Any]

    def blocks(self, source: int, length: int) -> Iterator[_Block]:
        """The work on the keys of rank `source`. Nothing that is wholly hidden is listed."""
        ring, everything, is_own = self.ring, slice(None), source == self.ring.rank
        size = length // len(ring.chunks(source))
        if not self.positional:
            yield _Block(everything, everything, {}, is_own)
        elif ring.zigzag and self.window == (None, 0) and self.options["alibi_slopes"] is None:
            # Only order matters to a causal mask, and one rank's two chunks lie between the other's.
            queries = slice(size, None) if source > ring.rank else everything
            keys = slice(size) if source < ring.rank else everything
            yield _Block(queries, keys, {"causal": is_own}, is_own)
        else:
            left, right = (math.inf if side is None else side for side in self.window)
            for i, q_chunk in enumerate(ring.chunks(ring.rank)):
                for j, k_chunk in enumerate(ring.chunks(source)):
                    offset = (q_chunk - k_chunk) * size
                    if offset == 0 or -size - right < offset < size + left:
                        queries, keys = (slice(n * size, (n + 1) * size) for n in (i, j))
                        yield _Block(queries, keys, {"window": self.window, "q_offset": offset}, q_chunk == k_chunk)

    def rows(self, tensor: Any, span: slice) -> Any:
        return tensor[(..., span, *[slice(None)] * (-1 - self.axis))]

    def arguments(self, block: _Block, sinks: Any) -> dict[str, Any]:
        return {**self.options, **block.options, "sinks": sinks if block.is_diagonal else None}


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, q: Any, k: Any, v: Any, sinks: Any) -> tuple[Any, Any]:
        rows, wide = plan.rows, torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=wide)
        lse = q.new_full(q.movedim(plan.axis, -2).shape[:-1], -math.inf, dtype=wide)
        merging = {name: plan.options[name] for name in ("layout", "backend")}
        for source, (keys, values) in plan.ring.circulate(k, v):
            for block in plan.blocks(source, q.shape[plan.axis]):
                inputs = rows(q, block.queries), rows(keys, block.keys), rows(values, block.keys)
                part = _api.attention(*inputs, return_lse=True, **plan.arguments(block, sinks))
                so_far = rows(out, block.queries), lse[..., block.queries]
                both = _cache_api.merge(*zip(so_far, part, strict=True), **merging)
                for total, merged in zip(so_far, both, strict=True):
                    total.copy_(merged)
        out, ctx.plan = out.to(q.dtype), plan
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("ring_attention has no second derivative, so create_graph=True is refused")
        with torch.autocast(dout.device.type, enabled=False):
            return None, *_gradients(ctx.plan, dout, dlse, *ctx.saved_tensors)


def _gradients(plan: _Plan, dout: Any, dlse: Any, q: Any, k: Any, v: Any, sinks: Any, out: Any, lse: Any) -> list[Any]:
    """The sums for dk and dv follow their keys round the ring, one step behind, and so end where those started."""
    rows, transfer = plan.rows, None
    dq, dk, dv = (torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v))
    dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=lse.dtype)
    for source, (keys, values) in plan.ring.circulate(k, v):
        shares = []
        for block in plan.blocks(source, q.shape[plan.axis]):
            i, j = block.queries, block.keys
            inputs = rows(dout, i), rows(q, i), rows(keys, j), rows(values, j), rows(out, i), lse[..., i]
            share = _api.attention_backward(*inputs, dlse=dlse[..., i], **plan.arguments(block, sinks))
            rows(dq, i).add_(share.dq)
            if dsinks is not None and block.is_diagonal:
                dsinks += share.dsinks
            shares.append((j, share))
        if transfer:
            dk, dv = transfer.wait()
        for j, share in shares:
            rows(dk, j).add_(share.dk)
            rows(dv, j).add_(share.dv)
        if plan.ring.size > 1:
            transfer = _Transfer(plan.ring, (dk, dv), tag=2)
    if transfer:
        dk, dv = transfer.wait()
    return [dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None if dsinks is None else dsinks.to(sinks.dtype)]
