"""Fills the card in a backward pass that has few KV heads.

A block that owns keys streams all the query heads that read them, so there may be fewer tiles than SMs, or more
queries in use than L2 holds. Then the query heads are shared out: each share gets its own tiles, and its own head in a
scratch dk and dv that are added up last.
"""

import contextlib
import math
from collections.abc import Iterator

from cuflash._gpu import params
from cuflash._gpu.builder import Builder
from cuflash._gpu.launch import Launch, Operand
from cuflash._gpu.source import Program
from cuflash._gpu.strides import ceil_div
from cuflash._problem import ITEM_BYTES, ArraySpec

_WAVES = 4  # of tiles over the SMs, so that long and short ones even out
_FEWEST_QUERIES = 256  # with fewer, adding up costs more than sharing out gains
_MOST_HEADS = 4  # of a share whose tiles drift apart,
_MOST_SHARES = 8  # unless that takes more scratch than this many
_THREADS = 256


@contextlib.contextmanager
def shared_out(builder: Builder) -> Iterator[None]:
    """The launches that write dk and dv are made inside this."""
    count = builder.shares = _count(builder)
    totals = {name: builder.operands[name] for name in ("dk", "dv")}
    if count > 1:
        for name, total in totals.items():
            batch, rows, heads, channels = total.spec.shape
            shape = (batch, rows, heads * count, channels)
            builder.operands[name] = builder.scratch(ArraySpec.compact(shape, total.spec.dtype))
    yield
    if builder.group > 1:  # Also when it has nothing to do, so that no length needs a kernel that another did not.
        builder.launches += [_add_up(builder, builder.operands[name], total, count) for name, total in totals.items()]
    builder.operands |= totals


def _count(builder: Builder) -> int:
    problem, group = builder.problem, builder.group
    tiles = math.prod(problem.batch_shape) * problem.kv_heads * ceil_div(problem.kv_length, 128)
    if problem.q_length < _FEWEST_QUERIES or tiles == 0:
        return 1
    wanted = ceil_div(_WAVES * builder.device.multiprocessors, tiles)
    if _drifts_apart(builder):
        wanted = max(wanted, min(ceil_div(group, _MOST_HEADS), _MOST_SHARES))
    return ceil_div(group, ceil_div(group, wanted)) if group else 1  # the fewest whose largest is as small


def _drifts_apart(builder: Builder) -> bool:
    """Causal tiles differ in length, so those of a short sequence are soon at different heads, too many for L2."""
    problem = builder.problem
    is_causal = problem.window[0] is None and problem.window[1] is not None and not problem.packed
    return is_causal and problem.kv_length <= min(problem.q_length, 128 * builder.device.multiprocessors)


def _add_up(builder: Builder, shares: Operand, total: Operand, count: int) -> Launch:
    spec = total.spec
    chunks = math.prod(spec.shape) * ITEM_BYTES[spec.dtype] // 16 if count > 1 else 0
    program = Program("add_shares", params.Shares, {"element": spec.dtype}, _THREADS)
    launch = Launch(builder.device, program, ceil_div(chunks, _THREADS))
    given = launch.params
    given.chunks, given.count = chunks, count
    _, given.rows, given.heads, given.total.channels = spec.shape
    given.total.batch_stride, given.total.row_stride, given.total.head_stride, _ = spec.strides
    launch.bind(given, "shares", shares)
    launch.bind(given.total, "data", total)
    return launch
