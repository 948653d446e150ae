"""Launches of the kernels that read and write a KV cache."""

import math
from collections.abc import Callable

from cuflash._gpu import decode_tiling, hopper, params, portable, portable_tiling, row_reach, staging
from cuflash._gpu.builder import Builder
from cuflash._gpu.decode_tiling import Shape, Tiling
from cuflash._gpu.driver import Device
from cuflash._gpu.features import compiled_sizes
from cuflash._gpu.launch import MAX_BLOCKS, Plan
from cuflash._gpu.schedule import MOST_DECODED, segment_count
from cuflash._gpu.source import Constant
from cuflash._gpu.strides import ceil_div, has_whole_chunks, round_up
from cuflash._problem import ITEM_BYTES, Append, ArraySpec, Decode

_CHUNK_THREADS = 128
_COMBINE_WARPS = 4
_COMBINE_BLOCKS = 4  # on a multiprocessor
_PIECES_AT_ONCE = 5
_RUN_BYTES = 256  # memory is slower if a warp reads less at a time, or off these bounds
_LEAST_STEPS = 2  # of an even share
_MOST_CUT_TOKENS = 32  # with `num_splits`; longer queries have blocks enough without

# With `batch_invariant`, every piece of every sequence needs a slot of its own, which these keep small.
_INVARIANT_PIECES = 16
_INVARIANT_KEYS = 1024  # of a piece, at least
_INVARIANT_ROWS = 8


def plan_append(problem: Append, device: Device) -> Plan:
    """The new keys take the place of queries, so that they are staged, packed and rotated as those are."""
    names = {"new_k": "q", "cu_seqlens": "cu_seqlens_q"}
    arrays = {names.get(name, name): spec for name, spec in problem.arrays.items()}
    builder = Builder(rows := Decode(arrays, 1.0, rotary_interleaved=problem.rotary_interleaved), device)
    _launch_on_chunks(builder, "append", _constants(builder), rows.head_size, rows.value_size)
    return builder.finish()


def decode(builder: Builder, problem: Decode, prefers_hopper: bool) -> None:
    """Long queries go to a forward kernel, and few to a decoding one. A packed batch may have both, so both run."""
    if 0 in problem.arrays["out"].shape:
        return
    if problem.q_length > MOST_DECODED and (forward := _forward_pass(builder, prefers_hopper)):
        builder.most_decoded = MOST_DECODED
        if "cos" in problem.arrays:
            _rotate_queries(builder)
        if problem.packed:
            builder.add_scratch("long_segments", 4 * segment_count(problem))
            builder.launch(builder.program("list_long_segments", {}, 32, sees_scores=False), 1)
        forward(builder)
        if not problem.packed:
            return
    _decode_few(builder, problem)


def _forward_pass(builder: Builder, prefers_hopper: bool) -> Callable[[Builder], None] | None:
    """The one that can read this cache in place, if any can."""
    problem, caches = builder.problem, {name: builder.operands[name] for name in ("k", "v")}
    if not all(has_whole_chunks(cache.spec) for cache in caches.values()):
        return None
    if prefers_hopper:
        mapped = {
            name: cache._replace(spec=spec) for name, cache in caches.items() if (spec := staging.in_place(cache.spec))
        }
        if mapped.keys() == caches.keys() and (
            not hopper.loads_rows(builder) or row_reach.of(builder.operands | mapped)
        ):
            builder.operands.update(mapped)
            return hopper.forward
    fits = portable_tiling.forward(problem.dtype, *compiled_sizes(problem), builder.features, builder.device)
    return portable.forward if fits and not builder.features.is_quantized else None


def _rotate_queries(builder: Builder) -> None:
    """Later launches get the rotated queries, and no tables."""
    operands = builder.operands
    operands["rotated_q"] = builder.scratch(staging.compact(operands["q"].spec))
    _launch_on_chunks(builder, "rotate", {}, builder.problem.head_size)
    operands["q"] = operands.pop("rotated_q")
    del operands["cos"], operands["sin"]


def _launch_on_chunks(builder: Builder, name: str, constants: dict[str, Constant], *sizes: int) -> None:
    """See attention/tokens.cuh."""
    q = builder.problem.arrays["q"]
    chunks = math.prod(q.shape[:-1]) * sum(round_up(size, 16) for size in sizes) * ITEM_BYTES[q.dtype] // 16
    builder.launch(builder.program(name, constants, _CHUNK_THREADS), ceil_div(chunks, _CHUNK_THREADS))


def _decode_few(builder: Builder, problem: Decode) -> None:
    if problem.q_length * problem.q_heads > MAX_BLOCKS // 2:
        raise ValueError(f"q has {problem.q_length * problem.q_heads} rows, and the limit is {MAX_BLOCKS // 2}")
    sizes = compiled_sizes(problem)
    rows = _expected_rows(builder, problem)
    shape = Shape(problem.dtype, builder.features.is_quantized, *sizes, rows, _heads_together(problem))
    tiling = decode_tiling.choose(shape, builder.device)
    tokens = min(problem.q_length, builder.most_decoded)
    has_fixed_cuts = problem.batch_invariant or problem.num_splits is not None
    splits, blocks, slots = (_fixed_cuts if has_fixed_cuts else _even_shares)(builder, problem, tiling, tokens)

    # Past its sums, a `PartialRow` of attention/partials.cuh has a mass, padded to the size of four sums.
    row_bytes = (shape.value_size + 4) * (8 if problem.dtype == "float64" else 4)
    scratch_bytes = {
        "in_use": round_up(splits.records, 16),
        "units": 32 * splits.records,
        "partials": slots * splits.slot_rows * row_bytes,
    }
    scratch = {name: builder.scratch(ArraySpec.compact((size,), "uint8")) for name, size in scratch_bytes.items()}

    def launch(name: str, constants: dict[str, Constant], warps: int, blocks: int, shared_bytes: int = 0) -> None:
        program = builder.program(
            name,
            constants,
            32 * warps,
            structure=params.DecodeParams,
            sees_scores=name != "combine",
            shared_bytes=shared_bytes,
            starts_early=True,
        )
        added = builder.launch(program, blocks)
        added.params.splits = splits
        for field, operand in scratch.items():
            added.bind(added.params.splits, field, operand)

    constants = {**_constants(builder), **tiling._asdict(), "has_fixed_cuts": has_fixed_cuts}
    constants["on_tensor_cores"] = portable_tiling.on_tensor_cores(problem.dtype, builder.device)
    constants["lacks_channels"] = (problem.head_size, problem.value_size) != sizes
    loaded_keys = tiling.tile_keys // tiling.warps
    constants["run_keys"] = math.gcd(loaded_keys, problem.arrays["k"].shape[1] if builder.features.is_paged else 0)
    launch("decode" if tiling.stages else "decode_simple", constants, tiling.warps, blocks, tiling.shared_bytes(shape))
    if slots:
        combining_blocks = _COMBINE_BLOCKS * builder.device.multiprocessors
        launch("combine", _combining_constants(problem, tiling, blocks), _COMBINE_WARPS, combining_blocks)


def _constants(builder: Builder) -> dict[str, Constant]:
    """For attention/kv_cache.cuh and attention/rotary.cuh."""
    return {
        "has_whole_chunks": all(has_whole_chunks(builder.problem.arrays[name]) for name in ("k", "v")),
        "has_rotary": "cos" in builder.operands,
    }


def _expected_rows(builder: Builder, problem: Decode) -> int:
    group = builder.group
    if problem.batch_invariant:  # the tiling shapes the sums, so the batch must have no say in it
        return group
    if problem.packed:
        rows = group * ceil_div(problem.q_length, max(problem.sequence_shape[0], 1))
        # Beside a forward kernel, a high average comes from the sequences that it takes.
        return min(rows, max(group, 32)) if builder.most_decoded < problem.q_length else rows
    return group * problem.q_length


def _heads_together(problem: Decode) -> int:
    """The fewest KV heads that fill aligned runs of memory, or the divisor of that which the cache allows."""
    caches = problem.arrays["k"], problem.arrays["v"]
    end_to_end = all(cache.shape[-1] == cache.strides[-2] < abs(cache.strides[-3]) for cache in caches)
    # The tiling shapes the sums, and a part of a batch may lie otherwise than the whole.
    if problem.batch_invariant or not end_to_end or not all(map(has_whole_chunks, caches)):
        return 1
    alignment = math.gcd(_RUN_BYTES, *(cache.shape[-1] * ITEM_BYTES[cache.dtype] for cache in caches))
    return math.gcd(_RUN_BYTES // alignment, problem.kv_heads)


def _even_shares(builder: Builder, problem: Decode, tiling: Tiling, tokens: int) -> tuple[params.Splits, int, int]:
    """The splits, the number of blocks and the number of slots."""
    rows, runs = tokens * builder.group, problem.kv_heads // tiling.unit_heads
    room = builder.device.multiprocessors * tiling.resident_blocks
    # The largest team that leaves little of the card idle.
    members = max(size for size in (1, 2, 4, 8, 16, 32) if runs % size == 0 and room % size <= room // 16)
    teams = room // members
    blocks = teams * members
    splits = params.Splits(
        teams=teams,
        members=members,
        head_groups=runs // members,
        least_steps=_LEAST_STEPS,
        records=blocks,
        slot_rows=tiling.unit_heads * min(rows, tiling.tile_rows),
    )
    return splits, blocks, 2 * blocks


def _fixed_cuts(builder: Builder, problem: Decode, tiling: Tiling, tokens: int) -> tuple[params.Splits, int, int]:
    group = builder.group
    if problem.num_splits is None:
        pieces, least_steps = _INVARIANT_PIECES, ceil_div(_INVARIANT_KEYS, tiling.tile_keys)
        most_cut = ceil_div(_INVARIANT_ROWS, group)
    else:
        pieces, least_steps, most_cut = problem.num_splits, 1, _MOST_CUT_TOKENS
    pieces = max(min(pieces, ceil_div(problem.kv_length, least_steps * tiling.tile_keys)), 1)
    cut_rows = min(tokens, most_cut) * group
    cut_tiles, runs = ceil_div(cut_rows, tiling.tile_rows), problem.kv_heads // tiling.unit_heads
    matrices = (problem.sequence_shape[0] + 2 * problem.packed) * runs  # of all segments; see attention/schedule.cuh
    # Uncut units take turns on as many blocks as it takes to fill the card.
    room = builder.device.multiprocessors * tiling.resident_blocks
    turns = max(cut_tiles * pieces, min(ceil_div(tokens * group, tiling.tile_rows), ceil_div(room, runs)))
    if matrices * turns > MAX_BLOCKS:
        raise ValueError(f"the call needs {matrices * turns} blocks, and the limit is {MAX_BLOCKS}; split the batch")
    splits = params.Splits(
        teams=turns,
        head_groups=runs,
        least_steps=least_steps,
        most_pieces=pieces,
        most_cut=most_cut,
        cut_tiles=cut_tiles,
        records=matrices * cut_tiles,
        slot_rows=tiling.unit_heads * min(cut_rows, tiling.tile_rows),
    )
    return splits, matrices * turns, splits.records * pieces if pieces > 1 else 0


def _combining_constants(problem: Decode, tiling: Tiling, blocks: int) -> dict[str, Constant]:
    """Enough groups of lanes for kernels/combine.cu to read all the pieces of a usual unit at once."""
    even = ceil_div(blocks * tiling.unit_heads, max(problem.sequence_shape[0] * problem.kv_heads, 1))
    pieces = _INVARIANT_PIECES if problem.batch_invariant else problem.num_splits or even
    ways = min(1 << (ceil_div(pieces, _PIECES_AT_ONCE) - 1).bit_length(), 8)
    constants = {"unit_heads": tiling.unit_heads, "ways": ways, "pieces_at_once": _PIECES_AT_ONCE}
    return {"is_quantized": "k_scale" in problem.arrays, **constants}
