"""Runs one rank's passes: prefill chunks, and decode steps as CUDA graphs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from v41.engine.inputs import StepInputs
from v41.engine.passes import Rounds, run_chunk
from v41.engine.plan.footprint import LOGIT_ROWS
from v41.engine.plan.planner import Plan, engram_readers
from v41.engine.plan.room import allocating, fit_to_cards, report_margin
from v41.engine.prefix.commands import CacheCommands
from v41.engine.round_clock import GapPart, RoundClock
from v41.engine.sequence import SequenceState
from v41.memory.engram.reader import EngramReader
from v41.memory.experts.store import ExpertStore
from v41.memory.host_buffer import HostBuffer
from v41.memory.kv.pages import Resume
from v41.memory.kv.store import SLOT, KvStore, Span
from v41.model.drafter_loading import DrafterSource, place_drafter
from v41.model.loading import Progress, WeightLoader, WeightSource, embedding_bytes, expert_layouts, read_weights
from v41.model.step import skipping_pass, whole_pass
from v41.model.transformer import Transformer
from v41.ops.interface import Ops
from v41.ops.operands import DECODE_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)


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
        progress: Progress | None = None,
    ) -> None:
        """Takes all its memory and opens the Engram table before it reads a weight, so what can fail does so early."""
        geometry = self._geometry = checkpoint.geometry
        self.device = group.device
        self.plan = plan
        self._footprint = plan.ranks[group.rank].footprint
        self._switches = switches
        self._token_layers = 0
        self._clock = RoundClock()
        self._warm_up_counts: dict[str, float] = {}

        columns = share(geometry.engram_columns, group.rank, group.world_size)
        most_tokens, readers = max(plan.chunk, DECODE_ROWS), engram_readers(switches, group.world_size)
        self._engram = EngramReader(
            checkpoint.engram_hash, checkpoint.engram_table, columns, readers=readers, max_tokens=most_tokens
        )
        with allocating(plan, group):
            layouts, launcher = expert_layouts(source.slices, geometry), lane_launcher(ops, self.device)
            self.experts = ExpertStore(plan.ranks[group.rank].store, layouts, self.device, switches, launcher, profile)
            kv = KvStore(geometry, plan.max_model_len, switches, self.device, ops.accum_dtype)
            self._inputs = StepInputs(checkpoint, columns, most_tokens, self.device)
            self._embedding = HostBuffer(embedding_bytes(source.slices), self.device)
            loaders = [WeightLoader(source, self.experts, geometry, self.device)]
            self.model = Transformer(loaders[0].model(self._embedding.tensor), kv, self.experts, ops, group, switches)
            self.drafter, stores = None, [kv]
            if drafter is not None:
                self.drafter, drafter_loader = place_drafter(drafter, self.model, switches, self.device)
                loaders.append(drafter_loader)
                stores.append(self.drafter.kv)
            self._sequence = SequenceState(stores, plan.pool, pool, ops, group, self.experts.transfers)
            self.rounds = Rounds(
                self.model,
                self._inputs,
                self.experts.decode_memory,
                plan.max_model_len,
                self.drafter,
                switches.adaptive_verify,
            )
        read_weights(loaders, progress, show_bar=group.rank == 0)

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
        launcher: DriverLauncher | None = None,
        progress: Progress | None = None,
    ) -> "Engine":
        """An engine with the checkpoint's weights, on the backend that suits the group's device.

        Its `plan` is the given one, fitted to what the cards have free. A `launcher` spares loading the kernels again.
        """
        ops = choose_ops(checkpoint.geometry, group, switches, launcher)
        plan = fit_to_cards(plan, checkpoint, group)
        part = group.rank, group.world_size, switches.down_rows
        with ExitStack() as files:
            reader, draft = files.enter_context(RankReader(checkpoint, *part)), None
            if drafter is not None:
                draft = DrafterSource(drafter.geometry, files.enter_context(DrafterReader(drafter, *part)))
            return cls(
                checkpoint, reader, group, ops, plan, switches, profile, pool=pool, drafter=draft, progress=progress
            )

    def warm_up(self) -> None:
        """Runs a prefill and each size of decode step, and captures the steps' graphs. It overwrites the KV cache."""
        if self.device.type != "cuda":
            return
        profile = self.experts.scores()
        tokens = list(range(min(self.plan.chunk, self._geometry.vocab_size, 2 * self._geometry.window)))
        self.logits(self.prefill(tokens, 0, len(tokens), logits_from=0)[: self.logit_rows])
        capture = self._switches.cuda_graphs and self.model.group.capturable
        for count in range(1, min(DECODE_ROWS, self.plan.max_model_len) + 1):
            self.decode([0] * count, 0)
            if capture:
                self.rounds.capture(count)
        self.experts.restart(profile)
        self._warm_up_counts = self.counters()
        report_margin(self.model.group)
        if self.model.group.rank == 0:
            if capture:
                logger.info("A decode step is one CUDA graph")
            else:
                cause = "gloo cannot be captured" if self._switches.cuda_graphs else "VLLM_V41_CUDA_GRAPHS is off"
                logger.warning("Decoding without CUDA graphs, which is slow: %s", cause)

    def prefill(self, tokens: Sequence[int], start: int, stop: int, logits_from: int) -> Tensor:
        """Runs positions `start` to `stop` of the sequence `tokens`; returns the head's input from `logits_from` on.

        `logits_from` decides what the decoder may skip, so it must be the same for all chunks of a prompt.
        """
        self._clock.interrupt()
        span, count = Span(SLOT, self._begin_pass(start, stop, decoding=False)), stop - start
        self._inputs.write(tokens, span, self._engram.read(tokens, start, stop))
        if stop < len(tokens):
            self._engram.prefetch(tokens, stop, min(stop + self.plan.chunk, len(tokens)))
        if 0 < self._switches.empty_cache_tokens <= count and self.device.type == "cuda":
            torch.cuda.empty_cache()
        resumed = self._sequence.resumed
        if self._switches.decoder_skip:
            tails = skipping_pass(self._geometry, span.positions, logits_from, resumed.rows)
        else:
            tails = whole_pass(self._geometry, count)
        layer_tokens = [tail.full for tail in tails]
        self._token_layers += sum(layer_tokens)
        outputs, replayed = range(max(start, logits_from), stop), range(start, min(stop, resumed.rows))
        step = self._inputs.step(count, stop, span, tails, len(outputs), len(replayed))
        ends_prompt_of = stop - resumed.start if stop == len(tokens) else None
        nbytes = self._footprint.workspace_for(count) + self.model.kv.global_rows.borrowed_bytes(stop)
        with self.experts.prefill(nbytes, layer_tokens, ends_prompt_of) as memory:
            self.model.ops.workspace.begin_pass(memory)
            hidden = run_chunk(self.model, self.drafter, step)
        self._sequence.synchronize()
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits for up to `logit_rows` rows of a prefill's result. They last until the next call."""
        with self.model.ops.workspace.scope():
            return self.model.logits(hidden)

    def decode(self, tokens: Sequence[int], start: int) -> Tensor:
        """Runs the sequence `tokens` from `start` to its end; returns those positions' logits.

        `start` may lie within the previous step, whose later tokens are thereby forgotten.
        """
        with self.round(tokens, start):
            return self.rounds.run(len(tokens) - start)

    @contextmanager
    def round(self, tokens: Sequence[int], start: int) -> Iterator[None]:
        """A context for one run of `rounds` on `tokens` from `start` on. On exit the device has finished it."""
        positions = self._begin_pass(start, len(tokens), decoding=True)
        self._clock.mark(GapPart.SCHEDULING)
        self.expect_round(tokens, start)
        self._inputs.post(tokens, positions)
        self._token_layers += len(positions) * self._geometry.layers
        with self.experts.round(len(positions), self._geometry.experts_per_token):
            self._clock.start(positions)
            yield
            self.experts.await_round()
            self._clock.stop()
        self._inputs.round_engram.check()
        self._engram.end_delivery()
        self.model.group.check()
        self._sequence.check()

    def exchange(self, values: Sequence[int]) -> list[list[int]]:
        """Calls `Group.exchange` after a round, and counts its time as waiting for the other ranks."""
        self._clock.mark()
        shown = self.model.group.exchange(values)
        self._clock.mark(GapPart.RANKS)
        return shown

    def expect_round(self, tokens: Sequence[int], start: int) -> None:
        """Starts reading the Engram rows of the likely next round. Any other pass may come instead."""
        self._engram.start_delivery(tokens, start, len(tokens), self._inputs.round_engram)

    def apply(self, commands: CacheCommands) -> None:
        """Does what the prefix cache asks for ahead of a step."""
        for save in commands.saves:
            self.save_snapshot(save.length, save.pages)
        if commands.pages is not None:
            self.map_pages(commands.pages)
        if commands.resume is not None:
            self.resume(commands.resume)

    def map_pages(self, pages: Sequence[int]) -> None:
        """Sets the block table: the pool's page for each PAGE_TOKENS positions. It starts as 0, 1, 2 and so on."""
        self._sequence.map_pages(pages)

    def resume(self, resume: Resume) -> None:
        """Begins a request whose pages have been mapped. Its passes start from `resume.start`."""
        self._clock.interrupt()
        self._sequence.resume(resume)

    def save_snapshot(self, length: int, pages: Sequence[int]) -> None:
        """Saves the state at `length` tokens to `pages`. After a round, `length` may be up to DECODE_ROWS behind."""
        self._sequence.save_snapshot(length, pages)

    @property
    def expert_misses(self) -> int:
        """The running total of expert misses, which is cheaper to read than all `counters`."""
        return self.experts.placement.counters()["misses"]

    def counters(self) -> dict[str, float]:
        """Running totals, without the warm-up. It does not wait for the device."""
        totals: dict[str, float] = {"token_layers": self._token_layers}
        for part in (self.experts, self.experts.transfers, self._engram, self._inputs.round_engram, self._clock):
            totals |= part.counters()
        totals |= self.model.kv.global_rows.counters(*self.rounds.record.lookups())
        return {name: total - self._warm_up_counts.get(name, 0) for name, total in totals.items()}

    def close(self) -> None:
        self.experts.close()  # it waits for the device
        self.rounds.close()
        self._inputs.close()
        self._sequence.close()
        self._embedding.close()
        self._engram.close()

    def _begin_pass(self, start: int, stop: int, decoding: bool) -> range:
        limit, context = DECODE_ROWS if decoding else self.plan.chunk, self.plan.max_model_len
        if not 0 < stop - start <= limit or stop > context:
            raise ValueError(f"positions {start} to {stop} are not 1 to {limit} tokens within a context of {context}")
        positions = range(start, stop)
        self._sequence.begin_pass(positions, decoding)
        return positions
