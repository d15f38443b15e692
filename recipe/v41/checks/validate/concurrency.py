"""What do several clients at once wait, what do they get in total, and do they get the same replies as one alone?"""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import asdict, dataclass
from math import ceil, isfinite, lcm
from random import Random
from statistics import median
from time import perf_counter
from typing import Any

from v41.checks.validate.agreement import NOT_JUDGED, disagreement, drift, require_finite, scoring_fields
from v41.checks.validate.check import UNMEASURED, Check, Table, figure
from v41.checks.validate.client import OnOutput
from v41.checks.validate.decode_prompts import distinct_prompts
from v41.checks.validate.reply import Json, Messages, Reply, user
from v41.checks.validate.sizing import K, fitting_lengths, label

_LENGTHS = (32 * K,)
_TOKENS = 200
_PROMPT_TOKENS = 100
_PROMPT_MULTIPLE = 4
_ALTERNATIVES = 5  # fewer than the soak's, because these replies are timed
_SHORT_REQUEST_AFTER = 0.25
"""When the short request is sent, as a share of the time that the long prompt takes alone."""


@dataclass(frozen=True)
class ConcurrencyRow:
    """One reply. The last four fields compare it with the one-client reply to its prompt."""

    clients: int | None
    beside_length: int | None
    """The length of the long prompt beside which it ran. Such a reply has no `clients`."""
    prompt: str
    first_token_seconds: float
    longest_pause_seconds: float | None
    tokens: int | None
    same_text: bool | None = None
    bit_identical: bool | None = None
    drift: float | None = None
    agrees: bool | None = None


@dataclass(frozen=True)
class Load:
    """All the prompts, answered at one number of clients."""

    clients: int
    seconds: float
    median_wait_seconds: float
    worst_wait_seconds: float
    longest_pause_seconds: float | None
    tokens_a_second_a_client: float | None
    tokens_a_second: float | None
    gain: float


@dataclass(frozen=True)
class LongPrompt:
    """A long prompt, a short request sent after it and a reply begun before it: together, and each alone."""

    length: int
    seconds: float
    seconds_alone: float
    short_wait_seconds: float
    short_wait_seconds_alone: float
    longest_pause_seconds: float | None
    longest_pause_seconds_alone: float | None


def client_counts(most: int) -> list[int]:
    """1, 2, 4 and so on, and then `most`."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})


class Concurrency(Check[ConcurrencyRow]):
    name = "concurrency"
    title = "Several clients at once"

    def prepare(self) -> None:
        self._tokens = self.options.tokens or _TOKENS
        fitting_lengths(None, [_PROMPT_TOKENS], self.server.context, self._tokens + _PROMPT_TOKENS)
        self._lengths = fitting_lengths(self.options.lengths, _LENGTHS, self.server.context, room=1)
        multiple = lcm(_PROMPT_MULTIPLE, self.options.clients)
        rng = Random(f"{self.name} {self.options.seed}")  # not decode's draw, which must be new to the server
        self._prompts = distinct_prompts(rng, multiple * ceil(self.options.prompts / multiple))
        self._alone: dict[str, Reply] = {}
        self.loads: list[Load] = []
        self.long_prompts: list[LongPrompt] = []

    async def run(self) -> None:
        self._fields = await scoring_fields(self.server, _ALTERNATIVES)
        self._fields = self._fields | await self.server.optional({"ignore_eos": True})
        # Every timed pass follows a pass over the same prompts, so none finds the prefix cache or the experts colder.
        # The first pass cannot be the reference: it alone resumes no cached prefix, which changes low bits.
        self.progress("concurrency: an untimed first pass")
        await self._answer_all(1)
        for clients in client_counts(self.options.clients):
            with self.step(_clients(clients)):
                await self._time_load(clients)
            if not self._alone:
                return
        for length in self._lengths:
            with self.step(_beside(length)):
                await self._time_long_prompt(length)

    async def _ask(self, prompt: str, on_output: OnOutput | None = None) -> Reply:
        reply = await self.server.ask([user(prompt)], self._tokens, on_output=on_output, **self._fields)
        require_finite(reply)
        return reply

    async def _answer_all(self, clients: int) -> dict[str, Reply]:
        queue, replies = iter(self._prompts), {}

        async def client() -> None:
            for prompt in queue:
                replies[prompt] = await self._ask(prompt)

        await _together(*(client() for _ in range(clients)))
        return {prompt: replies[prompt] for prompt in self._prompts}

    async def _time_load(self, clients: int) -> None:
        start = perf_counter()
        replies = await self._answer_all(clients)
        seconds = perf_counter() - start
        self._record(_clients(clients), replies, clients=clients)
        self._alone = self._alone or replies

        waits = [reply.first_token_seconds for reply in replies.values()]
        pauses = [reply.longest_pause_seconds for reply in replies.values()]
        total = _rate([reply.usage.completion_tokens for reply in replies.values()], seconds)
        running_seconds = sum(reply.decode_seconds for reply in replies.values())
        each = _rate([reply.decoded_tokens for reply in replies.values()], running_seconds)
        if total is None:
            self.note("Tokens were not measured: the server gives no usage. The gain compares times instead.")
        if None in pauses:
            self.note("A reply came in one event, so it has no pause and no speed of its own.")
        gain = 1.0
        if self.loads:
            one = self.loads[0]
            gain = total / one.tokens_a_second if total and one.tokens_a_second else one.seconds / seconds
        self.loads.append(Load(clients, seconds, median(waits), max(waits), _largest(pauses), each, total, gain))

    async def _time_long_prompt(self, length: int) -> None:
        first, second = [await self.sizer.new_document(length, "Sum this up.") for _ in range(2)]
        seconds_alone = await self._read(first)
        running, short = self._prompts[:2]
        began, read = asyncio.Event(), asyncio.Event()

        async def write_reply() -> Reply:
            reply = await self._ask(running, lambda _: began.set())
            if not read.is_set():
                self.note("The running reply ended before the long prompt was read; a longer one might pause more.")
            return reply

        async def read_long() -> float:
            await began.wait()
            seconds = await self._read(second)
            read.set()
            return seconds

        async def ask_short() -> Reply:
            await began.wait()
            await asyncio.sleep(_SHORT_REQUEST_AFTER * seconds_alone)
            if read.is_set():
                self.note(f"The prompt of {label(length)} tokens was read before the short request could be sent.")
            return await self._ask(short)

        reply, seconds, short_reply = await _together(write_reply(), read_long(), ask_short())
        self._record(_beside(length), {running: reply, short: short_reply}, length=length)
        waits = short_reply.first_token_seconds, self._alone[short].first_token_seconds
        pauses = reply.longest_pause_seconds, self._alone[running].longest_pause_seconds
        self.long_prompts.append(LongPrompt(length, seconds, seconds_alone, *waits, *pauses))

    async def _read(self, document: Messages) -> float:
        return (await self.server.ask(document, 1)).first_token_seconds

    def _record(
        self, where: str, replies: dict[str, Reply], clients: int | None = None, length: int | None = None
    ) -> None:
        """Adds a row for each reply, and one failure for all those that disagree with the one-client replies."""
        problems = []
        for prompt, reply in replies.items():
            same_text = identical = moved = agrees = None
            if alone := self._alone.get(prompt):
                same_text = (reply.reasoning, reply.text) == (alone.reasoning, alone.text)
                if alone.scored:
                    problem = disagreement(alone, reply, self.options.tolerance, self.server.client.quote)
                    problems += [problem] if problem else []
                    identical, agrees = same_text and reply.scored == alone.scored, not problem
                    moved = found if isfinite(found := drift(alone.scored, reply.scored)) else None
                else:
                    self.note(NOT_JUDGED)
            figures = reply.first_token_seconds, reply.longest_pause_seconds, reply.usage.completion_tokens
            self.rows.append(ConcurrencyRow(clients, length, prompt, *figures, same_text, identical, moved, agrees))
        if problems:
            self.failures.append(f"{where}: {len(problems)} of {len(replies)} replies disagree. First, {problems[0]}")

    def headline(self) -> str:
        last = self.loads[-1]
        total = "" if last.tokens_a_second is None else f"{last.tokens_a_second:,.1f} tokens a second, "
        return f"{_clients(last.clients)}: {total}gain {last.gain:.2f}, worst wait {last.worst_wait_seconds:,.2f} s"

    def lead(self) -> tuple[float, str] | None:
        speed, clients = self.loads[-1].tokens_a_second, self.loads[-1].clients
        return None if speed is None else (speed, f"writing for {_clients(clients)}, in total")

    def summary(self) -> Json:
        identical = [row.bit_identical for row in self.rows if row.bit_identical is not None]
        return {
            "by_clients": [asdict(load) for load in self.loads],
            "long_prompts": [asdict(long) for long in self.long_prompts],
            "bit_identical": all(identical) if identical else None,
            "largest_drift": _largest([row.drift for row in self.rows]),
        }

    def table(self) -> Table:
        waiting = ("median wait, s", "worst wait, s", "longest pause, s")
        rows: list[tuple[str, ...]] = [
            (
                figure(load.clients),
                figure(load.median_wait_seconds, 2),
                figure(load.worst_wait_seconds, 2),
                figure(load.longest_pause_seconds, 2),
                figure(load.tokens_a_second_a_client, 1),
                figure(load.tokens_a_second, 1),
                figure(load.gain, 2),
            )
            for load in self.loads
        ]
        return Table(("clients", *waiting, "tokens a second, each", "in total", "gain"), rows, ())

    def further_tables(self) -> list[Table]:
        return [table for table in (self._long_prompt_table(), self._agreement_table()) if table.rows]

    def _long_prompt_table(self) -> Table:
        headings = ("long prompt", "read, s", "alone", "short request's wait, s", "alone", "reply's pause, s", "alone")
        rows: list[tuple[str, ...]] = []
        for long in self.long_prompts:
            length, *seconds = asdict(long).values()
            rows.append((label(length), *(figure(value, 2) for value in seconds)))
        return Table(headings, rows)

    def _agreement_table(self) -> Table:
        groups = {_clients(load.clients): (load.clients, None) for load in self.loads[1:]}
        beside = {_beside(long.length): (None, long.length) for long in self.long_prompts}
        lines: list[tuple[str, ...]] = []
        for name, key in (groups | beside).items():
            rows = [row for row in self.rows if (row.clients, row.beside_length) == key]
            columns = zip(*((row.agrees, row.same_text, row.bit_identical) for row in rows), strict=True)
            lines.append((name, *map(_how_many, columns), figure(_largest([row.drift for row in rows]), 3)))
        return Table(("against one client", "agree", "same text", "bit-identical", "drift"), lines)


async def _together(*jobs: Coroutine[Any, Any, Any]) -> list[Any]:
    """The jobs' results. If one fails, the others hang up, so that they do not load the server in the next step."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count} clients"


def _beside(length: int) -> str:
    return f"beside a prompt of {label(length)} tokens"


def _rate(counts: Sequence[int | None], seconds: float) -> float | None:
    return None if None in counts or not seconds else sum(filter(None, counts)) / seconds


def _largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _how_many(marks: Sequence[bool | None]) -> str:
    return UNMEASURED if set(marks) == {None} else f"{marks.count(True)} of {len(marks)}"
