"""Tile sizes for the Hopper kernels. They follow from registers and shared memory, and hopper_choice.py picks one."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.strides import round_up
from cuflash._problem import ITEM_BYTES

SHARED_BYTES = 232448
BACKWARD_ROWS = 128
_TILE_BYTES = SHARED_BYTES - 2048  # the rest goes to barriers, the mailbox and alignment


class Forward(NamedTuple):
    tile_queries: int
    tile_keys: int
    tile_heads: int  # of one KV head; they have equal shares of the queries
    cluster_blocks: int  # that share the widening of K, each for `tile_heads` of its own
    query_stages: int
    stages: int
    outbox_columns: int
    borrows_outboxes: bool  # they lie in a stage of V
    loader_registers: int
    consumer_registers: int
    loaders: int  # warpgroups
    lands_boxes: bool  # the copy engine brings them the fp8 that they widen
    landed_steps: int  # of fp8 that have room to wait
    landed_chunks: int  # of it, which a thread reads ahead
    held_channels: int  # of Q, in registers
    early_keys: int  # whose exponentials run under the warpgroup's own product with V
    values_first: bool  # that product ends before the next scores begin, which then take the weights' registers

    @property
    def tile_tokens(self) -> int:
        return self.tile_queries // self.tile_heads

    @property
    def ticket_heads(self) -> int:
        return self.tile_heads * self.cluster_blocks


class Backward(NamedTuple):
    """One launch; see kernels/backward_hopper.cu."""

    key_rows: bool
    sums_scoring: bool
    sums_dv: bool
    adds_dq: bool
    dq_last: bool  # dq's product waits for the registers that the others' factors leave
    overlaps: bool  # the exponentials may start before the second product has ended
    weighs_first: bool  # and they all come before the wait for it
    reads_ahead: bool  # the columns' shifts wait in registers
    tile_columns: int
    row_stages: int
    stages: int
    outbox_columns: int
    loader_registers: int
    consumer_registers: int


def loads_rows(head_size: int, value_size: int, features: Features, page_size: int) -> bool:
    """Whether warps fill the stages. The copy engine cannot widen fp8, and is slower with many small boxes."""
    return features.is_quantized or page_size % (8 if max(head_size, value_size) <= 64 else 16) != 0


def forward(
    head_size: int, value_size: int, features: Features, page_size: int = 0, packed: bool = False, group: int = 1
) -> list[Forward]:
    """The tilings that lengths may choose among.

    Keys without pages have a `page_size` of 0. A tile may take its queries from several of `group` heads.
    """
    size, options = max(head_size, value_size), option_registers(features)
    by_rows = loads_rows(head_size, value_size, features, page_size)
    key_bytes = _row_bytes(head_size, value_size)
    may_land_boxes = features.is_quantized and page_size % 8 == 0 and min(head_size, value_size) > 64
    # Of a key that waits to be widened. Boxes take whole slabs.
    landing_bytes = sum(round_up(part, 128 if may_land_boxes else 64) for part in (head_size, value_size))
    landing_bytes *= features.is_quantized
    # Each of these takes the loading warps a few registers.
    is_irregular = (
        packed or features.has_window_left or features.page_number == "i64" or (head_size | value_size) % 64 > 0
    )
    has_stubs = any(0 < part % 64 <= 32 for part in (head_size, value_size))  # see attention/row_shares.cuh
    # For each key, a thread holds half a register of scores, a quarter of weights, and the bias loaded ahead.
    per_key = 3 / 4 + features.has_bias * ITEM_BYTES[features.bias_element] / 8
    only_caps = features.has_softcap and not _has_heavy_options(features)
    widens_most = features.is_quantized and min(head_size, value_size) > 224

    def tiling(
        queries: int, loader_registers: int, consumer_registers: int, loaders: int = 1, blocks: int = 1
    ) -> Forward:
        # This frees registers for Q, but only the longest products then cover the other warpgroup's softmax.
        values_first = widens_most and not options and blocks == 1
        q_bytes, is_tall = queries * _row_bytes(head_size), queries > 128
        spare = min(consumer_registers - (32 if is_tall else 28), 192) - value_size // 2 - options
        room = _TILE_BYTES - (1 + is_tall) * q_bytes - (0 if landing_bytes else queries * _row_bytes(64))
        most, stages = (64, 4) if by_rows and is_tall else (128, 2)  # K and V then share a ring, which must be deep
        if features.is_quantized and size > 128:  # The registers of more keys do more good as channels of Q.
            most = 64
        keys = _multiple_of_16(most, spare / per_key, room / (2 * key_bytes + landing_bytes))
        # A second stage for Q is worth more than half a slab of the outboxes.
        outbox = 64 if is_tall and size < 128 else value_size
        # Rows that land a step further ahead do not keep the loading warps waiting.
        has_room = (is_tall and size <= 64) or (160 < size <= 192 and not may_land_boxes)
        landed_steps = 2 if features.is_quantized and has_room else 1
        room = _TILE_BYTES - landed_steps * keys * landing_bytes
        query_stages, stages, outbox = _share_out(room, q_bytes, keys * key_bytes, queries, outbox, stages)
        stages -= stages % landed_steps  # a stage always has the same place in the landing
        borrows = loaders == 2 and not outbox
        if borrows:
            outbox = keys * _row_bytes(value_size) // (queries * _row_bytes(64)) * 64

        early = 0  # Larger products hide a whole softmax of the other warpgroup.
        if not options and not is_tall and size <= (160 if features.is_quantized else 128):
            early = 96 if queries == 64 else 32 if loaders == 2 else 48
        for_keys = keys / 2 if values_first else (keys + early / 2) * per_key
        held = min(head_size, _held_channels(features, consumer_registers - value_size // 2 - for_keys))
        if blocks == 2 and options == 8 and not only_caps and not features.has_draft:
            held = 32  # ALiBi or `key_range` alone leaves a pair that much.
        if widens_most and only_caps and blocks == 1 and not may_land_boxes and not is_irregular:
            early = 16  # The softmax barely keeps up beside single rows. So few keys take no registers from Q.

        lands_boxes = may_land_boxes and not is_tall and keys % 32 == 0
        # A loading warp with 32 registers has room for one chunk. Boxes leave it more, since no lane has an address,
        # and so do the few rows that it has of a large head's step.
        chunks = max(1 + (loader_registers - 32) // 8, landed_steps)
        if lands_boxes:
            chunks += 1 if is_irregular else 2
        elif size > 128 and not _has_heavy_options(features) and features.page_number != "i64":
            chunks += 1
        if has_stubs and features.has_softcap and (packed or features.page_number == "i64"):
            chunks = max(chunks - 1, landed_steps)
        shares = query_stages, stages, outbox, borrows and outbox > 0
        loading = loaders, lands_boxes, landed_steps, chunks * features.is_quantized
        attending = held, early, values_first
        heads = _tile_heads(queries, keys, features, group // blocks)
        shape = queries, keys, heads, blocks
        return Forward(*shape, *shares, loader_registers, consumer_registers, *loading, *attending)

    tall = []
    if size <= 128 and not options:
        tall = [tiling(256, 32, 112) if size <= 64 else tiling(192, *((56, 152) if landing_bytes else (32, 160)))]
    if by_rows:  # One warpgroup keeps up with single rows only if each serves many queries.
        boxes_rival_tall = may_land_boxes and size == 128 and page_size % 16 == 0
        if tall and not boxes_rival_tall:
            return tall
        needs_more = _has_heavy_options(features) or (features.is_quantized and not may_land_boxes)
        registers = (40, 216) if needs_more else (32, 224)
        two_loaders = tiling(128, *registers, loaders=2)
        # Single rows leave shared memory no bandwidth, unless two blocks share them out in runs of 16 to a warp.
        if widens_most and not may_land_boxes and group % 2 == 0 and two_loaders.tile_keys == 64:
            pair = tiling(128, *registers, loaders=2, blocks=2)
            return [pair] if pair.tile_heads == two_loaders.tile_heads else [pair, two_loaders]
        return [two_loaders, *(one for one in tall if one.tile_heads > 1)]
    usual = tiling(128, *((24, 240) if value_size > 192 and not _looks_up(features) else (40, 232)))
    return [usual] if options else [usual, tiling(64, 40, 232), *tall]


def backward(head_size: int, value_size: int, features: Features, may_add_dq: bool) -> list[Backward]:
    """As few launches as the registers allow. Unless one adds dq atomically, the first owns the queries."""
    options = option_registers(features)

    def launch(key_rows: bool, sums_scoring: bool, sums_dv: bool, adds_dq: bool = False) -> Backward:
        row_bytes = BACKWARD_ROWS * _row_bytes(head_size, value_size * sums_scoring)
        column_bytes, room = _row_bytes(head_size, value_size) + 8 * key_rows, _TILE_BYTES
        # For each column, a thread holds half a register of scores, and as much of their gradients and of the bias.
        spare = (200 if options else 208) - options - (head_size * sums_scoring + value_size * sums_dv) // 2
        per_column = (1 if sums_scoring else 3 / 4) + features.has_bias / 2
        most = 128 if options <= 40 else 64  # every option at once takes more registers than their sum
        if features.has_window_left and spare < 96:  # the window's edge takes the last few
            most = 64
        columns = _multiple_of_16(most, spare / per_column, (room - row_bytes) / (2 * column_bytes))
        if adds_dq:
            columns = 128 if max(head_size, value_size) <= 64 and not options else 64
            room -= 2 * BACKWARD_ROWS * _row_bytes(columns) + 4 * columns * head_size
        overlaps = sums_scoring and spare > columns and not features.has_softcap
        weighs_first = overlaps and not options and min(head_size, value_size) > 128  # smaller heads gain nothing
        reads_ahead = key_rows and not adds_dq and spare >= columns * (per_column + 1 / 4)
        shares = _share_out(room, row_bytes, columns * column_bytes, BACKWARD_ROWS, max(head_size, value_size))

        # The loading warps give up all but 24 registers only where the sums leave next to none.
        is_tight = (adds_dq or max(head_size, value_size) > 64) and spare - columns * per_column < 24
        registers = (24, 240) if is_tight and not _looks_up(features) else (40, 232)
        # A window's edge takes a few more too. Otherwise the warpgroup that multiplies dq gets all that is left.
        dq_last = adds_dq and is_tight and (options > 0 or (features.has_window_left and columns == 64))
        if adds_dq and is_tight and not options:
            registers = (32, 232) if dq_last else (24, 224 if columns == 64 else 232)
        flags = key_rows, sums_scoring, sums_dv, adds_dq, dq_last, overlaps, weighs_first, reads_ahead
        return Backward(*flags, columns, *shares, *registers)

    sums = (head_size + value_size) // 2 + options
    if max(head_size, value_size) <= 128 and sums <= 136 and options <= 32 and may_add_dq:
        return [launch(True, True, True, adds_dq=True)]
    dq = launch(False, True, False)
    if sums <= 160:
        return [dq, launch(True, True, True)]
    return [dq, launch(True, False, True), launch(True, True, False)]


def option_registers(features: Features) -> int:
    """About how many registers the options keep through the main loop."""
    scores = features.has_bias + features.has_alibi + features.has_softcap + features.has_dropout
    return 8 * (scores + features.has_mask + features.has_range)


def _tile_heads(queries: int, keys: int, features: Features, group: int) -> int:
    """As many as leave each head about the tokens of one warpgroup.

    That saves steps only if they are narrower than the tile, but over a cache there may also be too few tokens to fill
    it. A `mask` lets each head skip other steps.
    """
    if features.has_mask or (keys >= queries and not features.is_cached):
        return 1
    counts = {64: (), 128: (2,), 192: (3, 4), 256: (4, 2)}[queries]
    return next((heads for heads in counts if group % heads == 0), 1)


def _held_channels(features: Features, registers: float) -> int:
    """How much of Q stays in the `registers` that sums, scores and weights leave.

    It pays where widening leaves shared memory no bandwidth to spare, and no option but softcap needs them.
    """
    if not features.is_quantized or _has_heavy_options(features):
        return 0
    registers -= 28  # for addresses, the mask and the softmax's state
    registers -= 12 * features.has_draft + 8 * features.scales_first
    return max(int(registers), 0) // 4 * 16


def _has_heavy_options(features: Features) -> bool:
    """Whether an option keeps more through the main loop than softcap's factor."""
    return option_registers(features._replace(has_softcap=False)) > 0


def _looks_up(features: Features) -> bool:
    """Whether the loading warps search memory for their tiles, which takes them more than 24 registers."""
    return features.has_mask or features.has_range or features.is_cached


def _row_bytes(*sizes: int) -> int:
    return sum(2 * round_up(size, 64) for size in sizes)


def _multiple_of_16(*limits: float) -> int:
    return max(int(min(limits)) // 16 * 16, 16)


def _share_out(
    room: int, owned_bytes: int, streamed_bytes: int, rows: int, result_size: int, stages: int = 2
) -> tuple[int, int, int]:
    """The stages of the owned and of the streamed tiles, and the width of the outboxes.

    So many streamed `stages` are a must. Then come the outboxes, a second owned stage, a third streamed stage, and a
    fourth if they are small.
    """
    room -= owned_bytes + stages * streamed_bytes
    outbox = min(round_up(result_size, 64), 128, room // (rows * _row_bytes(64)) * 64)
    room -= rows * _row_bytes(outbox)
    owned = 2 if owned_bytes <= room else 1
    more = (room - (owned - 1) * owned_bytes) // streamed_bytes
    return owned, max(min(stages + more, 4 if streamed_bytes < 32768 else 3), stages), outbox
