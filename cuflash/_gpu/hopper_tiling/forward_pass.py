"""The tilings of kernels/forward_hopper.cu."""

from typing import NamedTuple

from cuflash._gpu.features import Features
from cuflash._gpu.hopper_tiling.budget import (
    TILE_BYTES,
    looks_up,
    multiple_of_16,
    option_registers,
    row_bytes,
    share_out,
)
from cuflash._gpu.strides import round_up
from cuflash._problem import ITEM_BYTES


class Forward(NamedTuple):
    tile_queries: int
    tile_keys: int
    tile_heads: int  # of one KV head; they have equal shares of the queries
    cluster_blocks: int  # that share the widening of K
    pairs_heads: bool  # those have different heads, rather than different tokens
    query_stages: int
    stages: int
    shares_ring: bool  # one warpgroup loads the rows of both K and V
    outbox_columns: int
    borrows_outboxes: bool  # they lie in a stage of K or V
    loader_registers: int
    consumer_registers: int
    loaders: int  # warpgroups
    lands_boxes: bool  # the copy engine brings them the fp8 that they widen
    landed_steps: int  # of fp8 that have room to wait
    landed_chunks: int  # of it, which a thread reads ahead
    held_channels: int  # of Q, in registers
    early_keys: int  # whose exponentials run under the warpgroup's own product with V
    woven_slots: int  # of the scores, which are changed in each gap of that product
    values_first: bool  # that product ends before the next scores begin, which then take the weights' registers

    @property
    def tile_tokens(self) -> int:
        return self.tile_queries // self.tile_heads

    @property
    def ticket_heads(self) -> int:
        return self.tile_heads * (1 + self.pairs_heads)

    @property
    def ticket_tokens(self) -> int:
        return self.cluster_blocks * self.tile_queries // self.ticket_heads


def loads_rows(head_size: int, value_size: int, features: Features, page_size: int) -> bool:
    """Whether warps fill the stages. The copy engine cannot widen fp8, and is slower with many small boxes."""
    return features.is_quantized or page_size % (8 if max(head_size, value_size) <= 64 else 16) != 0


def forward(
    head_size: int, value_size: int, features: Features, page_size: int = 0, packed: bool = False, group: int = 1
) -> list[Forward]:
    """The tilings that lengths may choose among.

    Keys without pages have a `page_size` of 0. A tile may take its queries from several of `group` heads.
    """
    has_range = features.has_range
    if has_range and not features.has_mask:  # A tile then finds its steps at once, and pays as for a window.
        features = features._replace(has_range=False, has_window_left=True)
    tiler = _Tiler(head_size, value_size, features, page_size, packed, group)

    crowds_draft = features.has_draft and (tiler.options > 0 or has_range)
    may_be_tall = tiler.size <= 128 and _has_light_options(features) and not crowds_draft
    tall = [tiler.tiling(block) for block in tiler.tall_blocks()] if may_be_tall else []
    if tiler.by_rows:
        return _tilings_by_rows(tiler, tall)
    is_tight = value_size > 192 and not looks_up(features)
    usual = tiler.tiling(_Block(128, 24, 240) if is_tight else _Block(128, 40, 232))
    if has_range:  # Its edges, on which tall tiles waste more, are unknown here.
        return [usual]
    return [usual, *tall] if tiler.options else [usual, tiler.tiling(_Block(64, 40, 232)), *tall]


def _tilings_by_rows(tiler: "_Tiler", tall: list[Forward]) -> list[Forward]:
    """One warpgroup keeps up with the loads only for a tall tile, whose many tokens may lose on edges and waves."""
    if tall and (tiler.size <= 64 or tall[0].tile_tokens <= 64):
        return tall
    needs_more = _has_more_than_a_cap(tiler.features) or tiler.widens_single_rows
    block = _Block(128, 40, 216, loaders=2) if needs_more else _Block(128, 32, 224, loaders=2)
    alone = tiler.tiling(block)
    # Such rows leave shared memory no bandwidth, unless two blocks share them out.
    if tiler.widens_most and tiler.widens_single_rows:
        pair = tiler.tiling(block._replace(cluster_blocks=2))
        if not pair.pairs_heads:  # A short chunk would leave one of its blocks idle, so it is not the first choice.
            return [alone, pair]
        return [pair] if pair.ticket_tokens == alone.ticket_tokens else [pair, alone]
    return [*tall, alone]


class _Block(NamedTuple):
    """Its warps, from which the rest of a tiling follows."""

    queries: int
    loader_registers: int
    consumer_registers: int
    loaders: int = 1
    cluster_blocks: int = 1
    takes_long_steps: bool = False  # its shared ring has three stages of 96 keys, not four of 64

    @property
    def is_tall(self) -> bool:
        return self.queries > 128


class _Tiler:
    def __init__(
        self, head_size: int, value_size: int, features: Features, page_size: int, packed: bool, group: int
    ) -> None:
        self.head_size, self.value_size, self.size = head_size, value_size, max(head_size, value_size)
        self.features, self.packed, self.group = features, packed, group
        # Together, a softcap and ALiBi share their first factors.
        self.options = option_registers(features) - 4 * (features.has_softcap and features.has_alibi)
        self.only_caps = features.has_softcap and not _has_more_than_a_cap(features)
        # For each key, a thread holds half a register of scores, a quarter of weights, and the bias loaded ahead.
        self.key_registers = 3 / 4 + features.has_bias * ITEM_BYTES[features.bias_element] / 8

        self.by_rows = loads_rows(head_size, value_size, features, page_size)
        narrower = min(head_size, value_size)
        prefers_rows = narrower == 240 and features.has_alibi  # Boxes are then slower at their worst.
        self.may_land_boxes = features.is_quantized and page_size % 8 == 0 and narrower > 64 and not prefers_rows
        self.widens_single_rows = features.is_quantized and not self.may_land_boxes
        self.widens_most = features.is_quantized and narrower > 224
        # Of a key that waits to be widened. Boxes take whole slabs.
        landed = sum(round_up(part, 128 if self.may_land_boxes else 64) for part in (head_size, value_size))
        self.landing_bytes = landed * features.is_quantized
        # Each of these takes the loading warps a few registers.
        self.is_irregular = (
            packed or features.has_window_left or features.page_number == "i64" or (head_size | value_size) % 64 > 0
        )

    def tall_blocks(self) -> list[_Block]:
        if self.size <= 64:
            return [_Block(256, 32, 112)]
        block = _Block(192, 56, 152) if self.features.is_quantized else _Block(192, 32, 160)
        has_registers = self.size <= 96 and not (
            self.options or self.features.has_window_left or self.features.has_draft
        )
        return [block, block._replace(takes_long_steps=True)] if self.by_rows and has_registers else [block]

    def tiling(self, block: _Block) -> Forward:
        keys = self._keys(block)
        # Rows that land a step further ahead do not keep the loading warps waiting.
        has_room = (block.is_tall and self.size <= 64) or (160 < self.size <= 192 and not self.may_land_boxes)
        landed_steps = 2 if self.features.is_quantized and has_room else 1
        lands_boxes = self.may_land_boxes and not block.is_tall and keys % 32 == 0
        # This frees registers for Q, but only the longest products then cover the other warpgroup's softmax.
        values_first = self.widens_most and not self.options and block.cluster_blocks == 1
        query_stages, stages, outbox_columns, borrows_outboxes = self._shares(block, keys, landed_steps)
        held_channels, early_keys = self._held_and_early(block, keys, values_first)
        pairs_heads = block.cluster_blocks == 2 and self.group % 2 == 0
        return Forward(
            tile_queries=block.queries,
            tile_keys=keys,
            tile_heads=_tile_heads(block.queries, keys, self.features, self.group // (1 + pairs_heads)),
            cluster_blocks=block.cluster_blocks,
            pairs_heads=pairs_heads,
            query_stages=query_stages,
            stages=stages,
            shares_ring=self._shares_ring(block),
            outbox_columns=outbox_columns,
            borrows_outboxes=borrows_outboxes,
            loader_registers=block.loader_registers,
            consumer_registers=block.consumer_registers,
            loaders=block.loaders,
            lands_boxes=lands_boxes,
            landed_steps=landed_steps,
            landed_chunks=self._landed_chunks(block, lands_boxes, landed_steps),
            held_channels=held_channels,
            early_keys=early_keys,
            woven_slots=self._woven_slots(block),
            values_first=values_first,
        )

    def _keys(self, block: _Block) -> int:
        if block.takes_long_steps:
            return 96
        if block.is_tall:  # Its options are light enough for the margin.
            spare = block.consumer_registers - 32 - self.value_size // 2
        else:
            spare = min(block.consumer_registers - 28, 192) - self.value_size // 2 - self.options
        room = TILE_BYTES - (1 + block.is_tall) * block.queries * row_bytes(self.head_size)
        room -= 0 if self.landing_bytes else block.queries * row_bytes(64)
        key_bytes = 2 * row_bytes(self.head_size, self.value_size) + self.landing_bytes
        # A deep ring has no room for more. Over large rows of fp8, their registers do more good as channels of Q.
        is_narrow = self._shares_ring(block) or (self.features.is_quantized and self.size > 128)
        return multiple_of_16(64 if is_narrow else 128, spare / self.key_registers, room / key_bytes)

    def _shares_ring(self, block: _Block) -> bool:
        """Whether K and V have one ring, which must then be deep."""
        return self.by_rows and block.is_tall

    def _shares(self, block: _Block, keys: int, landed_steps: int) -> tuple[int, int, int, bool]:
        """The stages of Q and of the keys, the width of the outboxes, and whether they are borrowed."""
        query_stages, stages, outbox = share_out(
            TILE_BYTES - landed_steps * keys * self.landing_bytes,
            block.queries * row_bytes(self.head_size),
            keys * row_bytes(self.head_size, self.value_size),
            block.queries,
            64 if block.is_tall and self.size < 128 else self.value_size,  # A second stage for Q is worth more.
            3 if block.takes_long_steps else 4 if self._shares_ring(block) else 2,
        )
        stages -= stages % landed_steps  # a stage always has the same place in the landing
        if outbox or not self.by_rows:
            return query_stages, stages, outbox, False
        lent_size = self.head_size if self._shares_ring(block) else self.value_size
        outbox = keys * row_bytes(lent_size) // (block.queries * row_bytes(64)) * 64
        return query_stages, stages, outbox, outbox > 0

    def _landed_chunks(self, block: _Block, lands_boxes: bool, landed_steps: int) -> int:
        features, has_wide_numbers = self.features, self.features.page_number == "i64"
        sizes = {self.head_size, self.value_size}
        # The large sizes that land after a lead, and those that end in a stub; see attention/row_shares.cuh.
        with_lead = set() if lands_boxes else sizes & {208, 240}
        has_stubs = any(0 < size % 64 <= 32 for size in sizes - with_lead)
        # A loading warp with 32 registers has room for one chunk. Boxes leave it more, since no lane has an address,
        # and so do the few rows that it has of a large head's step.
        chunks = max(1 + (block.loader_registers - 32) // 8, landed_steps)
        if lands_boxes:
            chunks += 1 if self.is_irregular else 2
        elif self.size > 128 and _has_light_options(features) and not has_wide_numbers:
            chunks += 0 if with_lead and block.cluster_blocks == 1 else 1  # A lead takes those registers.
        if has_stubs and features.has_softcap and (self.packed or has_wide_numbers):
            chunks = max(chunks - 1, landed_steps)
        return chunks * features.is_quantized

    def _held_and_early(self, block: _Block, keys: int, values_first: bool) -> tuple[int, int]:
        """The channels of Q and the early keys, which compete for the same registers."""
        early = 0  # Larger products hide a whole softmax of the other warpgroup.
        if not self.options and not block.is_tall and self.size <= (160 if self.features.is_quantized else 128):
            early = 96 if block.queries == 64 else 32 if block.loaders == 2 else 48
        for_keys = keys / 2 if values_first else (keys + early / 2) * self.key_registers
        if self.only_caps and self.widens_single_rows:  # The softmax then barely keeps up.
            if 128 < self.size <= 192:
                early, for_keys = 32, keys
            elif self.widens_most and block.cluster_blocks == 1 and not self.is_irregular:
                early = 16  # So few keys take no registers from Q.
            elif self.features.has_window_left and keys > 64:
                for_keys += 4  # The window's edge takes the last few.
        elif self.widens_single_rows and self.features.has_window_left and not self.options:
            for_keys += 4 * (self.size > 192 and not self.widens_most)  # likewise
        spare = block.consumer_registers - self.value_size // 2 - for_keys
        return min(self.head_size, _held_channels(self.features, spare)), early

    def _woven_slots(self, block: _Block) -> int:
        """About as many as fit a gap. It pays for a softcap or ALiBi alone, where products are too short to hide it."""
        features = self.features
        if self.only_caps:
            pays = self.size <= (224 if self.by_rows and not features.is_quantized else 192)
        else:
            only_slopes = features.has_alibi and not features.has_softcap and _has_light_options(features)
            pays = only_slopes and self.size <= 128 and not block.is_tall
        return min(max(self.value_size // 40, 2), 3 if features.is_quantized else 4) if pays else 0


def _tile_heads(queries: int, keys: int, features: Features, group: int) -> int:
    """As many as leave each head about the tokens of one warpgroup.

    That saves steps only if they are narrower than the tile, but over a cache there may also be too few tokens to fill
    it. A `mask` lets each head skip other steps.
    """
    if features.has_mask or (keys >= queries and not features.is_cached):
        return 1
    counts = {64: (), 128: (2,), 192: (3, 4, 2), 256: (4, 2)}[queries]
    return next((heads for heads in counts if group % heads == 0), 1)


def _held_channels(features: Features, registers: float) -> int:
    """How much of Q stays in the `registers` that sums, scores and weights leave.

    It pays where widening leaves shared memory no bandwidth to spare, and no option but softcap or ALiBi needs them.
    """
    if not features.is_quantized or not _has_light_options(features):
        return 0
    registers -= 28  # for addresses, the mask and the softmax's state
    registers -= 12 * features.has_draft + (4 if features.has_alibi else 8 * features.scales_first)
    return max(int(registers), 0) // 4 * 16


def _has_more_than_a_cap(features: Features) -> bool:
    """Whether an option keeps more through the main loop than softcap's factor."""
    return features.has_alibi or not _has_light_options(features)


def _has_light_options(features: Features) -> bool:
    """Whether there are none but softcap and ALiBi, which read nothing in the main loop."""
    return not option_registers(features._replace(has_softcap=False, has_alibi=False))
