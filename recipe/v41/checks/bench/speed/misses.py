"""What a miss costs, from rounds that are repeated until nothing moves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from v41.checks.bench.speed.result import GIGA, MS_PER_SECOND, US_PER_SECOND, Figure, Row
from v41.errors import FaultError

Counts = Mapping[str, float]
"""How much the engine's counters grew in one round."""

QUIET_ROUNDS = 3
MOST_REPEATS = 40
BATCHES = 10
"""Rounds are summed in this many batches, as a single round has too few misses to tell their cost from noise."""

_TIMES = ("round_seconds", "expert_host_seconds")


def excess(repeats: Iterable[Counts]) -> dict[str, float]:
    """The counts of a round and its repeats until no expert moves, less the time that quiet rounds would take."""
    rounds: list[Counts] = []
    for counts in repeats:
        rounds.append(counts)
        # The round after the last move may still upload the table.
        if len(rounds) > QUIET_ROUNDS and not any(map(_moves_experts, rounds[-QUIET_ROUNDS - 1 :])):
            break
    else:
        raise FaultError(f"experts still moved after {len(rounds)} rounds that routed alike")
    disturbed, quiet = rounds[:-QUIET_ROUNDS], rounds[-QUIET_ROUNDS:]
    total = _summed(disturbed)
    for name in _TIMES:
        total[name] -= len(disturbed) * median(each[name] for each in quiet)
    return total


def miss_rows(excesses: Sequence[Counts], pinned_gb_per_s: float) -> Iterator[Row]:
    sums = (_summed(excesses[first::BATCHES]) for first in range(BATCHES))
    batches = [batch for batch in sums if batch["expert_misses"]]
    if not batches:
        raise FaultError("no round missed an expert")
    costs = [_costs(batch, pinned_gb_per_s) for batch in batches]
    whole = _summed(batches)
    mean = _costs(whole, pinned_gb_per_s)

    def figure(part: str) -> Figure:
        return Figure.of([each[part] for each in costs], MS_PER_SECOND)

    beyond, wire_ms = figure("beyond"), MS_PER_SECOND * mean["wire"]
    yield Row(
        name="miss",
        label="a miss, beyond its time on the wire",
        unit="ms",
        **beyond.model_dump(),
        baseline="#1277 0.36 ms (est.)",
        target=0.05,
        roofline_share=wire_ms / (wire_ms + max(beyond.median, 0)),
        note=f"the wire takes {wire_ms:.3f} ms here; mean {MS_PER_SECOND * mean['beyond']:.3f} ms "
        f"over {whole['expert_misses']:,.0f} misses, with {whole['engram_reads']:,.0f} reads of the disk",
    )
    wait_us, lane_us = (
        US_PER_SECOND * whole[name] / whole["lane_replies"] for name in ("lane_wait_seconds", "lane_seconds")
    )
    copy_rate = pinned_gb_per_s * mean["wire"] / (mean["wire"] + mean["copy"])
    write_backs, swaps = (whole[name] / whole["expert_misses"] for name in ("expert_write_backs", "expert_swaps"))
    for part, label, note in (
        ("reply", "the wait for the lane", f"{wait_us:.1f} µs a reply, of which the lane works {lane_us:.1f}"),
        ("copy", "the copy, beyond the wire", f"{copy_rate:.1f} GB/s; {swaps:.2f} swaps a miss"),
        ("host", "the store's work between rounds", ""),
        ("rest", "the rest, such as write-backs slowing a round", f"{write_backs:.2f} write-backs a miss"),
    ):
        yield Row(name=f"miss.{part}", label=f"of that, {label}", unit="ms", **figure(part).model_dump(), note=note)


def _costs(total: Counts, pinned_gb_per_s: float) -> dict[str, float]:
    """The seconds that one miss costs, by part. The wire time of background loads is not subtracted."""
    misses = total["expert_misses"]
    wire = total["expert_loaded_bytes"] / (misses + total["expert_admissions"]) / GIGA / pinned_gb_per_s
    beyond = sum(total[name] for name in _TIMES) / misses - wire
    parts = {
        "reply": total["lane_wait_seconds"] / misses,
        "copy": total["lane_copy_seconds"] / misses - wire,
        "host": total["expert_host_seconds"] / misses,
    }
    return {"wire": wire, "beyond": beyond, **parts, "rest": beyond - sum(parts.values())}


def _moves_experts(counts: Counts) -> bool:
    return counts["expert_loaded_bytes"] + counts["expert_written_bytes"] > 0


def _summed(counts: Iterable[Counts]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for each in counts:
        for name, count in each.items():
            total[name] += count
    return total
