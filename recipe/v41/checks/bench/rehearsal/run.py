"""Runs a long prompt and its reply through one rank's real engine, and watches its memory."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

import torch

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checks.bench.rehearsal.conversation import Conversation, Pass
from v41.checks.bench.rehearsal.memory import CardWatch, HostWatch, Peak, left_out
from v41.checks.bench.rehearsal.rank import ENGRAM_BUCKETS, lone_rank
from v41.checks.bench.rehearsal.timeline import Overlap, read_overlap, record_timeline
from v41.checks.bench.rehearsal.top_k import TopKCheck, checking_top_k
from v41.engine.engine import Engine
from v41.engine.plan.planner import Plan
from v41.errors import InputError
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.toolchain.driver import DriverLauncher
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)

SHALLOW_TOKENS = 8192
WARM_ROUNDS = 40

_MS_PER_SECOND = 1e3


@dataclass(frozen=True)
class Counts:
    """One rank's counters. The uplink carries the bytes of all ranks."""

    misses: int
    background_loads: int
    write_backs: int
    expert_bytes_in: int
    expert_bytes_out: int
    engram_reads: int
    engram_cache_hits: int
    kv_hits: int
    kv_misses: int
    kv_bytes_in: int
    kv_bytes_out: int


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
    warm_round_ms: dict[int, float]  # by depth: the prompt's, and a shallow one
    top_k: TopKCheck
    peaks: dict[str, Peak]
    left_out_bytes: dict[str, int]
    card_bytes: int
    within_card: bool | None  # None on a CPU
    free_bytes: int  # of `card_bytes`, at the peak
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
    drafter: DrafterFiles | None = None,
    engram_buckets: int = ENGRAM_BUCKETS,
) -> Rehearsal:
    """Runs a prompt of `tokens` and `rounds` rounds on random weights. The timeline is of the first chunk, rerun."""
    if (length := tokens + (rounds + WARM_ROUNDS + 1) * SEQUENCE_ROWS) > plan.max_model_len:
        raise InputError(f"the prompt and the rounds make {length:,} tokens, and the context is {plan.max_model_len:,}")
    on_gpu = device.type == "cuda"
    watches: list[HostWatch | CardWatch] = [CardWatch(plan, device, card_bytes)] if on_gpu else []
    launcher = DriverLauncher(device) if on_gpu else None
    with lone_rank(
        checkpoint, plan, switches, device, launcher, drafter, engram_buckets, lambda: watches.append(HostWatch(plan))
    ) as rank:
        engine, conversation = rank.engine, rank.conversation(tokens)
        chunk_seconds, prefill = _measure(engine, conversation.chunks(), watches)
        logger.info("Read the prompt in %.2f s", sum(chunk_seconds))
        round_seconds, decode = _measure(engine, conversation.rounds(rounds), watches)
        logger.info("Ran the rounds in %.2f s", sum(round_seconds))
        peaks = {name: peak for watch in watches for name, peak in watch.peaks().items()}
        warm_round_ms = {tokens: _warm_round(engine, conversation)}
        with checking_top_k(engine.model.ops, device) as top_k:
            next(conversation.rounds(1, eager=True))()
        conversation.check_logits()

        if tokens > SHALLOW_TOKENS:
            shallow = rank.conversation(SHALLOW_TOKENS)
            _measure(engine, shallow.chunks(), [])
            warm_round_ms[SHALLOW_TOKENS] = _warm_round(engine, shallow)

        timeline = timeline or rank.folder / "timeline.json"
        record_timeline(next(conversation.chunks()), device, timeline)
        overlap = read_overlap(timeline)

    round_ms = [_MS_PER_SECOND * seconds for seconds in round_seconds]
    return Rehearsal(
        card=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        ranks=len(plan.ranks),
        resident=plan.resident_expert_fraction,
        graphs=on_gpu and switches.cuda_graphs,
        load_seconds=rank.load_seconds,
        prompt_tokens=tokens,
        chunk=plan.chunk,
        prefill_seconds=sum(chunk_seconds),
        prefill=prefill,
        rounds=rounds,
        round_ms={"mean": mean(round_ms), "median": median(round_ms), "least": min(round_ms), "most": max(round_ms)},
        decode=decode,
        warm_round_ms=warm_round_ms,
        top_k=top_k,
        peaks=peaks,
        left_out_bytes=left_out(plan),
        card_bytes=card_bytes,
        within_card=peaks["gpu_driver"].measured_bytes <= card_bytes if on_gpu else None,
        free_bytes=card_bytes - peaks["gpu_driver"].measured_bytes if on_gpu else 0,
        overlap=overlap,
    )


def _warm_round(engine: Engine, conversation: Conversation) -> float:
    """The median time of a round that misses no expert, in ms."""
    seconds, _ = _measure(engine, conversation.rounds(WARM_ROUNDS, warm=True), [])
    return _MS_PER_SECOND * median(seconds[len(seconds) // 4 :])


def _measure(
    engine: Engine, passes: Iterator[Pass], watches: list[HostWatch | CardWatch]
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
        kv_hits=counts["kv_hits"],
        kv_misses=counts["kv_misses"],
        kv_bytes_in=counts["kv_loaded_bytes"],
        kv_bytes_out=counts["kv_mirrored_bytes"],
    )
