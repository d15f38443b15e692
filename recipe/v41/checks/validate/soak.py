"""Does the server stay right under mixed requests from several clients, some of which hang up?"""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from random import Random
from statistics import median

from v41.checks.validate.agreement import NOT_JUDGED, disagreement, drift, require_finite
from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.client import RequestError
from v41.checks.validate.reply import Json, Reply
from v41.checks.validate.resources import Holdings, holdings
from v41.checks.validate.sizing import K, fitting_lengths
from v41.checks.validate.soak_mix import INVALID, Job, Request, draw_jobs, greedy_requests, other_requests
from v41.errors import InputError

_LENGTHS = (K // 2, 4 * K)
_TOKENS = 48
_FOLLOW_UP_TOKENS = 64
_WARM_UP_SHARE = 0.25
_MOST_FAILURES = 20
_PROGRESS_STEPS = 10
_OUTCOMES = ("answered", "cancelled", "refused", "failed")


@dataclass(frozen=True)
class SoakRow:
    kind: str
    outcome: str
    seconds: float | None = None
    drift: float | None = None
    same_text: bool | None = None


class Soak(Check[SoakRow]):
    name = "soak"
    title = "Soak"
    published = "80 of 80 requests of its own soak succeed."

    def prepare(self) -> None:
        self._tokens = self.options.tokens or _TOKENS
        room = self._tokens + _FOLLOW_UP_TOKENS
        self._lengths = fitting_lengths(self.options.lengths, _LENGTHS, self.server.context, room)
        self._idle: dict[Request, Reply] = {}
        self._holdings: dict[str, Holdings] = {}
        if self.options.pid and not holdings(self.options.pid):
            raise InputError(f"--pid is {self.options.pid}, but this machine has no such process")

    async def run(self) -> None:
        rng = Random(self.options.seed)
        self.progress("soak: greedy replies of the idle server")
        greedy = await greedy_requests(self.server, self.sizer, rng, self._lengths)
        others = await other_requests(self.server, self.sizer, rng, self._lengths[0])
        jobs = draw_jobs(rng, greedy, others, self.options.requests, self.options.cancel)
        for request in greedy:
            if request is greedy[0] or any(job.request is request for job in jobs):
                self._idle[request] = await self._ask(request)
        self._typical_seconds = median(reply.arrivals[-1] for reply in self._idle.values())

        # Holdings are read while the server is idle, so the clients pause once.
        warm_up = round(len(jobs) * _WARM_UP_SHARE) if self.options.pid else 0
        for moment, share in (("warm", jobs[:warm_up]), ("end", jobs[warm_up:])):
            queue = iter(share)
            await asyncio.gather(*(self._client(queue) for _ in range(self.options.clients)))
            if len(self.failures) >= _MOST_FAILURES:
                self.note(f"The soak stopped after {len(self.failures)} failures.")
                return
            if share:
                await self._ask_when_quiet(greedy[0])
            if self.options.pid and (held := holdings(self.options.pid)):
                self._holdings[moment] = held
        self._judge_holdings()

    async def _client(self, queue: Iterator[Job]) -> None:
        for job in queue:
            if len(self.failures) >= _MOST_FAILURES:
                return
            try:
                row = await self._send(job)
            except RequestError as error:
                self.failures.append(f"{job.request.kind} request: {error}")
                row = SoakRow(job.request.kind, "failed")
            self.rows.append(row)
            if len(self.rows) % max(1, self.options.requests // _PROGRESS_STEPS) == 0:
                self.progress(f"soak: {len(self.rows):,} of {self.options.requests:,} requests")

    async def _send(self, job: Job) -> SoakRow:
        request = job.request
        if job.cancel_after is not None:
            await self._hang_up(request, job.cancel_after * self._typical_seconds * self.options.clients)
            return SoakRow(request.kind, "cancelled")
        if request.kind != INVALID:
            return self._judge(request, await self._ask(request))
        try:
            await self._ask(request)
        except RequestError as error:
            if error.is_refusal:
                return SoakRow(request.kind, "refused")
            raise
        raise RequestError("a number was taken for a message's content")

    async def _ask(self, request: Request, **more: object) -> Reply:
        return await self.server.ask(request.messages, self._tokens, **request.fields | more)

    async def _hang_up(self, request: Request, seconds: float) -> None:
        """Sends `request`, and hangs up after `seconds` or at its first token, whichever comes sooner."""
        try:
            async with asyncio.timeout(seconds) as deadline:
                await self._ask(request, stream=True, on_output=lambda _: _expire(deadline))
        except TimeoutError:
            pass

    async def _ask_when_quiet(self, request: Request) -> None:
        with self.step("a request to the idle server after the load"):
            self._judge(request, await self._ask(request))

    def _judge(self, request: Request, reply: Reply) -> SoakRow:
        if request.kind == "JSON" and reply.finish_reason == "stop" and not _is_json(reply.text):
            raise RequestError(f"the reply is not JSON: {self.server.client.quote(reply.text)}")
        if any(stop in reply.text for stop in request.fields.get("stop", ())):
            raise RequestError(f"the reply runs past its stop string: {self.server.client.quote(reply.text)}")
        require_finite(reply)
        if not request.compared:
            return SoakRow(request.kind, "answered", reply.arrivals[-1])

        idle, moved = self._idle[request], None
        if idle.scored:
            if problem := disagreement(idle, reply, self.options.tolerance, self.server.client.quote):
                raise RequestError(problem)
            moved = drift(idle.scored, reply.scored)
        else:
            self.note(NOT_JUDGED)
        return SoakRow(request.kind, "answered", reply.arrivals[-1], moved, reply.text == idle.text)

    def _judge_holdings(self) -> None:
        if not self.options.pid:
            self.note("Memory, threads and file descriptors were not measured; --pid names the server's process.")
        elif len(self._holdings) < 2:
            self.failures.append(f"process {self.options.pid} ended during the soak")
        else:
            warm, end = self._holdings.values()
            self.failures += end.growth_since(warm)
            self.note(
                f"Once warm, and at the end: {warm.memory_bytes / 1e6:,.0f} and {end.memory_bytes / 1e6:,.0f} MB, "
                f"{warm.threads} and {end.threads} threads, {warm.descriptors} and {end.descriptors} file descriptors."
            )

    def headline(self) -> str:
        failed = sum(row.outcome == "failed" for row in self.rows)
        return f"{len(self.rows) - failed:,} of {self.options.requests:,} requests went right"

    def summary(self) -> Json:
        outcomes = Counter(row.outcome for row in self.rows)
        return {outcome: outcomes[outcome] for outcome in _OUTCOMES} | {
            "largest_drift": _largest_drift(self.rows),
            "holdings": {moment: asdict(held) for moment, held in self._holdings.items()},
        }

    def table(self) -> Table:
        lines = []
        for kind in sorted({row.kind for row in self.rows}):
            rows = [row for row in self.rows if row.kind == kind]
            outcomes = Counter(row.outcome for row in rows)
            seconds = [row.seconds for row in rows if row.seconds is not None]
            same = [row.same_text for row in rows if row.same_text is not None]
            lines.append(
                (
                    kind,
                    *(figure(outcomes[outcome]) for outcome in _OUTCOMES),
                    figure(median(seconds) if seconds else None, 2),
                    figure(sum(same) if same else None),
                    figure(_largest_drift(rows), 3),
                )
            )
        return Table(("kind", *_OUTCOMES, "median, s", "same text", "drift"), lines)


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


def _largest_drift(rows: list[SoakRow]) -> float | None:
    return max((row.drift for row in rows if row.drift is not None), default=None)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
