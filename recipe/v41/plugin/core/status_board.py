"""Follows the scheduler's requests, for /v41/status and the log."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from v41.engine.prefix.cache import Lookup
from v41.engine.prefix.usage import Usage
from v41.plugin.common.status import (
    REFRESH_SECONDS,
    CacheStatus,
    DrafterStatus,
    ExpertStatus,
    RequestRecord,
    Status,
    StatusFile,
    ratio,
)
from v41.plugin.common.throughput import Throughput

logger = logging.getLogger(__name__)

RECENT_REQUESTS = 20
_SUMMED = ("prompt_tokens", "cached_tokens", "rounds", "drafted_tokens", "accepted_tokens")


class Progress(NamedTuple):
    """What a step did for one request."""

    request_id: str
    computed: int  # how far its prompt has come
    drafted: int
    sampled: int


class StatusBoard:
    def __init__(self, file: StatusFile, resident_fraction: float, usage: Usage | None, *, drafting: bool) -> None:
        self._file = file
        self._resident_fraction, self._usage, self._drafting = resident_fraction, usage, drafting
        self._queued: dict[str, tuple[RequestRecord, float]] = {}  # with the time of arrival
        self._running: dict[str, RequestRecord] = {}
        self._last_step: dict[str, float] = {}  # when each running request began or last took a step
        self._last_gain: dict[str, float] = {}  # the same, for steps that gave tokens: a chunk takes several
        self._throughput = Throughput()
        self._recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)
        self._totals: Counter[str] = Counter()  # of the requests that have run
        self._expert_hits = self._expert_misses = 0
        self._next_refresh = -math.inf
        self._publish()

    def queued(self, request_id: str, prompt_tokens: int, arrival: float) -> None:
        """`arrival` is a monotonic time."""
        self._queued[request_id] = RequestRecord(id=request_id, prompt_tokens=prompt_tokens), arrival

    def left_queue(self, request_id: str, end: str) -> None:
        """Records the end of a request that never ran."""
        if request_id in self._queued:
            self._close(self._dequeue(request_id), end)

    def is_queued(self, request_id: str) -> bool:
        return request_id in self._queued

    def started(self, request_id: str, lookup: Lookup, usage: Usage | None) -> None:
        record = self._running[request_id] = self._dequeue(request_id)
        self._last_step[request_id] = self._last_gain[request_id] = time.monotonic()
        record.cached_tokens = record.computed_tokens = lookup.cached_tokens
        record.cache, self._usage = lookup.reason, usage
        self._publish()

    def stepped(self, requests: Iterable[Progress], counters: Mapping[str, float]) -> None:
        """Records a step. `counters` are the engine's running totals; a round's experts count for all its requests."""
        hits, misses, now = int(counters["expert_hits"]), int(counters["expert_misses"]), time.monotonic()
        is_news, clock = False, time.time()
        for request_id, computed, drafted, sampled in requests:
            record = self._running[request_id]
            seconds, self._last_step[request_id] = now - self._last_step[request_id], now
            read = 0 if record.reply_tokens else computed - record.computed_tokens
            if read > 0 or sampled:
                since, self._last_gain[request_id] = now - self._last_gain[request_id], now
                self._throughput.count(max(read, 0), sampled, clock - since, clock)
            if record.reply_tokens:
                record.decode_seconds += seconds
                record.rounds += 1
                record.drafted_tokens += drafted
                record.accepted_tokens += max(sampled - 1, 0)
            else:
                record.prefill_seconds += seconds
                is_news |= computed != record.computed_tokens
                record.computed_tokens = computed
            record.reply_tokens += sampled
            record.expert_hits += hits - self._expert_hits
            record.expert_misses += misses - self._expert_misses
        self._expert_hits, self._expert_misses = hits, misses
        if is_news:
            self._publish()

    def refresh(self) -> None:
        """Shows a reply's progress, at intervals."""
        if time.monotonic() >= self._next_refresh:
            self._publish()

    def ended(self, request_id: str, end: str, reply_tokens: int) -> None:
        """Records a running request's end. `reply_tokens` are those kept, as a stop may cut a round short."""
        if (record := self._running.pop(request_id, None)) is None:
            return  # it had a slot but no step, and `left_queue` has recorded it
        del self._last_step[request_id], self._last_gain[request_id]
        record.reply_tokens = reply_tokens
        self._totals.update({name: getattr(record, name) for name in _SUMMED})
        self._close(record, end)

    def cache_changed(self, usage: Usage) -> None:
        if usage != self._usage:
            self._usage = usage
            self._publish()

    def _dequeue(self, request_id: str) -> RequestRecord:
        record, arrival = self._queued.pop(request_id)
        record.queue_seconds = time.monotonic() - arrival
        return record

    def _close(self, record: RequestRecord, end: str) -> None:
        record.end = end
        logger.info("%s", record.log_line())
        self._recent.appendleft(record)
        self._publish()

    def _publish(self) -> None:
        totals, running = self._totals, next(iter(self._running.values()), None)
        expert_hit_rate = ratio(self._expert_hits, self._expert_hits + self._expert_misses)
        status = Status(
            state="idle" if running is None else "decode" if running.reply_tokens else "prefill",
            running=running,
            running_requests=list(self._running.values()),
            throughput=self._throughput,
            experts=ExpertStatus(resident_fraction=self._resident_fraction, hit_rate=expert_hit_rate),
            recent_requests=list(self._recent),
        )
        if self._usage is not None:
            hit_rate = ratio(totals["cached_tokens"], totals["prompt_tokens"])
            status.prefix_cache = CacheStatus(**dict(self._usage), hit_rate=hit_rate)
        if self._drafting:
            status.drafter = DrafterStatus(
                acceptance=ratio(totals["accepted_tokens"], totals["drafted_tokens"]),
                tokens_per_round=ratio(totals["accepted_tokens"] + totals["rounds"], totals["rounds"]),
            )
        self._file.write(status)
        self._next_refresh = time.monotonic() + REFRESH_SECONDS
