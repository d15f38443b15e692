"""Decides which requests get a slot, and whether the next step reads a prompt or runs a round.

No decision here changes a request's result: its chunks follow from its prompt and from where the cache resumes it, and
a row of a round does not depend on the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from v41.engine.batching.step import Chunk, ScheduledStep, fit_drafts
from v41.engine.prefix.cache import Lookup, Overlap, PrefixCache
from v41.engine.prefix.commands import CacheCommands
from v41.engine.prefix.reuse import Prompt
from v41.ops.operands import SEQUENCE_ROWS

MOST_OVERTAKEN = 8
"""Once this many later requests have got a slot before a waiting one, it is the next, whatever its priority."""

STARVED_SECONDS = 2.0
LEAST_SHARE = 0.25
"""A prompt that others have kept waiting for STARVED_SECONDS gets this share of the time for prompts."""

_NO_CACHE = "the prefix cache is off"


@dataclass(eq=False)
class Job:
    """A request, as the batcher sees it. Its owner appends the reply to `tokens`, and sets `drafts` after a round."""

    id: str
    tokens: Sequence[int]
    prompt: Prompt
    priority: int = 0  # a lower one goes first
    most_tokens: int | None = None  # it ends at this length, prompt included
    has_grammar: bool = False  # its masks come from vLLM, so its rounds cannot run ahead
    drafts: list[int] = field(default_factory=list)
    sound: bool = True  # no NaN was seen

    lookup: Lookup | None = None  # set once it has a slot
    computed: int = 0  # the positions below this have run
    paused: Chunk | None = None
    new_tokens: int | None = None  # of its prompt, less what the cache had when it was last asked
    awaits: Overlap | None = None  # a running request that is computing a prefix of this one
    overtaken: int = 0
    owed_seconds: float = 0

    @property
    def slot(self) -> int:
        assert self.lookup is not None
        return self.lookup.slot

    @property
    def unread(self) -> int:
        """How many tokens are left for chunks."""
        return max(self.prompt.logits_from - self.computed, 0)


class Batcher:
    """Call `next_step`, have the ranks run it, and call `step_done`. Jobs are added and ended between steps."""

    def __init__(self, slots: int, chunk: int, overtaking: int, context: int, cache: PrefixCache | None) -> None:
        """A chunk of up to `overtaking` tokens may run while another is paused."""
        self.waiting: list[Job] = []  # in order of arrival
        self.running: dict[int, Job] = {}  # by slot
        self._free = list(range(slots))  # the least recently used first
        self._chunk, self._overtaking, self._context, self._cache = chunk, overtaking, context, cache
        self._ended: list[int] = []  # slots that the ranks have yet to release
        self._closing: dict[int, CacheCommands] = {}  # the cache's last commands for them
        self._overtaker: Job | None = None  # its chunk began while another was paused, and must end first
        self._is_ahead = False  # the ranks may have launched the next round already
        self._round_is_due = False
        self._reply_seconds = 0.0  # what replies are owed for the last time slice of a long prompt

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def end(self, job: Job) -> None:
        """For a job that has finished, failed or been cancelled, whether or not it has a slot."""
        if job.lookup is None:
            self.waiting.remove(job)
            return
        del self.running[job.slot]
        if job is self._overtaker:
            self._overtaker = None
        self._ended.append(job.slot)
        if self._cache is not None:
            self._closing[job.slot] = self._cache.end(
                job.slot, job.tokens, self._following(), sound=job.sound, within_chunk=job.paused is not None
            )

    def next_step(self) -> ScheduledStep:
        if self._ended:  # a step of their own, as the next request may resume from a snapshot that it saves
            step = ScheduledStep(commands=self._closing, ended=tuple(self._ended))
            self._ended, self._closing = [], {}
            return step
        if self._is_ahead:  # a new request would have to wait for that round anyway
            return self._round_of(list(self.running.values()), {})
        admitted = {job.slot: job.id for job in self._admit()}
        reader, replies = self._next_reader(), [job for job in self.running.values() if not job.unread]
        if replies and (reader is None or self._round_is_due or (self._reply_seconds > 0 and self._is_long(reader))):
            return self._round_of(replies, admitted)
        if reader is None:
            return ScheduledStep(admitted)
        if reader.paused is not None:
            return ScheduledStep(admitted, chunk=reader.paused)
        if any(job.paused for job in self.running.values()):
            self._overtaker = reader
        chunk = self._next_chunk(reader)
        return ScheduledStep(admitted, self._before_step({reader.slot: chunk.stop}), chunk=chunk)

    def step_done(self, step: ScheduledStep, seconds: float, *, paused: bool = False) -> None:
        """`paused` says that the step's chunk has layers left."""
        if self._cache is not None:
            for slot in step.commands:
                self._cache.after_step(slot)
        self._free += step.ended
        self._is_ahead = step.ahead
        if step.round:
            self._round_is_due, self._reply_seconds = False, self._reply_seconds - seconds
        if (chunk := step.chunk) is None:
            return
        reader = self.running[chunk.slot]
        self._round_is_due, self._reply_seconds = True, seconds * self._is_long(reader)
        self._charge_readers(reader, seconds)
        reader.paused = chunk if paused else None
        if not paused:
            reader.computed = chunk.stop
            self._overtaker = None

    def _admit(self) -> list[Job]:
        admitted = []
        for job in self._queue() if self._free else ():
            if not self._free:
                break
            if self._must_wait(job):
                continue
            if self._cache is None:
                job.lookup = Lookup(self._free[0], 0, _NO_CACHE)
            else:
                job.lookup = self._cache.begin(job.prompt, self._free)
            self._free.remove(job.slot)
            job.computed = job.lookup.cached_tokens
            job.new_tokens = job.unread
            for earlier in self.waiting[: self.waiting.index(job)]:
                earlier.overtaken += 1
            self.waiting.remove(job)
            self.running[job.slot] = job
            admitted.append(job)
        return admitted

    def _queue(self) -> list[Job]:
        """The waiting jobs, in the order in which they are offered a slot."""
        return sorted(self.waiting, key=lambda job: (0, 0) if job.overtaken >= MOST_OVERTAKEN else (1, job.priority))

    def _must_wait(self, job: Job) -> bool:
        """Whether a job lets a slot go: to find its prefix cached soon, or to leave the last one to a short prompt."""
        if job.awaits is not None and job.awaits.is_pending():
            return True
        is_last_slot = len(self._free) == 1 and job.overtaken < MOST_OVERTAKEN
        is_kept = is_last_slot and any(other.unread and self._is_long(other) for other in self.running.values())
        if is_kept and job.awaits is None and job.new_tokens is not None and self._is_long(job):
            return True  # without asking the cache again at every step
        cached = 0
        if self._cache is not None and self.running:
            cached, job.awaits = self._cache.preview(job.prompt, self._overtaking)
        job.new_tokens = job.prompt.logits_from - cached
        return (job.awaits is not None and job.awaits.is_pending()) or (is_kept and self._is_long(job))

    def _is_long(self, job: Job) -> bool:
        return (job.new_tokens or 0) > self._overtaking

    def _next_reader(self) -> Job | None:
        """Whose prompt is read next: of those that can run now, a starved one, or else the best."""
        if self._overtaker is not None:
            return self._overtaker
        readers = [job for job in self.running.values() if job.unread]
        if any(job.paused for job in readers):
            readers = [job for job in readers if job.paused or len(self._next_chunk(job)) <= self._overtaking]
        if starved := [job for job in readers if job.owed_seconds > STARVED_SECONDS]:
            return max(starved, key=lambda job: job.owed_seconds)
        return min(readers, key=_rank, default=None)

    def _charge_readers(self, reader: Job, seconds: float) -> None:
        readers = [job for job in self.running.values() if job.unread]
        best = min(readers, key=_rank)
        for job in readers:
            if job is not best:
                job.owed_seconds += seconds - (seconds / LEAST_SHARE if job is reader else 0)
        best.owed_seconds = min(best.owed_seconds, 0)

    def _next_chunk(self, job: Job) -> Chunk:
        assert job.lookup is not None
        end = next((fork for fork in job.lookup.forks if fork > job.computed), job.prompt.logits_from)
        return Chunk(job.slot, job.computed, min(job.computed + self._chunk, end), end)

    def _round_of(self, replies: list[Job], admitted: dict[int, str]) -> ScheduledStep:
        lengths = {job.slot: len(job.tokens) for job in replies}
        drafts = fit_drafts({job.slot: job.drafts for job in replies}, lengths, self._context)
        stops = {slot: lengths[slot] + len(own) for slot, own in drafts.items()}
        for job in replies:
            job.drafts = []
        only_rounds_follow = len(replies) == len(self.running) and not (self.waiting and self._free)
        ahead = only_rounds_follow and all(
            not job.has_grammar and stops[job.slot] + 1 < min(job.most_tokens or self._context, self._context)
            for job in replies
        )
        return ScheduledStep(admitted, self._before_step(stops, SEQUENCE_ROWS * ahead), round=drafts, ahead=ahead)

    def _before_step(self, stops: dict[int, int], ahead: int = 0) -> dict[int, CacheCommands]:
        if self._cache is None:
            return {}
        following = self._following()
        return {slot: self._cache.before_step(slot, stop, following, ahead) for slot, stop in stops.items()}

    def _following(self) -> Prompt | None:
        return self.waiting[0].prompt if self.waiting else None


def _rank(job: Job) -> tuple[int, int]:
    """Of equal priorities the shortest prompt goes first, which keeps the mean wait least."""
    return job.priority, job.unread
