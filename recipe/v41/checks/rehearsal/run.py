"""Loads rank 0 of a plan by itself, then runs a long prompt and its reply through the real engine."""

import logging
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch

from v41.checkpoint.files import Checkpoint
from v41.checks.cache.replay import Replay
from v41.checks.cache.routing import RoutingSource
from v41.checks.cache.workload import SUBJECTS, synthetic_trace
from v41.checks.rehearsal.memory import CardWatch, HostWatch, Peak, left_out
from v41.checks.rehearsal.routing import Script, scripted_ops
from v41.checks.rehearsal.timeline import Overlap, read_overlap, record_timeline
from v41.checks.rehearsal.weights import RepeatedWeights, with_engram_file
from v41.comm.group import LoopbackGroup
from v41.engine.engine import Engine
from v41.engine.plan import Plan
from v41.errors import FaultError, InputError
from v41.ops.operands import DECODE_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.paths import cache_dir
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)

RANK = 0
SEED = 0
ENGRAM_BUCKETS = 50_000
"""Rows a column: 346 MB at the release's geometry, where the real table has 16 million."""

EARLIER_ROUNDS = 1000
"""Of other conversations, replayed to get the hot-expert profile that a server would start from."""

_MS_PER_SECOND = 1e3


@dataclass(frozen=True)
class Counts:
    """One rank's. The uplink carries the bytes of all ranks."""

    misses: int
    background_loads: int
    write_backs: int
    expert_bytes_in: int
    expert_bytes_out: int
    engram_reads: int
    engram_cache_hits: int


@dataclass(frozen=True)
class Rehearsal:
    card: str
    ranks: int
    resident: float
    graphs: bool
    load_seconds: float
    prompt_tokens: int
    chunk: int
    prefill_seconds: float
    prefill: Counts
    rounds: int
    round_ms: dict[str, float]
    decode: Counts
    peaks: dict[str, Peak]
    left_out_bytes: dict[str, int]
    card_bytes: int
    within_card: bool | None  # None on a CPU
    overlap: Overlap | None


def rehearse(
    checkpoint: Checkpoint,
    plan: Plan,
    switches: Switches,
    device: torch.device,
    *,
    card_bytes: int,
    tokens: int,
    rounds: int,
    timeline: Path | None = None,
    engram_buckets: int = ENGRAM_BUCKETS,
) -> Rehearsal:
    """Only `checkpoint`'s headers are used. The timeline is of the prompt's first chunk, run again at the end."""
    if (length := tokens + rounds * DECODE_ROWS) > plan.max_model_len:
        raise InputError(f"the prompt and the rounds make {length:,} tokens, and the context is {plan.max_model_len:,}")
    geometry, on_gpu = checkpoint.geometry, device.type == "cuda"
    card_watches = [CardWatch(plan, device, card_bytes)] if on_gpu else []
    profile = Replay(geometry, plan, switches).profile(synthetic_trace(geometry, EARLIER_ROUNDS, SEED))
    source = RoutingSource(geometry.layers, geometry.experts, geometry.experts_per_token, SEED)
    picks = source.conversation(SUBJECTS, length)  # a subject that the profile has not met

    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="rehearsal-", dir=cache_dir()) as folder:  # /tmp may be in RAM
        checkpoint = with_engram_file(checkpoint, Path(folder) / "engram", engram_buckets)
        script = Script(geometry, max(plan.chunk, DECODE_ROWS), device)
        ops = scripted_ops(script, geometry, device, DriverLauncher(device) if on_gpu else None, switches)
        group = LoopbackGroup(device, RANK, len(plan.ranks))
        watches: list[HostWatch | CardWatch] = [*card_watches, HostWatch(plan)]

        began = time.perf_counter()
        weights = RepeatedWeights(checkpoint, RANK, group.world_size, switches.down_rows)
        with closing(Engine(checkpoint, weights, group, ops, plan, switches, profile)) as engine:
            del weights
            engine.warm_up()
            load_seconds = time.perf_counter() - began
            logger.info("Loaded and warmed up in %.1f s", load_seconds)

            conversation = _Conversation(engine, script, picks, tokens, plan.chunk)
            chunk_seconds, prefill = _measure(engine, conversation.chunks(), watches)
            logger.info("Read the prompt in %.2f s", sum(chunk_seconds))
            round_seconds, decode = _measure(engine, conversation.rounds(), watches)
            logger.info("Ran the rounds in %.2f s", sum(round_seconds))
            peaks = {name: peak for watch in watches for name, peak in watch.peaks().items()}
            conversation.check_logits()

            timeline = timeline or Path(folder) / "timeline.json"
            record_timeline(next(conversation.chunks()), device, timeline)
            overlap = read_overlap(timeline)

    round_ms = [_MS_PER_SECOND * seconds for seconds in round_seconds]
    return Rehearsal(
        card=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        ranks=len(plan.ranks),
        resident=plan.resident_expert_fraction,
        graphs=on_gpu and switches.cuda_graphs,
        load_seconds=load_seconds,
        prompt_tokens=tokens,
        chunk=plan.chunk,
        prefill_seconds=sum(chunk_seconds),
        prefill=prefill,
        rounds=rounds,
        round_ms={"mean": mean(round_ms), "median": median(round_ms), "least": min(round_ms), "most": max(round_ms)},
        decode=decode,
        peaks=peaks,
        left_out_bytes=left_out(plan),
        card_bytes=card_bytes,
        within_card=peaks["gpu_driver"].measured_bytes <= card_bytes if on_gpu else None,
        overlap=overlap,
    )


class _Conversation:
    """Random tokens, whose passes each return once the device has finished. Every round keeps all its rows."""

    def __init__(self, engine: Engine, script: Script, picks: np.ndarray, prompt_tokens: int, chunk: int) -> None:
        self._engine = engine
        self._script = script
        self._picks = picks
        self._chunk = chunk
        own = engine.model.weights.vocabulary  # without the other ranks, any other token would embed as zeros
        self._tokens = random.Random(SEED).choices(own, k=picks.shape[1])
        self._prompt = self._tokens[:prompt_tokens]
        self._logits = torch.empty(0)

    def chunks(self) -> Iterator[Callable[[], None]]:
        for start in range(0, len(self._prompt), self._chunk):
            stop = min(start + self._chunk, len(self._prompt))
            self._script.write(self._picks[:, start:stop])
            yield partial(self._prefill, start, stop)

    def rounds(self) -> Iterator[Callable[[], None]]:
        for start in range(len(self._prompt), len(self._tokens), DECODE_ROWS):
            self._script.write(self._picks[:, start : start + DECODE_ROWS])
            yield partial(self._decode, self._tokens[: start + DECODE_ROWS], start)

    def check_logits(self) -> None:
        if not self._logits.cpu().isfinite().all():
            raise FaultError("the rehearsal's last logits are not finite, so its timings mean nothing")

    def _prefill(self, start: int, stop: int) -> None:
        hidden = self._engine.prefill(self._prompt, start, stop, logits_from=len(self._prompt) - 1)
        if len(hidden):
            self._engine.logits(hidden)
        if self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)

    def _decode(self, tokens: list[int], start: int) -> None:
        self._logits = self._engine.decode(tokens, start)


def _measure(
    engine: Engine, passes: Iterator[Callable[[], None]], watches: list[HostWatch | CardWatch]
) -> tuple[list[float], Counts]:
    """Each pass's seconds, and what they moved together."""
    before, seconds = engine.counters(), []
    for run in passes:
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
        for watch in watches:
            watch.sample()
    counts = {name: int(total - before[name]) for name, total in engine.counters().items()}
    return seconds, Counts(
        misses=counts["expert_misses"],
        background_loads=counts["expert_admissions"],
        write_backs=counts["expert_write_backs"],
        expert_bytes_in=counts["expert_loaded_bytes"] + counts["staged_bytes"],
        expert_bytes_out=counts["expert_written_bytes"],
        engram_reads=counts["engram_reads"],
        engram_cache_hits=counts["engram_cache_hits"],
    )
