"""Keeps torch's compiler from moving a view that `append` writes to. Importing this loads it, which takes seconds."""

from typing import Any

import torch


def pinned(cache: Any) -> Any:
    """The same memory, as a view that the compiler rebuilds in the right place. It may gain a leading axis of 1."""
    offset, base = cache.storage_offset(), cache._base
    # A slice of an input, such as `cache[:batch]`, would have the input's own offset counted twice.
    is_misread = base is not None and base.ndim == cache.ndim and bool(base.storage_offset() != 0)
    # Inductor would take an offset that is a formula, as that of `caches[layer]` is, for 0.
    is_formula = isinstance(offset, torch.SymInt) and not offset.node.expr.is_Atom
    if is_misread or is_formula:
        cache = cache.as_strided(cache.shape, cache.stride(), int(offset))
    return cache[None] if is_misread else cache


torch.compiler.allow_in_graph(pinned)
