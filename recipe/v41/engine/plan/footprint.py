"""What a rank needs beside its experts, found by running the real passes on tensors that have shapes but no memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.projector import VisionGeometry
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import rank_slices, share
from v41.comm.group import LoopbackGroup
from v41.engine.images import image_host_bytes
from v41.engine.inputs import StepInputs
from v41.engine.kv_slots import least_pool
from v41.engine.passes import Rounds, run_chunk
from v41.memory.experts.staging import tile_picks
from v41.memory.kv.pages import PoolPlan
from v41.memory.kv.store import KvStore
from v41.memory.kv.windows import Span
from v41.memory.transfers import Transfers
from v41.model.drafter_loading import DrafterSource, place_drafter
from v41.model.loading import WeightLoader, embedding_bytes, expert_layouts
from v41.model.step import Tail, run_to_end, whole_pass
from v41.model.transformer import Transformer
from v41.model.vision import scratch_bytes, tower_dtype
from v41.ops.cuda.backend import CudaOps, check_geometry
from v41.ops.matrix import ExpertLayout, RoutedExperts
from v41.ops.operands import SEQUENCE_ROWS, ExpertTile, Routing, SortedPicks
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.launcher import DryLauncher
from v41.ops.workspace import StackWorkspace, aligned
from v41.settings.switches import Switches

LOGIT_ROWS = 32
"""Logits are made for this many tokens at a time: those of a whole chunk would take gigabytes."""

SHORT_CHUNKS = (128, 512, 2048)
"""Sizes below the full chunk whose workspace is measured too, so that a short prompt borrows little."""

OVERTAKING_TOKENS = SHORT_CHUNKS[-1]
"""The longest chunk that may run while another is paused, for which the plan keeps a second workspace."""

META = torch.device("meta")
_PLENTY = 1 << 48


@dataclass(frozen=True)
class Footprint:
    expert_bytes: tuple[int, ...]  # of one expert, by layer
    dense_bytes: int
    drafter_bytes: int
    embedding_bytes: int  # on the host
    kv_bytes: int
    input_bytes: int
    decode_bytes: int
    prefill_bytes: tuple[tuple[int, int], ...]  # (most tokens, workspace bytes), by rising tokens
    borrowed_kv_bytes: int  # extra prefill workspace at the greatest depth
    overtaking_tokens: int  # 0 with one slot
    least_pool: PoolPlan
    tower_bytes: int = 0  # the vision tower's scratch, which comes before a chunk's workspace and in its place
    image_host_bytes: int = 0  # of all ranks together

    @property
    def largest_workspace_bytes(self) -> int:
        """Of a whole chunk at the greatest depth, and of one that overtakes it there."""
        whole = max(self.tower_bytes, max(nbytes for _, nbytes in self.prefill_bytes) + self.borrowed_kv_bytes)
        if not self.overtaking_tokens:
            return whole
        return aligned(whole) + max(
            self.tower_bytes, self.workspace_for(self.overtaking_tokens) + self.borrowed_kv_bytes
        )

    def workspace_for(self, tokens: int) -> int:
        return next(nbytes for most, nbytes in self.prefill_bytes if tokens <= most)


class _WorstCaseExperts:
    """An `ExpertSource` without experts, whose one tile is as large as a tile can be."""

    def __init__(self, layouts: Sequence[ExpertLayout], experts: int) -> None:
        self._experts = experts
        arena, slots = _bytes(0), torch.empty(experts, dtype=torch.int64, device=META)
        self.layers = [RoutedExperts(layout, arena, slots) for layout in layouts]

    def put(self, layer: int, expert: int, packed: Tensor) -> None:
        pass

    def fetcher(self, layer: int) -> None:
        pass

    def tiles(self, layer: int, routing: Routing, picks: SortedPicks) -> Iterator[tuple[ExpertTile, RoutedExperts]]:
        yield ExpertTile(range(self._experts), range(tile_picks(*routing.experts.shape))), self.layers[layer]


class DryRank:
    """A rank's model on the meta device. Without `kernels` it has the reference backend, which needs no workspace."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        drafter_files: DrafterFiles | None,
        group: LoopbackGroup,
        max_model_len: int,
        switches: Switches,
        kernels: bool,
        sequences: int = 1,
    ) -> None:
        geometry, rank, world_size = checkpoint.geometry, group.rank, group.world_size
        self._max_model_len, self._kernels = max_model_len, kernels
        self._shard_tokens = switches.shard_tokens if world_size > 1 else 0
        self.round_bytes = cache(self._round_bytes)
        reader = RankReader(checkpoint, rank, world_size, down_rows=switches.down_rows)
        self._layouts = expert_layouts(reader.slices, geometry)
        experts = _WorstCaseExperts(self._layouts, geometry.experts)
        self._loader = WeightLoader(reader, experts, geometry, META)
        self._embedding = _bytes(embedding_bytes(reader.slices))
        self.kv = kv = KvStore(geometry, max_model_len, switches, META, torch.float32, sequences)
        columns = share(geometry.engram_columns, rank, world_size)
        self._inputs = StepInputs(checkpoint, columns, sequences * SEQUENCE_ROWS, META)
        self._workspace, self._memory = StackWorkspace(), _bytes(_PLENTY)
        ops = CudaOps(geometry, DryLauncher(), self._workspace) if kernels else ReferenceOps(geometry, META)
        self._model = Transformer(self._loader.model(self._embedding), kv, experts, ops, group, switches)
        self._drafter = None
        if drafter_files is not None:
            weights = DrafterReader(drafter_files, rank, world_size, switches.down_rows)
            source = DrafterSource(drafter_files.geometry, weights)
            self._drafter, _ = place_drafter(source, self._model, switches, META)
        self._rounds = Rounds(self._model, self._inputs, self._memory, max_model_len, self._drafter)
        self._pool = least_pool([kv] if self._drafter is None else [kv, self._drafter.kv], switches.session_prefix)
        if self._pool.pages:
            out_of_bounds = torch.empty(1, dtype=torch.int32, device=META)
            kv.global_rows.attach(_bytes(self._pool.pages, self._pool.page_bytes), out_of_bounds, True, Transfers(META))

    def footprint(self, chunk: int, known: dict[range, int]) -> Footprint:
        """`known` keeps the chunks' workspaces for the next rank that differs only in its context or slots."""
        deepest, sequences = self._max_model_len, self.kv.slots
        decode_bytes = self.round_bytes(SEQUENCE_ROWS)
        sizes = *(size for size in SHORT_CHUNKS if size < chunk), chunk
        passes = [range(deepest - tokens, deepest) for tokens in sizes]
        known |= {each: self._most_chunk_bytes(each) for each in passes if each not in known}
        # A sum, because a chunk's last tile can be short enough for the decode kernels, which have their own scratch.
        prefill_bytes = tuple((len(each), known[each] + decode_bytes) for each in passes)
        return Footprint(
            expert_bytes=tuple(layout.nbytes for layout in self._layouts),
            dense_bytes=self._loader.dense_bytes,
            drafter_bytes=0 if self._drafter is None else self._drafter.nbytes,
            embedding_bytes=self._embedding.nbytes,
            kv_bytes=self.kv.nbytes,
            input_bytes=self._rounds.nbytes,
            decode_bytes=decode_bytes if sequences == 1 else self.round_bytes(sequences * SEQUENCE_ROWS, sequences),
            prefill_bytes=prefill_bytes,
            borrowed_kv_bytes=self.kv.global_rows.borrowed_bytes(deepest),
            overtaking_tokens=0 if sequences == 1 else min(OVERTAKING_TOKENS, chunk),
            least_pool=self._pool,
        )

    def _round_bytes(self, rows: int, sequences: int = 1) -> int:
        if not self._kernels:
            return 0
        self._workspace.peak_bytes = 0
        self._rounds.device_pass(rows, sequences)
        return self._workspace.peak_bytes

    def _most_chunk_bytes(self, positions: range) -> int:
        """A sharded chunk may need most once it is too short for that, as every rank then has the whole stream."""
        nbytes, fewest = self.chunk_bytes(positions), self._shard_tokens
        if not 1 < fewest <= len(positions):
            return nbytes
        _, *unsharded = whole_pass(self._model.ops.geometry, fewest - 1)
        return max(nbytes, self.chunk_bytes(positions, (Tail(len(positions), fewest - 1), *unsharded)))

    def chunk_bytes(self, positions: range, tails: tuple[Tail, ...] | None = None) -> int:
        """A prefill chunk's workspace, less the room that it borrows for latents. By default it skips nothing."""
        if not self._kernels:
            return 0
        tails = tails or whole_pass(self._model.ops.geometry, len(positions))
        self._workspace.peak_bytes = 0
        self._workspace.begin_pass(self._memory)
        step = self._inputs.chunk_step(self._model.ops, Span(0, positions), (), tails, tails[-1].full)
        if len(hidden := run_to_end(run_chunk(self._model, self._drafter, step))):
            self._model.logits(hidden[:LOGIT_ROWS])
        return self._workspace.peak_bytes - self.kv.global_rows.borrowed_bytes(positions.stop)


class Footprints:
    """Measures a model's ranks under one setting after another. A measurement takes a second, so none is repeated."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        drafter: DrafterFiles | None,
        world_size: int,
        switches: Switches,
        kernels: bool,
        vision: VisionGeometry | None = None,
    ) -> None:
        if kernels:
            for geometry in (checkpoint.geometry, *([] if drafter is None else [drafter.geometry.stages])):
                check_geometry(geometry, down_parts=1 if switches.down_rows else world_size)
        self.checkpoint, self.drafter, self.switches, self._kernels = checkpoint, drafter, switches, kernels
        self.world_size, self._vision = world_size, vision
        self.shards = kernels and world_size > 1 and switches.shard_tokens > 0  # whether the cards shard long chunks
        slices = (rank_slices(checkpoint, rank, world_size, switches.down_rows).values() for rank in range(world_size))
        shapes = [[(len(part.rows), len(part.columns), part.nbytes) for part in parts] for parts in slices]
        self._twins = [shapes.index(own) for own in shapes]  # for each rank, the first whose slices have its shapes
        self._chunks: dict[tuple[int, bool], dict[range, int]] = defaultdict(dict)
        self._dry_rank = cache(self._make_dry_rank)

    def of(
        self, max_model_len: int, chunk: int, sequences: int, drafts: bool = True, sees: bool = True
    ) -> list[Footprint]:
        """Each rank's footprint. Without `drafts` the drafter is left out, and without `sees` the vision tower."""
        measured = {
            rank: self._dry_rank(rank, max_model_len, sequences, drafts).footprint(chunk, self._chunks[rank, drafts])
            for rank in set(self._twins)
        }
        if sees and (vision := self._vision) is not None:
            scratch = scratch_bytes(vision, tower_dtype(self._kernels))
            host = image_host_bytes(vision, self.checkpoint.geometry, self._kernels, self.world_size, chunk)
            measured = {
                rank: replace(own, tower_bytes=scratch, image_host_bytes=host) for rank, own in measured.items()
            }
        return [measured[rank] for rank in self._twins]

    def _make_dry_rank(self, rank: int, max_model_len: int, sequences: int, drafts: bool) -> DryRank:
        group, drafter = LoopbackGroup(META, rank, self.world_size), self.drafter if drafts else None
        return DryRank(self.checkpoint, drafter, group, max_model_len, self.switches, self._kernels, sequences)


def _bytes(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.uint8, device=META)
