"""The mask that transformers builds once per forward pass and hands to each layer, as cuflash's options."""

from typing import Any, NoReturn

import torch
from transformers import masking_utils

from cuflash.compat import _mask_rules
from cuflash.compat._decodable import MOST_QUERIES
from cuflash.compat._mask_rules import MaskFunction, Rules

Options = dict[str, Any]
_REFUSAL = (
    "this model computes with its attention mask outside transformers' attention interface, which cuflash cannot "
    'honour; load it with attn_implementation="sdpa" or "eager"'
)


class LayerMask:
    """Keywords for `attention`, and for `decode` where that can serve too.

    It is no tensor, so a model that computes with its mask fails, where it would otherwise be silently wrong.
    """

    ndim = 4  # tells transformers that this is no padding mask, and needs no more work

    def __init__(self, attention: Options, decode: Options | None) -> None:
        self.attention, self.decode = attention, decode

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "LayerMask":
        """For a model whose layers are spread over several devices."""
        if isinstance(device, torch.dtype):
            self._refuse()

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(item) for name, item in value.items()}
            if isinstance(value, tuple):
                return tuple(map(moved, value))
            return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value

        return LayerMask(moved(self.attention), moved(self.decode))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name}: {_REFUSAL}")  # of this type, so that `hasattr` works

    def _refuse(self, *operands: Any) -> NoReturn:
        raise TypeError(_REFUSAL)

    __add__ = __radd__ = __and__ = __rand__ = __getitem__ = __invert__ = _refuse


def build(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> LayerMask | torch.Tensor:
    """transformers' mask interface. The offsets are the slots of the first query and the first key."""
    if isinstance(attention_mask, LayerMask):  # With a static cache, `generate` builds it ahead of the model.
        return attention_mask

    def dense(padding: torch.Tensor | None) -> torch.Tensor:
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return masking_utils.sdpa_mask(
            *sizes, mask_function, padding, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )

    rules = Rules()
    if not _mask_rules.read(
        mask_function, rules, lambda: torch.arange(q_length, device=device)[None] + q_offset, kv_offset
    ):
        # `use_vmap` marks a function with parts of the model's own.
        if use_vmap or not (torch.compiler.is_compiling() and _mask_rules.is_conjunction(mask_function)):
            return dense(attention_mask)
        rules.narrow_range(*_intervals(dense(None)[:, 0]))

    offset: Any = q_offset - kv_offset  # also a copy: a static cache advances its counter in place
    kv_lens = holes = None
    if attention_mask is not None:
        valid = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if valid.shape[-1] != kv_length:
            valid = valid[:, kv_offset : kv_offset + kv_length]
        reach = None if rules.right is None else offset + (q_length + rules.right)
        first, kv_lens, holes = _padding(valid.expand(batch_size, -1), reach)
        rules.narrow_range(first, None)

    if not isinstance(offset, torch.Tensor):
        if offset == kv_length - q_length:
            offset = None
        elif rules.is_positional:  # On the device, so that a compiled step need not be compiled for each position.
            offset = torch.full((), offset, device=device)
    return LayerMask(
        _attention_options(rules, q_length, kv_length, offset, kv_lens, holes),
        _decode_options(rules, q_length, kv_length, offset, kv_lens) if holes is None else None,
    )


def _attention_options(
    rules: Rules, q_length: int, kv_length: int, offset: Any, kv_lens: torch.Tensor | None, holes: torch.Tensor | None
) -> Options:
    """`offset` is the first query's place among the keys, or None if the queries are the last of them."""
    options = _rule_options(rules)
    if rules.is_positional and offset is not None:
        options["q_offset"] = offset
    elif rules.is_positional and kv_lens is not None and q_length != kv_length:
        options["q_offset"] = kv_length - q_length  # With lengths, it is no default.
    if kv_lens is not None:
        options["kv_lens"] = kv_lens
    if holes is not None:
        options["mask"] = holes
    return options


def _decode_options(
    rules: Rules, q_length: int, kv_length: int, offset: Any, kv_lens: torch.Tensor | None
) -> Options | None:
    """`decode` takes the queries to be the last of its keys, so padding on the right has to be a range."""
    if q_length > MOST_QUERIES or q_length >= kv_length or (rules.right and offset is not None):
        return None
    rules = Rules(rules.left, rules.right, rules.start, rules.stop)
    rules.narrow_range(None, None if kv_lens is None else kv_lens[:, None])
    options = _rule_options(rules)
    if rules.is_positional and offset is not None:
        options["cache_lens"] = offset + q_length
    return options


def _rule_options(rules: Rules) -> Options:
    options: Options = {"causal": rules.right == 0}
    if rules.left is not None or rules.right:
        options["window"] = rules.left, rules.right
    if rules.start is not None or rules.stop is not None:
        options["key_range"] = rules.start, rules.stop
    return options


def _intervals(visible: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's first key and the one past its last. The compiler fuses `visible` into these reductions."""
    keys = torch.arange(visible.shape[-1], dtype=torch.int32, device=visible.device)
    start, stop = torch.where(visible, keys, visible.shape[-1]).amin(-1), torch.where(visible, keys + 1, 0).amax(-1)
    is_interval = (visible.sum(-1) >= stop - start).all()
    torch._assert_async(is_interval, "under torch.compile, cuflash needs each query's keys to be adjacent")
    return start, stop


def _padding(valid: torch.Tensor, reach: int | torch.Tensor | None) -> tuple[Any, Any, Any]:
    """The first valid keys `(B, 1)`, the ends `(B,)` and a mask of the keys, each None if it would hide nothing.

    No query looks past `reach`. Finding out what is needed waits for the GPU, so traced code takes all three.
    """
    is_traced = torch.compiler.is_compiling() or (valid.is_cuda and torch.cuda.is_current_stream_capturing())
    if not is_traced and valid.all():
        return None, None, None
    length, flags = valid.shape[-1], valid.to(torch.uint8)
    first, end = flags.argmax(-1), length - flags.flip(-1).argmax(-1)
    is_padded_left = is_padded_right = has_holes = True
    if not is_traced:
        is_short = end < length if reach is None else (end < length) & (end < reach)
        facts = torch.stack([first > 0, is_short, flags.sum(-1) != end - first])
        is_padded_left, is_padded_right, has_holes = facts.any(-1).tolist()
    return (
        first[:, None] if is_padded_left else None,
        end if is_padded_right else None,
        valid[:, None, None] if has_holes else None,
    )
