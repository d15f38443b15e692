"""Runs one rank's passes: prefill chunks, which can pause, and rounds of several sequences as CUDA graphs."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import share
from v41.comm.group import Group
from v41.engine.backend import choose_ops, lane_launcher
from v41.engine.images import ImageEncoder, SharedTower
from v41.engine.inputs import RoundPart, StepInputs
from v41.engine.kv_slots import KvSlots
from v41.engine.passes import Rounds, run_chunk
from v41.engine.plan.footprint import LOGIT_ROWS
from v41.engine.plan.planner import Plan, engram_readers
from v41.engine.plan.room import allocating, fit_to_cards, report_margin
from v41.engine.prefix.commands import CacheCommands
from v41.engine.round_clock import GapPart, RoundClock
from v41.memory.engram.chunk import ChunkEngram
from v41.memory.engram.reader import EngramReader
from v41.memory.experts.store import ExpertStore
from v41.memory.host_buffer import HostBuffer
from v41.memory.kv.pages import Resume
from v41.memory.kv.store import KvStore
from v41.memory.kv.windows import Span
from v41.model.drafter_loading import DrafterSource, place_drafter
from v41.model.image import ImageSpan
from v41.model.loading import Progress, WeightLoader, WeightSource, embedding_bytes, expert_layouts, read_weights
from v41.model.step import ImageRows, Step, Tail, run_to_end, skipping_pass, whole_pass
from v41.model.transformer import Transformer
from v41.ops.interface import Ops
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)

_ROUND_READ_SECONDS = 0.002  # a round's Engram reads usually take less


class Engine:
    """One rank's model, stores and CUDA graphs.

    Every rank makes every call, and gets the same results. A result lasts until the next pass.
    """

    logit_rows = LOGIT_ROWS

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: WeightSource,
        group: Group,
        ops: Ops,
        plan: Plan,
        switches: Switches,
        profile: np.ndarray | None = None,
        *,
        pool: Path | None = None,
        drafter: DrafterSource | None = None,
        tower: SharedTower | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Takes all its memory and opens the Engram table before it reads a weight, so what can fail does so early."""
        geometry = self._geometry = checkpoint.geometry
        self.device = group.device
        self.plan = plan
        self._footprint = plan.ranks[group.rank].footprint
        self._switches = switches
        self._pad_token = checkpoint.engram_hash.pad_token_id
        self.shared = False  # whether other requests are running, so that a chunk is likely to pause
        self._reading: set[int] = set()  # the slots whose prompts have begun, and have chunks to come
        self._token_layers = 0
        self._clock = RoundClock()
        self._running_round = ExitStack()
        self._discarded_rounds = 0
        self._lookups = [0, 0]  # as the last finished round left them
        self._warm_up_counts: dict[str, float] = {}

        columns = share(geometry.engram_columns, group.rank, group.world_size)
        readers = engram_readers(switches, group.world_size)
        self._engram = EngramReader(
            checkpoint.engram_hash, checkpoint.engram_table, columns, readers=readers, max_tokens=plan.chunk
        )
        with allocating(plan, group):
            layouts, launcher = expert_layouts(source.slices, geometry), lane_launcher(ops, self.device)
            self.experts = ExpertStore(plan.ranks[group.rank].store, layouts, self.device, switches, launcher, profile)
            kv = KvStore(geometry, plan.max_model_len, switches, self.device, ops.accum_dtype, plan.sequences)
            self._inputs = StepInputs(checkpoint, columns, plan.sequences * SEQUENCE_ROWS, self.device)
            self._embedding = HostBuffer(embedding_bytes(source.slices), self.device)
            loaders = [WeightLoader(source, self.experts, geometry, self.device)]
            self.model = Transformer(loaders[0].model(self._embedding.tensor), kv, self.experts, ops, group, switches)
            self.drafter, stores = None, [kv]
            if drafter is not None:
                self.drafter, drafter_loader = place_drafter(drafter, self.model, switches, self.device)
                loaders.append(drafter_loader)
                stores.append(self.drafter.kv)
            self._slots = KvSlots(stores, plan.pool, pool, ops, group, self.experts.transfers)
            self.rounds = Rounds(self.model, self._inputs, self.experts.decode_memory, plan.max_model_len, self.drafter)
            self.images = None if tower is None else ImageEncoder(tower, geometry, self.experts, group, plan.chunk)
        read_weights([*loaders, self._engram.hold(plan.engram_share)], progress, show_bar=group.rank == 0)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        group: Group,
        plan: Plan,
        switches: Switches,
        profile: np.ndarray | None = None,
        *,
        pool: Path | None = None,
        drafter: DrafterFiles | None = None,
        tower: SharedTower | None = None,
        launcher: DriverLauncher | None = None,
        progress: Progress | None = None,
    ) -> "Engine":
        """An engine with the checkpoint's weights, on the backend that suits the group's device.

        Its `plan` is the given one, fitted to what the cards have free. A `launcher` spares loading the kernels again.
        """
        ops = choose_ops(checkpoint.geometry, group, switches, launcher, plan.sequences)
        plan = fit_to_cards(plan, checkpoint, group)
        part = group.rank, group.world_size, switches.down_rows
        with ExitStack() as files:
            reader, draft = files.enter_context(RankReader(checkpoint, *part)), None
            if drafter is not None:
                draft = DrafterSource(drafter.geometry, files.enter_context(DrafterReader(drafter, *part)))
            return cls(
                checkpoint,
                reader,
                group,
                ops,
                plan,
                switches,
                profile,
                pool=pool,
                drafter=draft,
                tower=tower,
                progress=progress,
            )

    def warm_up(self) -> None:
        """Runs a prefill and each shape of round, and captures the rounds' graphs. It overwrites the KV cache."""
        if self.device.type != "cuda":
            return
        profile = self.experts.scores()
        tokens = list(range(min(self.plan.chunk, self._geometry.vocab_size, 2 * self._geometry.window)))
        with self.model.ops.warming_up():
            hidden = self.prefill(tokens, 0, len(tokens), logits_from=0)
        self.logits(hidden[: self.logit_rows])
        capture = self._switches.cuda_graphs and self.model.group.capturable
        for rows, sequences in self.rounds.shapes():
            self.decode_batch([RoundPart(slot, [0] * (rows // sequences), 0) for slot in range(sequences)])
            if capture:
                self.rounds.capture(rows, sequences)
        if self.images is not None:
            self.images.warm_up()
        self.experts.restart(profile)
        self._warm_up_counts = self.counters()
        report_margin(self.model.group)
        if self.model.group.rank == 0:
            if capture:
                logger.info("A decode step is one CUDA graph")
            else:
                cause = "gloo cannot be captured" if self._switches.cuda_graphs else "VLLM_V41_CUDA_GRAPHS is off"
                logger.warning("Decoding without CUDA graphs, which is slow: %s", cause)

    def tokens_of(self, prompt: Sequence[int], images: Sequence[ImageSpan]) -> list[int]:
        """A prompt as the passes take it. Image positions have the pad, which is what Engram's n-grams see there."""
        tokens = list(prompt)
        for image in images:
            tokens[image.start : image.stop] = [self._pad_token] * image.grid.tokens
        return tokens

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        stop: int,
        logits_from: int,
        slot: int = 0,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        """Runs a whole chunk, as `start_prefill` describes it."""
        return run_to_end(self.start_prefill(tokens, start, stop, logits_from, slot, images))

    def start_prefill(
        self,
        tokens: Sequence[int],
        start: int,
        stop: int,
        logits_from: int,
        slot: int = 0,
        images: Sequence[ImageSpan] = (),
    ) -> Generator[bool, None, Tensor]:
        """Runs positions `start` to `stop` of the sequence `tokens`, and gives the head's input from `logits_from` on.

        `logits_from` decides what the decoder may skip, so it must be the same for all chunks of a prompt.
        It yields between layers, and True while it waits for the disk. Rounds may run there, and so may one chunk of
        up to `plan.overtaking_tokens`, from start to end. Closing it cancels the chunk. `images` are all the prompt's.
        """
        self._clock.interrupt()
        span = self._begin_pass(Span(slot, range(start, stop)), decoding=False)
        self._reading.add(slot)
        engram = ChunkEngram(self._engram, tokens, span.positions, self.plan.chunk)  # the disk works beside the rest
        image_rows: tuple[ImageRows, ...] = ()
        image_biases = None
        if images:
            assert self.images is not None
            image_rows = yield from self.images.rows_for(images, span.positions, self.shared)
            image_biases = self.images.router_biases
        if 0 < self._switches.empty_cache_tokens <= stop - start and self.device.type == "cuda":
            torch.cuda.empty_cache()
        ops, resumed, tails = self.model.ops, self._slots.resumed[slot], self._tails(span, logits_from)
        layer_tokens = [tail.full for tail in tails]
        outputs, replayed = range(max(start, logits_from), stop), range(start, min(stop, resumed.rows))
        ends_prompt_of = stop - resumed.start if stop == len(tokens) else None
        nbytes = self._footprint.workspace_for(stop - start) + self.model.kv.global_rows.borrowed_bytes(stop, slot)
        with (
            self.experts.prefill(nbytes, layer_tokens, ends_prompt_of, self.shared) as memory,
            self.model.playback_for(stop - start, memory) as playback,
        ):
            ops.workspace.begin_pass(memory)
            step = self._inputs.chunk_step(ops, span, tokens, tails, len(outputs), len(replayed))
            step = replace(step, images=image_rows, image_router_biases=image_biases, playback=playback)
            layers = run_chunk(self.model, self.drafter, step)
            try:
                while True:
                    if layer := next(layers):
                        yield from self._pause(layer, for_the_disk=False)
                    while not self._has_engram_rows(engram, step, layer):
                        yield from self._pause(layer, for_the_disk=True)
                    self._token_layers += layer_tokens[layer]
            except StopIteration as end:
                hidden: Tensor = end.value
        if stop == len(tokens):
            self._reading.discard(slot)
        self._slots.synchronize()
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits for up to `logit_rows` rows of a prefill's result. They last until the next call."""
        with self.model.ops.workspace.scope():
            return self.model.logits(hidden)

    def decode(self, tokens: Sequence[int], start: int, slot: int = 0) -> Tensor:
        """Runs a round of one sequence."""
        return self.decode_batch([RoundPart(slot, tokens, start)])

    def decode_batch(self, batch: Sequence[RoundPart]) -> Tensor:
        """Runs a round, and returns the logits of its rows."""
        logits = self.start_round(batch)
        self.finish_round()
        return logits

    def start_round(self, batch: Sequence[RoundPart], ahead: bool = False) -> Tensor:
        """Launches a round. Its logits and its record are there after `finish_round`.

        A part may start within its sequence's previous round, whose later tokens are thereby forgotten. Until the
        round is finished, pages may be mapped and snapshots saved, which the device does after it, but no other pass
        may begin. `ahead` says that the round has not waited for vLLM.
        """
        if ahead:
            self._clock.mark()
        with ExitStack() as running:
            logits = self.rounds.run(running.enter_context(self.round(batch)), len(batch))
            self._running_round = running.pop_all()
        self._engram.await_delivery(_ROUND_READ_SECONDS)  # the graph needs those rows first
        self.experts.start_background()
        return logits

    def finish_round(self, ahead: bool = False) -> None:
        """Waits for the round that was started, with the same `ahead`. Raises FaultError if it has failed."""
        if ahead:
            self._clock.come_back()
        self._running_round.close()

    def discard_round(self) -> None:
        """Finishes a round that nobody wants. All state is addressed by position, so it has done no harm."""
        self.finish_round(ahead=True)
        self._discarded_rounds += 1

    @contextmanager
    def round(self, batch: Sequence[RoundPart]) -> Iterator[int]:
        """A context for one run of `rounds`, which yields the count of rows. On exit the device has finished it."""
        rows = sum(len(self._begin_pass(Span(part.slot, part.positions), decoding=True).positions) for part in batch)
        self._clock.mark(GapPart.SCHEDULING)
        self.expect_round(batch)
        self._inputs.post(batch)
        self._token_layers += rows * self._geometry.layers
        with self.experts.round(rows, self._geometry.experts_per_token, keep_loan=bool(self._reading)):
            self._clock.start(batch[0].positions)
            yield rows
            self.experts.await_round()
            self._clock.stop(*self.rounds.record.times())
        self._lookups = self.rounds.record.lookups()
        self._inputs.round_engram.check()
        self._engram.end_delivery()
        self.model.group.check()
        self._slots.check()

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        """Calls `Group.exchange` after a round, and counts its time as waiting for the other ranks."""
        self._clock.mark()
        shown = self.model.group.exchange(values)
        self._clock.mark(GapPart.RANKS)
        return shown

    def expect_round(self, batch: Sequence[RoundPart]) -> None:
        """Starts reading the Engram rows of the likely next round. Any other pass may come instead."""
        self._engram.start_delivery([(part.tokens, part.start) for part in batch], self._inputs.round_engram)

    def apply(self, commands: CacheCommands, slot: int = 0) -> None:
        """Does what the prefix cache asks for ahead of a step."""
        for save in commands.saves:
            self.save_snapshot(save.length, save.pages, slot)
        if commands.pages is not None:
            self.map_pages(commands.pages, slot)
        if commands.resume is not None:
            self.resume(commands.resume, slot)

    def map_pages(self, pages: Sequence[int], slot: int = 0) -> None:
        """Sets a slot's block table: the pool's page for each PAGE_TOKENS positions. At first they are in order."""
        self._slots.map_pages(slot, pages)

    def resume(self, resume: Resume, slot: int = 0) -> None:
        """Begins a request whose pages have been mapped. Its passes start from `resume.start`."""
        self._clock.interrupt()
        self._slots.resume(slot, resume)

    def save_snapshot(self, length: int, pages: Sequence[int], slot: int = 0) -> None:
        """Saves the state at `length` tokens to `pages`. After a round, `length` may be up to SEQUENCE_ROWS behind."""
        self._slots.save_snapshot(slot, length, pages)

    def has_finite_windows(self, slot: int) -> bool:
        return all(ring.isfinite().all() for ring in self.model.kv.windows.rings[:, slot])

    def release(self, slot: int) -> None:
        """Ends the slot's request, whose chunk has ended or was closed. Afterwards nothing writes to its pages."""
        self._reading.discard(slot)
        self._slots.release()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def synchronize(self) -> None:
        """Waits for the layers that a paused chunk has launched."""
        self._clock.interrupt()
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @property
    def expert_misses(self) -> int:
        """The running total of expert misses, which is cheaper to read than all `counters`."""
        return self.experts.placement.counters()["misses"]

    def counters(self) -> dict[str, float]:
        """Running totals, without the warm-up. It does not wait for the device."""
        totals: dict[str, float] = {"token_layers": self._token_layers, "rounds_discarded": self._discarded_rounds}
        totals["images_encoded"] = 0 if self.images is None else self.images.encoded
        for part in (self.experts, self.experts.transfers, self._engram, self._inputs.round_engram, self._clock):
            totals |= part.counters()
        totals |= self.model.kv.global_rows.counters(*self._lookups)
        return {name: total - self._warm_up_counts.get(name, 0) for name, total in totals.items()}

    def close(self) -> None:
        self.experts.close()  # it waits for the device
        self.rounds.close()
        self._inputs.close()
        self._slots.close()
        self._embedding.close()
        self._engram.close()

    def _begin_pass(self, span: Span, decoding: bool) -> Span:
        start, stop = span.positions.start, span.positions.stop
        limit, context = SEQUENCE_ROWS if decoding else self.plan.chunk, self.plan.max_model_len
        if not 0 < stop - start <= limit or stop > context:
            raise ValueError(f"positions {start} to {stop} are not 1 to {limit} tokens within a context of {context}")
        self._slots.begin_pass(span, decoding)
        return span

    def _pause(self, layer: int, for_the_disk: bool) -> Iterator[bool]:
        """Lets other passes run before a chunk's `layer`."""
        with self.model.ops.workspace.set_aside():
            yield for_the_disk
        self.experts.stage(layer, self.shared)

    def _has_engram_rows(self, engram: ChunkEngram, step: Step, layer: int) -> bool:
        """Whether every rank has the rows that `layer` needs, after a short wait."""
        has_own = engram.upload(step.engram_rows, layer)
        return layer not in step.engram_rows or all(ready for (ready,) in self.model.group.exchange([has_own]))

    def _tails(self, span: Span, logits_from: int) -> tuple[Tail, ...]:
        if not self._switches.decoder_skip:
            return whole_pass(self._geometry, len(span.positions))
        return skipping_pass(self._geometry, span.positions, logits_from, self._slots.resumed[span.slot].rows)
