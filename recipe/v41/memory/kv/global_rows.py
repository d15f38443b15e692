"""Where the latents and index keys lie: on the GPU, and in the host pool. docs/memory.md explains the design."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.memory.kv.pages import pages_for
from v41.memory.kv.windows import REWIND_ROWS, Span
from v41.memory.transfers import Transfers
from v41.ops.interface import Ops
from v41.ops.operands import PAGE_TOKENS, SEQUENCE_ROWS, PagedPool, Rounding, RowCache, Strip, packed_bytes
from v41.ops.workspace import aligned
from v41.settings.switches import Switches

WAITING_ROWS = REWIND_ROWS + 2
"""The length of the ring of tokens that wait for their pair's partner. It covers any rewind."""


@dataclass(frozen=True)
class KvSource:
    """One KV source's rows on the GPU."""

    ratio: int
    latents: Tensor  # a cache of the hot ring, or of all latents if none spill
    keys: Tensor  # a cache of all index keys
    waiting: Tensor  # [slots, WAITING_ROWS, 2, d]; used only at ratio 2
    older: RowCache | None  # for latents that have left the hot ring; all slots share it
    strips: Tensor  # int64 [2, Strip]: for the latents and for the keys
    borrowed_strip: Tensor  # int64 [1, Strip]: for all latents, in order, in a prefill's workspace
    page_offset: int  # where its latents start within a page
    row_bytes: int  # of one latent and one key together

    @property
    def own_bytes(self) -> int:
        """The bytes that this source holds outside the arena."""
        return self.waiting.nbytes + (0 if self.older is None else self.older.rows.nbytes + self.older.tags.nbytes)


class GlobalRows:
    """Each slot's latents and index keys. There is no host pool until `attach` is called."""

    def __init__(
        self,
        geometry: Geometry,
        length: int,
        switches: Switches,
        device: torch.device,
        accum_dtype: torch.dtype,
        slots: int,
    ) -> None:
        self.packed = switches.packed_kv
        self.sequence_pages = pages_for(length)
        self.hot_positions = switches.kv_hot_positions
        # Rejected drafts overwrite the ring's oldest rows, so it is longer than what is read from it.
        hot_pages = pages_for(self.hot_positions + SEQUENCE_ROWS) if self.packed else self.sequence_pages
        self.ring_positions = min(hot_pages, self.sequence_pages) * PAGE_TOKENS
        self.spills = hot_pages < self.sequence_pages and bool(geometry.kv_source_layers)
        self.latent_bytes = self._row_bytes(geometry.head_dim, Rounding.LATENT)
        self.page_bytes = 0
        self.pool: PagedPool | None = None
        self.mirrors = False  # whether this rank writes its rows to the pool
        self.known = [0] * slots  # the pool had the rows below this position when the slot's request began
        self._newest = [0] * slots  # where the rows end that the slot's hot ring got last
        self.loaded_bytes = self.mirrored_bytes = 0

        strips, arena_bytes = [], 0
        for layer in geometry.kv_source_layers:
            ratio = geometry.compress_ratios[layer]
            for positions, row_bytes in (
                (self.ring_positions, self.latent_bytes),
                (self.sequence_pages * PAGE_TOKENS, self._row_bytes(geometry.index_head_dim, Rounding.INDEX)),
            ):
                strips.append(Strip(arena_bytes, positions // ratio, row_bytes, ratio, self.page_bytes))
                arena_bytes += aligned(positions // ratio * row_bytes)
                self.page_bytes += PAGE_TOKENS // ratio * row_bytes
        self.arena = torch.zeros((slots, arena_bytes), dtype=torch.uint8, device=device)
        self.strips = torch.tensor(strips, dtype=torch.int64, device=device).view(-1, len(Strip._fields))
        self._pages = torch.arange(slots * self.sequence_pages, dtype=torch.int32, device=device).view(
            slots, self.sequence_pages
        )
        self.lookups = torch.zeros(2, dtype=torch.int64, device=device)  # as `RowCache.lookups`
        self.sources = {
            layer: self._source(2 * index, strips[2 * index], strips[2 * index + 1], geometry.head_dim, accum_dtype)
            for index, layer in enumerate(geometry.kv_source_layers)
        }

    @property
    def nbytes(self) -> int:
        return self.arena.nbytes + self._pages.nbytes + sum(source.own_bytes for source in self.sources.values())

    def attach(self, memory: Tensor, out_of_bounds: Tensor, mirrors: bool, transfers: Transfers) -> None:
        """Connects the host pool, whose `memory` is uint8 [pages, page bytes]."""
        self.pool = PagedPool(memory, self._pages, out_of_bounds)
        self.mirrors = mirrors
        self.transfers = transfers

    def map_pages(self, slot: int, pages: Sequence[int]) -> None:
        assert self.pool is not None
        if len(pages) > self.sequence_pages or not all(0 <= page < len(self.pool.memory) for page in pages):
            raise ValueError(f"a sequence has up to {self.sequence_pages} of the pool's {len(self.pool.memory)} pages")
        self._pages[slot].copy_(torch.tensor([*pages, *[-1] * (self.sequence_pages - len(pages))], dtype=torch.int32))

    def load(self, ops: Ops, slot: int, known: int, resident: int) -> None:
        """Starts a request whose rows below `known` are in the pool. The slot's last request shares `resident`."""
        if resident > self._newest[slot]:  # a health probe has used the slot since
            resident = 0
        overwritten = self._newest[slot] - self.ring_positions
        self.known[slot] = self._newest[slot] = known
        self.forget_older()
        if known == 0 or not self.sources:
            return
        assert self.pool is not None
        pool, memory = self.pool.of_slot(slot), self.arena[slot : slot + 1]
        oldest_hot, latents, keys = max(0, known - self.ring_positions), self.strips[0::2], self.strips[1::2]
        lost, new = range(oldest_hot, min(resident, overwritten)), range(max(oldest_hot, resident), known)
        parts = [(latents, lost), (latents, new), (keys, range(resident, known))]

        def work() -> None:
            for strips, positions in parts:
                ops.move_rows(memory, strips, pool, positions, None, outward=False)

        nbytes = 0
        for source in self.sources.values():
            lost_rows, new_rows, key_rows = (len(rows_of(positions, source.ratio)) for _, positions in parts)
            nbytes += (lost_rows + new_rows) * self.latent_bytes + key_rows * (source.row_bytes - self.latent_bytes)
        self.loaded_bytes += nbytes
        self.transfers.inward.join(self.transfers.inward.start(work, nbytes))

    def forget_older(self) -> None:
        for source in self.sources.values():
            if source.older is not None:
                source.older.tags.fill_(-1)

    def borrowed_bytes(self, stop: int, slot: int = 0) -> int:
        """What a prefill up to `stop` adds to its workspace: one source's latents, once they have spilled."""
        newest = max(stop + SEQUENCE_ROWS, self.known[slot])  # rejected drafts may have wrapped round the ring
        if not self.spills or newest <= self.ring_positions:
            return 0
        most_rows = pages_for(stop) * PAGE_TOKENS // min(source.ratio for source in self.sources.values())
        return aligned(most_rows * self.latent_bytes)

    def begin_pass(self, span: Span) -> None:
        positions = span.positions
        self._newest[span.slot] = max(self._newest[span.slot], positions.stop)
        if self.mirrors:
            new = range(max(positions.start, self.known[span.slot]), positions.stop)
            self.mirrored_bytes += sum(len(rows_of(new, each.ratio)) * each.row_bytes for each in self.sources.values())

    def counters(self, picks: int, misses: int) -> dict[str, float]:
        """Running totals. `picks` and `misses` are the values of `lookups`, which a round copies to the host."""
        return {
            "kv_hits": picks - misses,
            "kv_misses": misses,
            "kv_loaded_bytes": self.loaded_bytes + misses * self.latent_bytes,
            "kv_mirrored_bytes": self.mirrored_bytes,
        }

    def as_cache(self, memory: Tensor, rows: int, row_bytes: int) -> Tensor:
        """The start of each slot's `memory`, which is uint8 [slots, bytes]."""
        cache: Tensor = memory[:, : rows * row_bytes].unflatten(1, (rows, row_bytes))
        return cache if self.packed else cache.view(torch.float16)

    def _row_bytes(self, width: int, rounding: Rounding) -> int:
        return packed_bytes(width, rounding) if self.packed else width * torch.float16.itemsize

    def _source(self, first_strip: int, latents: Strip, keys: Strip, width: int, accum_dtype: torch.dtype) -> KvSource:
        device, older = self.arena.device, None
        if self.spills:
            lines = self.hot_positions // latents.ratio
            rows = torch.zeros((lines, latents.row_bytes), dtype=torch.uint8, device=device)
            older = RowCache(rows, torch.full((lines,), -1, dtype=torch.int32, device=device), self.lookups)
        in_order = latents._replace(offset=0, capacity=self.sequence_pages * PAGE_TOKENS // latents.ratio)
        return KvSource(
            ratio=latents.ratio,
            latents=self.as_cache(self.arena[:, latents.offset :], latents.capacity, latents.row_bytes),
            keys=self.as_cache(self.arena[:, keys.offset :], keys.capacity, keys.row_bytes),
            waiting=torch.zeros((len(self.arena), WAITING_ROWS, 2, width), dtype=accum_dtype, device=device),
            older=older,
            strips=self.strips[first_strip : first_strip + 2],
            borrowed_strip=torch.tensor([in_order], dtype=torch.int64, device=device),
            page_offset=latents.page_offset,
            row_bytes=latents.row_bytes + keys.row_bytes,
        )


def rows_of(positions: range, ratio: int) -> range:
    """The rows that the tokens at `positions` complete."""
    return range(positions.start // ratio, positions.stop // ratio)
