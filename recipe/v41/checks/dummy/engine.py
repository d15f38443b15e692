"""The engine of `v41 serve --dummy`. Its plan, loader, collectives and graphs are the real model's."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checks.dummy.routing import Script, earlier_profile, scripted_ops, synthetic_picks
from v41.checks.dummy.weights import random_sources, with_engram_stand_in
from v41.comm.group import Group
from v41.engine.backend import start_backend
from v41.engine.engine import Engine
from v41.engine.plan.planner import Plan
from v41.engine.plan.room import fit_to_cards
from v41.model.loading import Progress
from v41.ops.operands import DECODE_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.switches import Switches

_MOST_ENGRAM_BUCKETS = 500_000
_OPENING_TOKENS = 32


def engram_buckets(checkpoint: Checkpoint) -> int:
    """Rows in each column of the stand-in table: 3.5 GB for the release, so that few reads hit a rank's cache."""
    return min(_MOST_ENGRAM_BUCKETS, int(checkpoint.engram_hash.primes.min()))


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
        launcher: DriverLauncher | None = None,
        progress: Progress | None = None,
    ) -> None:
        """As `Engine.load`, but only the headers of `checkpoint` and `drafter` are used. `engram` is the stand-in."""
        geometry = checkpoint.geometry
        launcher = start_backend(geometry, group, switches, launcher)
        self._script = Script(geometry, max(plan.chunk, DECODE_ROWS), group.device)
        self._picks = synthetic_picks(geometry, plan.max_model_len)
        ops = scripted_ops(self._script, geometry, group.device, launcher, switches)
        plan = fit_to_cards(plan, checkpoint, group)
        checkpoint = with_engram_stand_in(checkpoint, engram, engram_buckets(checkpoint))
        weights, draft = random_sources(checkpoint, drafter, group.rank, group.world_size, switches.down_rows)
        profile = earlier_profile(geometry, plan, switches)
        super().__init__(
            checkpoint, weights, group, ops, plan, switches, profile, pool=pool, drafter=draft, progress=progress
        )

    def prefill(self, tokens: Sequence[int], start: int, stop: int, logits_from: int) -> Tensor:
        self._route(tokens, start, stop)
        return super().prefill(tokens, start, stop, logits_from)

    @contextmanager
    def round(self, tokens: Sequence[int], start: int) -> Iterator[None]:
        self._route(tokens, start, len(tokens))
        with super().round(tokens, start):
            yield

    def _route(self, tokens: Sequence[int], start: int, stop: int) -> None:
        """Scripts a pass's picks. Each conversation's opening shifts them, or all would find their experts warm."""
        positions = np.arange(start, stop)
        shift = zlib.crc32(np.array(tokens[:_OPENING_TOKENS], dtype=np.int32).tobytes())
        places = (positions + shift * (positions >= _OPENING_TOKENS)) % self._picks.shape[1]
        self._script.write(self._picks[:, places])
