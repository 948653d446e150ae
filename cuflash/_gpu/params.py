"""The kernels' parameters. `schema.declare` prints these for the CUDA source. Strides count elements."""

from ctypes import Structure, c_double, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from cuflash._gpu.schema import TensorMap

MAX_BATCH_AXES = 4
MAX_AXES = 8
UPLOAD_WORDS = 500  # parameters may take 4 KiB
MERGED_PARTS = 16

# The enumeration `Kind` of attention/kinds.cuh. Masks and scratch arrays have types that the source knows.
INLINE, OTHER = 1, 9
KINDS = {"int32": 2, "uint32": 3, "int64": 4, "uint64": 4, "float16": 5, "bfloat16": 6, "float32": 7, "float64": 8}

TENSORS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "new_v", "rotated_q")

# The axes of each option that follow its batch axes: head, query and key.
OPTIONS = {
    **dict.fromkeys(("q_offset", "q_lens", "kv_lens", "seed"), ""),
    **dict.fromkeys(("alibi_slopes", "sinks", "dsinks"), "h"),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "range_start", "range_stop"), "q"),
    **dict.fromkeys(("lse", "dlse"), "hq"),
    **dict.fromkeys(("mask", "mask_summary", "bias", "dbias"), "hqk"),
    **dict.fromkeys(("key_ranges", "range_summaries", "statistics", "dq_sums"), ""),
    **dict.fromkeys(("start", "long_segments"), ""),
    "block_table": "k",
    "positions": "q",
    **dict.fromkeys(("k_scale", "v_scale"), "h"),
    **dict.fromkeys(("draft_mask", "cos", "sin"), "qk"),
}


def _all(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Tensor(Structure):
    """Rows that start on multiples of 16 bytes, with contiguous channels that end on one; or any KV cache."""

    _fields_ = (
        ("data", c_void_p),
        *_all(c_int64, "batch_stride row_stride head_stride channel_stride"),
        ("channels", c_int32),
    )


class Option(Structure):
    """Any other array. An axis that it lacks or broadcasts has stride 0."""

    _fields_ = (
        ("data", c_void_p),
        ("batch_strides", c_int64 * MAX_BATCH_AXES),
        *_all(c_int64, "head_stride query_stride key_stride"),
        ("kind", c_int32),
    )


_FACTORS = "scale inside_cap before_adding for_slopes to_exponent keep_scale"


class FloatFactors(Structure):
    _fields_ = _all(c_float, _FACTORS)


class DoubleFactors(Structure):
    _fields_ = _all(c_double, _FACTORS)


class Divisor(Structure):
    """n * multiplier >> shift is the quotient of any n from 0 to 2**31 - 1."""

    _fields_ = _all(c_uint32, "multiplier shift")

    @classmethod
    def of(cls, divisor: int) -> "Divisor":
        shift = 31 + max(divisor - 1, 0).bit_length()
        return cls(-(-(1 << shift) // max(divisor, 1)), shift)


class Schedule(Structure):
    """See attention/schedule.cuh. A unit is one head of one sequence, or of all if they are packed."""

    _fields_ = (
        *_all(c_int32, "tickets tiles units heads group last_group by_head first_row counter"),
        *_all(Divisor, "per_group per_first_rank per_rank per_last_rank per_sequence"),
    )


class Attention(Structure):
    _fields_ = (
        ("schedule", Schedule),
        *_all(c_int32, "sequences q_length kv_length q_heads heads_per_kv_head window_left window_right dq_strips"),
        *_all(c_int32, "pages page_size most_decoded long_segment_count draft_length"),
        *_all(Divisor, "by_page_size by_heads_per_kv_head by_shares"),
        *_all(c_int32, "rotary_pairs rotary_positions rotary_interleaved"),
        ("heads_per_share", c_int32),  # at most; see head_shares.py
        ("batch_extents", c_int32 * MAX_BATCH_AXES),
        ("dropout_threshold", c_uint32),
        ("float_factors", FloatFactors),
        ("double_factors", DoubleFactors),
        *((name, Tensor) for name in TENSORS),
        *((name, Option) for name in OPTIONS),
    )


class RowMap(Structure):
    """See tile/tensor_rows.cuh."""

    _fields_ = (("map", TensorMap), *_all(c_int32, "batch_step head_step"), ("padding", c_int32 * 14))


class RowSteps(Structure):
    """A cache's strides from page to page and from row to row, in units of 2^kRowShift bytes."""

    _fields_ = _all(c_uint32, "page row")


class HopperParams(Structure):
    """The result is out, dq or dk. The other is out beside dq, and dv beside dk."""

    _fields_ = (*_all(RowMap, "q k v dout result other"), ("call", Attention), *_all(RowSteps, "k_steps v_steps"))


class Splits(Structure):
    """See attention/pieces.cuh. A record stands for a unit that may be cut, and a slot holds one piece's result."""

    _fields_ = (
        *_all(c_void_p, "in_use units partials"),
        *_all(c_int32, "teams members head_groups least_steps most_pieces most_cut cut_tiles records slot_rows"),
    )


class DecodeParams(Structure):
    _fields_ = (("splits", Splits), ("call", Attention))


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * MAX_AXES), ("channel_stride", c_int64), ("kind", c_int32))


class Part(Structure):
    _fields_ = _all(Rows, "out lse")


class Merge(Structure):
    _fields_ = (
        ("extents", c_uint64 * MAX_AXES),
        ("chunks", c_uint64),
        *_all(c_int32, "row_chunks count"),
        *_all(c_void_p, "first_totals result_totals"),
        ("result", Part),
        ("parts", Part * MERGED_PARTS),
    )


class Axes(Structure):
    _fields_ = (("extents", c_uint64 * MAX_AXES), ("strides", c_int64 * MAX_AXES), ("rank", c_int32))


class Repack(Structure):
    _fields_ = (
        *_all(c_void_p, "strided compact"),
        ("rows", Axes),
        ("chunks", c_uint64),
        ("channel_stride", c_int64),
        *_all(c_int32, "channels to_compact"),
    )


class Shares(Structure):
    _fields_ = (("shares", c_void_p), ("total", Tensor), *_all(c_int32, "chunks count rows heads"))


class MaskSummary(Structure):
    _fields_ = (
        *_all(c_void_p, "mask summary"),
        ("planes", Axes),
        *_all(c_int64, "blocks query_stride key_stride"),
        *_all(c_int32, "queries keys"),
    )


class Upload(Structure):
    _fields_ = (("destination", c_void_p), *_all(c_int32, "first count"), ("words", c_uint64 * UPLOAD_WORDS))
