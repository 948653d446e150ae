"""What a problem's options mean to the kernels: constants to compile with, and numbers to pass."""

import math
from typing import NamedTuple

from cuflash import _dropout
from cuflash._gpu.source import Constant
from cuflash._gpu.strides import round_up
from cuflash._problem import ITEM_BYTES, Decode, Problem

WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}
_LOG2_E = math.log2(math.e)


class Features(NamedTuple):
    """Those that are absent cost nothing. Causality, lengths, offsets and sinks cost too little to be compiled out."""

    has_window_left: bool = False
    has_range: bool = False
    has_mask: bool = False
    mask_element: str = "u8"
    has_bias: bool = False
    bias_element: str = "float32"
    has_alibi: bool = False
    has_softcap: bool = False
    has_extreme_cap: bool = False  # it cannot join the scale in one float32
    scales_first: bool = False  # the scale cannot wait for the softmax
    has_dropout: bool = False
    is_cached: bool = False
    is_paged: bool = False
    is_quantized: bool = False
    page_number: str = "int"
    has_draft: bool = False  # whose elements are `mask_element`s

    @classmethod
    def of(cls, problem: Problem) -> "Features":
        has_scores = problem.q_length > 0 and problem.kv_length > 0
        mask, bias = (problem.arrays.get(name) if has_scores else None for name in ("mask", "bias"))
        table, draft = problem.arrays.get("block_table"), problem.arrays.get("draft_mask")
        cap = problem.softcap
        # The softmax needs a factor well within float32, and takes it that a larger score has a larger weight.
        is_extreme = not 1e-20 < (cap or problem.scale) < 1e20
        return cls(
            has_window_left=problem.window[0] is not None,
            has_range=has_scores and ("range_start" in problem.arrays or "range_stop" in problem.arrays),
            has_mask=mask is not None,
            mask_element=WORDS[ITEM_BYTES[listed.dtype] if (listed := mask or draft) else 1],
            has_bias=bias is not None,
            bias_element=bias.dtype if bias else "float32",
            has_alibi="alibi_slopes" in problem.arrays,
            has_softcap=cap is not None,
            has_extreme_cap=cap is not None and problem.scale != 0 and (is_extreme or abs(problem.scale) < 1e-25 * cap),
            scales_first=bias is not None or is_extreme,
            has_dropout=problem.dropout > 0,
            is_cached=isinstance(problem, Decode),
            is_paged=table is not None,
            is_quantized="k_scale" in problem.arrays,
            page_number="i64" if table and ITEM_BYTES[table.dtype] == 8 else "int",
            has_draft=draft is not None,
        )


def compiled_sizes(problem: Problem) -> tuple[int, int]:
    """The head sizes of k and v in steps of 16, the depth of one matrix instruction."""
    return round_up(problem.head_size, 16), round_up(problem.value_size, 16)


def shape_constants(problem: Problem) -> dict[str, Constant]:
    head_size, value_size = compiled_sizes(problem)
    return {"element": problem.dtype, "head_size": head_size, "value_size": value_size, "packed": problem.packed}


def factors(problem: Problem, features: Features) -> dict[str, float]:
    """See attention/score.cuh and attention/softmax.cuh."""
    outer = problem.softcap or problem.scale
    deferred = 1 if features.scales_first else outer
    return {
        "scale": problem.scale,
        "inside_cap": (1 if features.has_extreme_cap else problem.scale) / (problem.softcap or 1),
        "before_adding": outer,
        "for_slopes": 1 / deferred,
        "to_exponent": _LOG2_E * deferred,
        "keep_scale": _dropout.keep_scale(problem.dropout) if features.has_dropout else 1,
    }
