"""Keeps Inductor from losing a view's offset. Importing this loads torch's compiler, which takes seconds."""

from typing import Any

import torch


def with_known_offset(cache: Any) -> Any:
    """Inductor hands an operator a mutated view, such as `caches[layer]`, at offset 0 if its offset is a formula."""
    offset = cache.storage_offset()
    is_formula = isinstance(offset, torch.SymInt) and not offset.node.expr.is_Atom
    return cache.as_strided(cache.shape, cache.stride(), int(offset)) if is_formula else cache


torch.compiler.allow_in_graph(with_known_offset)
