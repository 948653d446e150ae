"""Reads a mask function of transformers as a window and an interval of keys, without evaluating it.

transformers composes that function from a few closures. Those that are not known here leave it unread.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

MaskFunction = Callable[..., Any]


@dataclass
class Rules:
    """Query `i` of a row sees `i - left <= j <= i + right` and `start[i] <= j < stop[i]`. None is open."""

    left: int | None = None
    right: int | None = None
    start: torch.Tensor | None = None
    stop: torch.Tensor | None = None

    @property
    def is_positional(self) -> bool:
        return self.left is not None or self.right is not None

    def narrow_window(self, left: int | None, right: int | None) -> None:
        if left is not None:
            self.left = left if self.left is None else min(self.left, left)
        if right is not None:
            self.right = right if self.right is None else min(self.right, right)

    def narrow_range(self, start: torch.Tensor | None, stop: torch.Tensor | None) -> None:
        if start is not None:
            self.start = start if self.start is None else torch.maximum(self.start, start)
        if stop is not None:
            self.stop = stop if self.stop is None else torch.minimum(self.stop, stop)


def read(function: MaskFunction, rules: Rules, queries: Callable[[], torch.Tensor], kv_offset: int) -> bool:
    """Narrows `rules` by `function`, and tells whether all of it was understood.

    `queries` gives their slots, `(1, Lq)`. Slots count from the sequence's start, and keys from `kv_offset`.
    """
    if function is masking_utils.causal_mask_function:
        rules.narrow_window(None, 0)
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    if torch.compiler.is_compiling():  # Dynamo cannot look into a closure.
        return False
    return _read_closure(function, rules, queries, kv_offset, None)


def is_conjunction(function: MaskFunction) -> bool:
    return _maker(function) == "and_masks"


def _maker(function: MaskFunction) -> str | None:
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    return function.__qualname__.split(".")[0]


def _read_closure(
    function: MaskFunction,
    rules: Rules,
    queries: Callable[[], torch.Tensor],
    kv_offset: int,
    positions: torch.Tensor | None,
) -> bool:
    """In a packed row, the inner functions are given `positions` in place of slots."""
    maker = _maker(function)
    if maker is None or not function.__closure__:
        return maker is not None and read(function, rules, queries, kv_offset)
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    match maker, {name: cell.cell_contents for name, cell in cells}:
        case "and_masks", {"mask_functions": parts}:
            return all(_read_closure(part, rules, queries, kv_offset, positions) for part in parts)
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            rules.narrow_window(size - 1, None)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            rules.narrow_window(size, size)
        case "chunked_overlay", {"chunk_size": size, "left_padding": padding}:
            slots = queries()
            start = slots - ((slots if positions is None else positions) - padding[:, None]) % size - kv_offset
            rules.narrow_range(start, start + size)
        case "packed_sequence_mask_function", {"packed_sequence_mask": documents}:
            # The documents of a row are numbered in order, and there is no cache.
            rules.narrow_range(*(torch.searchsorted(documents, documents, side=side) for side in ("left", "right")))
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": given}:
            # Within a document, positions lie as far apart as slots do, so a window means the same.
            return _read_closure(inner, rules, queries, kv_offset, given)
        case _:
            return False
    return True
