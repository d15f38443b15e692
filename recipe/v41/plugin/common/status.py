"""What GET /v41/status shows. It travels as a file in the run folder, so that it is there while a step is running."""

import logging
import math
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from v41.engine.prefix.usage import Usage
from v41.plugin.common.throughput import Throughput
from v41.settings.whole_file import replacing

logger = logging.getLogger(__name__)


_LONGEST_ID = 80


STATUS_PATH = "/v41/status"
REFRESH_SECONDS = 0.5


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


class RequestRecord(BaseModel):
    """One request's figures, as the status and its line in the log give them."""

    id: str
    prompt_tokens: int
    cached_tokens: int = 0
    cache: str | None = None  # why it hit or missed; None if it never left the queue
    computed_tokens: int = 0  # how far its prefill has come, with the cached ones
    reply_tokens: int = 0
    queue_seconds: float = 0
    prefill_seconds: float = 0  # from leaving the queue to the first token
    decode_seconds: float = 0
    rounds: int = 0  # steps after the first token
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    end: str | None = None  # stop, length, abort or error

    @computed_field  # type: ignore[prop-decorator]
    @property
    def prefill_tokens_per_second(self) -> float | None:
        return ratio(self.computed_tokens - self.cached_tokens, self.prefill_seconds)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_tokens_per_second(self) -> float | None:
        return ratio(self.reply_tokens - 1, self.decode_seconds)

    def log_line(self) -> str:
        name = ascii(self.id[:_LONGEST_ID])  # a client can choose it
        parts = [f"Request {name} ended ({self.end}): {self.queue_seconds:.2f} s in the queue"]
        if self.cache is not None:
            parts.append(f"{self.cached_tokens:,} of {self.prompt_tokens:,} prompt tokens cached ({self.cache})")
            count, speed = self.computed_tokens - self.cached_tokens, self.prefill_tokens_per_second or 0
            parts.append(f"{count:,} computed in {self.prefill_seconds:.2f} s, {speed:,.1f}/s")
            parts.append(f"{self.reply_tokens:,} reply tokens")
        if self.decode_tokens_per_second is not None:
            parts[-1] += f" in {self.decode_seconds:.2f} s, {self.decode_tokens_per_second:.1f}/s"
        if self.drafted_tokens:
            parts.append(
                f"{self.accepted_tokens:,} of {self.drafted_tokens:,} drafts accepted in {self.rounds:,} rounds"
            )
        if (hit_rate := ratio(self.expert_hits, self.expert_hits + self.expert_misses)) is not None:
            parts.append(f"{hit_rate:.1%} expert hits")
        return "; ".join(parts) + "."


class WaitingRequest(BaseModel):
    id: str | None = None  # this and the next are None while its prompt is being made
    prompt_tokens: int | None = None
    queue_seconds: float | None  # None with --disable-log-stats


class ServerDescription(BaseModel):
    model: str  # its name in the API
    weights: str
    full_size: bool  # whether the model has the release's size, so that its speed compares with others' figures
    hardware: str


class Loading(BaseModel):
    """How far rank 0 has read its weights. Both fields are 0 until it begins."""

    done_bytes: int = 0
    total_bytes: int = 0


class CacheStatus(Usage):
    hit_rate: float | None  # the share of all prompt tokens that were cached


class ExpertStatus(BaseModel):
    resident_fraction: float
    hit_rate: float | None


class DrafterStatus(BaseModel):
    acceptance: float | None
    tokens_per_round: float | None


class Status(BaseModel):
    """The reply of GET /v41/status. Rates are since the start, and None until there is something to count."""

    state: Literal["loading", "idle", "prefill", "decode"]
    loading: Loading | None = None
    server: ServerDescription | None = None
    running: RequestRecord | None = None  # the first of `running_requests`
    running_requests: list[RequestRecord] = []
    queued: int = 0  # the API server counts these, as the scheduler hears of none during a step
    waiting_requests: list[WaitingRequest] = []  # the first of those to arrive
    throughput: Throughput | None = None
    prefix_cache: CacheStatus | None = None
    experts: ExpertStatus | None = None
    drafter: DrafterStatus | None = None
    recent_requests: list[RequestRecord] = []  # the latest first


class StatusFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False

    def write(self, status: Status) -> None:
        try:
            with replacing(self._path, durable=False) as partial:
                partial.write_text(status.model_dump_json(), encoding="utf-8")
        except OSError as error:
            if not self._failing:
                logger.warning("%s falls behind, as %s cannot be written: %s.", STATUS_PATH, self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return Status(state="loading", loading=Loading()).model_dump_json().encode()


class LoadingReporter:
    def __init__(self, file: StatusFile) -> None:
        self._file = file
        self._next_refresh = -math.inf

    def __call__(self, done_bytes: int, total_bytes: int) -> None:
        if done_bytes >= total_bytes or time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + REFRESH_SECONDS
            self._file.write(Status(state="loading", loading=Loading(done_bytes=done_bytes, total_bytes=total_bytes)))
