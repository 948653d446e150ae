"""The implementations that are timed. Each turns a case into a function of q, k and v, or None if it does not enter."""

import functools
import math
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.cases import Case, bias_of
from benchmarks.timing import DEVICE
from cuflash import attention

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def cuflash(case: Case) -> Attention:
    return functools.partial(
        attention,
        causal=case.causal,
        window=None if case.window is None else (case.window, 0),
        cu_seqlens_q=case.offsets(),
        bias=bias_of(case),
        softcap=case.softcap,
        dropout=case.dropout,
        deterministic=case.deterministic,
        backend=case.backend,
    )


def cudnn(case: Case) -> Attention | None:
    return _torch_kernel(case, SDPBackend.CUDNN_ATTENTION) if case.features() <= {"dropout", "bias"} else None


def fa4(case: Case) -> Attention | None:
    """FlashAttention-4."""
    if case.features() - {"packed", "window", "softcap", "deterministic"}:
        return None
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    function = flash_attn_func
    options = {
        "causal": case.causal,
        "window_size": (case.window, None if case.window is None else 0),
        "softcap": case.softcap or 0.0,
        "deterministic": case.deterministic,
    }
    if case.packed:
        function, offsets, longest = flash_attn_varlen_func, case.offsets(), max(case.lengths())
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda q, k, v: function(q, k, v, **options)[0]


def fa2(case: Case) -> Attention | None:
    """FlashAttention-2, as torch ships it."""
    if case.features() - {"packed", "window", "dropout"}:
        return None
    offsets, longest = case.offsets(), max(case.lengths())
    arguments = (offsets, offsets, longest, longest, case.dropout, case.causal, False)
    window = {} if case.window is None else {"window_size_left": case.window, "window_size_right": 0}
    return lambda q, k, v: torch.ops.aten._flash_attention_forward(q, k, v, *arguments, **window)[0]


def efficient(case: Case) -> Attention | None:
    """torch's memory-efficient kernel. It enters only where the flash kernels cannot."""
    return _torch_kernel(case, SDPBackend.EFFICIENT_ATTENTION) if case.features() in ({"bias"}, {"float32"}) else None


def standard(case: Case) -> Attention | None:
    """It enters the plain cases of 4k tokens."""
    return None if case.features() or case.seq != 4096 or case.heads != case.kv_heads else with_stored_scores(case)


def with_stored_scores(case: Case) -> Attention:
    hidden = torch.ones(case.seq, case.seq, device=DEVICE, dtype=torch.bool).triu(1)

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = (q.transpose(1, 2) * case.dim**-0.5) @ k.permute(0, 2, 3, 1)
        scores = scores.masked_fill(hidden, -math.inf) if case.causal else scores
        return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    return call


def _torch_kernel(case: Case, kernel: SDPBackend) -> Attention:
    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(
                *(array.transpose(1, 2) for array in (q, k, v)),
                attn_mask=bias_of(case),
                dropout_p=case.dropout,
                is_causal=case.causal,
                enable_gqa=case.heads != case.kv_heads,
            ).transpose(1, 2)

    return call


ENTRANTS = {entrant.__name__: entrant for entrant in (cuflash, cudnn, fa4, fa2, efficient, standard)}


def installed() -> list[str]:
    return [name for name in ENTRANTS if name != "fa4" or find_spec("flash_attn")]
