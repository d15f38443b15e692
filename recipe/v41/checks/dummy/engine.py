"""The engine of `v41 serve --dummy`. Its plan, loader, collectives and graphs are the real model's."""

import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checks.dummy.routing import SEED, Script, earlier_profile, scripted_ops, synthetic_picks
from v41.checks.dummy.weights import random_sources, with_engram_stand_in
from v41.comm.group import Group
from v41.engine.backend import for_cards, start_backend
from v41.engine.engine import Engine
from v41.engine.images import SharedTower
from v41.engine.inputs import RoundPart
from v41.engine.plan.planner import Plan
from v41.engine.plan.room import fit_to_cards
from v41.engine.sampling.options import SamplingOptions
from v41.model.image import ImageSpan
from v41.model.loading import Progress
from v41.ops.rounds import ROUND_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.switches import Switches

_MOST_ENGRAM_BUCKETS = 500_000
_OPENING_TOKENS = 32


def engram_buckets(checkpoint: Checkpoint) -> int:
    """Rows in each column of the stand-in table: 3.5 GB for the release, so that few reads hit a rank's cache."""
    return min(_MOST_ENGRAM_BUCKETS, int(checkpoint.engram_hash.primes.min()))


def without_loops(options: SamplingOptions) -> SamplingOptions:
    """Samples at a temperature of 1 or more. A greedy request gets a fixed seed, so its reply stays repeatable.

    A random model's likeliest tokens soon go round in a loop, which drafts and caches would make faster than real text.
    """
    seed = SEED if options.temperature == 0 else options.seed
    return replace(options, temperature=max(options.temperature, 1.0), seed=seed)


class DummyEngine(Engine):
    """An engine with random weights. A token's experts follow from its position and its conversation's opening."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        group: Group,
        plan: Plan,
        switches: Switches,
        *,
        engram: Path,
        pool: Path | None = None,
        drafter: DrafterFiles | None = None,
        tower: SharedTower | None = None,
        launcher: DriverLauncher | None = None,
        progress: Progress | None = None,
    ) -> None:
        """As `Engine.load`, but only the headers of `checkpoint` and `drafter` are used. `engram` is the stand-in."""
        geometry = checkpoint.geometry
        launcher = start_backend(geometry, group, switches, launcher, plan.sequences)
        self._script = Script(geometry, max(plan.chunk, ROUND_ROWS), group.device)
        self._picks = synthetic_picks(geometry, plan.max_model_len)
        self._overwritten: dict[int, int] = {}  # by slot: how many of its chunk's last tokens lack their picks
        if launcher is not None:
            switches = for_cards(switches, group, launcher)
        ops = scripted_ops(self._script, geometry, group.device, launcher, switches)
        plan = fit_to_cards(plan, checkpoint, group)
        checkpoint = with_engram_stand_in(checkpoint, engram, engram_buckets(checkpoint))
        weights, draft = random_sources(checkpoint, drafter, group.rank, group.world_size, switches.down_rows)
        profile = earlier_profile(geometry, plan, switches)
        super().__init__(
            checkpoint,
            weights,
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
        if self.images is not None:
            self._script.image_biases = {bias.data_ptr() for bias in self.images.router_biases}

    def start_prefill(
        self,
        tokens: Sequence[int],
        start: int,
        stop: int,
        logits_from: int,
        slot: int = 0,
        images: Sequence[ImageSpan] = (),
    ) -> Generator[bool, None, Tensor]:
        chunk = super().start_prefill(tokens, start, stop, logits_from, slot, images)
        self._overwritten[slot] = stop - start
        with closing(chunk):
            while True:
                if count := min(self._overwritten[slot], stop - start):
                    self._write([self._picks_of(tokens, range(stop - count, stop))])
                    self._overwritten[slot] = 0
                try:
                    yield next(chunk)
                except StopIteration as end:
                    hidden: Tensor = end.value
                    return hidden

    @contextmanager
    def round(self, batch: Sequence[RoundPart]) -> Iterator[int]:
        self._write([self._picks_of(part.tokens, part.positions) for part in batch])
        with super().round(batch) as rows:
            yield rows

    def _write(self, parts: list[np.ndarray]) -> None:
        picks = np.concatenate(parts, axis=1)
        self._script.write(picks)
        self._overwritten = {slot: max(count, picks.shape[1]) for slot, count in self._overwritten.items()}

    def _picks_of(self, tokens: Sequence[int], positions: range) -> np.ndarray:
        """Each conversation's opening shifts its picks, or all would find their experts warm."""
        own = np.arange(positions.start, positions.stop)
        shift = zlib.crc32(np.array(tokens[:_OPENING_TOKENS], dtype=np.int32).tobytes())
        return self._picks[:, (own + shift * (own >= _OPENING_TOKENS)) % self._picks.shape[1]]
