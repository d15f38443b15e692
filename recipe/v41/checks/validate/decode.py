"""What does a decode round cost, on text that is new to the server and on text that it has just written?"""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from random import Random

from v41.checks.validate import published
from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.client import RequestError
from v41.checks.validate.decode_prompts import KINDS, prompts
from v41.checks.validate.reply import Json, Reply, user
from v41.checks.validate.sizing import fitting_lengths
from v41.errors import InputError

PASSES = ("fresh", "repeated")
ALL_KINDS = "all"
_TOKENS = 200
_PROMPT_TOKENS = 100
_LEAST_SECONDS_AN_EVENT = 0.0005  # no model is this fast, and a held-back stream is read faster
_DRAFTS = "vllm:spec_decode_num_drafts_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_GENERATED = "vllm:generation_tokens_total"
_MISSES = "v41_expert_misses_total"


@dataclass(frozen=True)
class DecodeRow:
    """One reply, from its first token on."""

    kind: str
    text: str
    prompt: str
    seconds: float
    rounds: int
    tokens: int | None
    misses: int | None


@dataclass(frozen=True)
class Rates:
    ms_a_round: float
    tokens_a_round: float | None
    tokens_a_second: float | None
    misses_a_round: float | None

    @classmethod
    def of(cls, rows: Sequence[DecodeRow]) -> "Rates":
        seconds, rounds = sum(row.seconds for row in rows), sum(row.rounds for row in rows)

        def ratio(counts: list[int | None], divisor: float) -> float | None:
            return None if None in counts else sum(filter(None, counts)) / divisor

        tokens, misses = [row.tokens for row in rows], [row.misses for row in rows]
        return cls(1000 * seconds / rounds, ratio(tokens, rounds), ratio(tokens, seconds), ratio(misses, rounds))


class Decode(Check[DecodeRow]):
    name = "decode"
    title = "Decode speed"
    published = (
        f"{published.FRESH_MS_A_ROUND} ms a round, {published.FRESH_TOKENS_A_SECOND} tokens a second and "
        f"{published.FRESH_MISSES_A_ROUND} misses a round on fresh text; {published.REPEATED_MS_A_ROUND:g} ms warm."
    )

    def prepare(self) -> None:
        self._tokens = self.options.tokens or _TOKENS
        if self._tokens < 2:
            raise InputError("--tokens must be 2 or more for decode, which times what follows the first token")
        fitting_lengths(None, [_PROMPT_TOKENS], self.server.context, self._tokens + _PROMPT_TOKENS)

    async def run(self) -> None:
        fields = await self.server.optional({"ignore_eos": True})
        fields = fields | await self.server.optional({"return_token_ids": True})
        drawn = prompts(Random(self.options.seed), self.options.prompts)
        for number, (kind, prompt) in enumerate(drawn, start=1):
            with self.step(f"prompt {number} of {len(drawn)}, {kind}"):
                for text in PASSES:
                    before = await self.server.counters()
                    reply = await self.server.ask([user(prompt)], self._tokens, **fields)
                    counted = await self.server.counted_since(before)
                    self.rows.append(DecodeRow(kind, text, prompt, *self._measure(reply, counted)))

    def _measure(self, reply: Reply, counted: dict[str, float]) -> tuple[float, int, int | None, int | None]:
        if len(reply.arrivals) < 2:
            raise RequestError("the whole reply came in one event, so no round could be timed")
        if reply.decode_seconds < _LEAST_SECONDS_AN_EVENT * (len(reply.arrivals) - 1):
            self.note("A reply's events came all at once, which spoils these figures. Does a proxy buffer the stream?")
        tokens = reply.decoded_tokens
        if tokens is None:
            self.note("Tokens were not measured: the server gives no usage.")
        elif counted.get(_GENERATED, 0) > (reply.usage.completion_tokens or 0):
            self.note("Other requests ran meanwhile, which spoils these figures.")
        if _MISSES not in counted:
            self.note(f"Misses were not measured: /metrics has no {_MISSES}.")

        rounds = 0
        if tokens and _DRAFTS in counted and _ACCEPTED in counted:
            # The count of drafts misses rounds without one; the other figure is short if max_tokens cut the last round.
            rounds = round(max(counted[_DRAFTS], tokens - counted[_ACCEPTED]))
        if rounds <= 0:
            self.note("Without vllm:spec_decode_* in /metrics, each event of the stream was taken for one round.")
            rounds = len(reply.arrivals) - 1
        return reply.decode_seconds, rounds, tokens, round(counted[_MISSES]) if _MISSES in counted else None

    def rates(self) -> dict[str, dict[str, Rates]]:
        """The rates by pass, then by kind of prompt."""
        return {
            text: {
                kind: Rates.of(rows)
                for kind in (*KINDS, ALL_KINDS)
                if (rows := [row for row in self.rows if row.text == text and kind in (row.kind, ALL_KINDS)])
            }
            for text in PASSES
        }

    def headline(self) -> str:
        fresh = self.rates()["fresh"][ALL_KINDS]
        speed = "" if fresh.tokens_a_second is None else f"{fresh.tokens_a_second:,.1f} tokens a second, "
        return f"{speed}{fresh.ms_a_round:,.1f} ms a round on fresh text"

    def lead(self) -> tuple[float, str] | None:
        speed = self.rates()["fresh"][ALL_KINDS].tokens_a_second
        return None if speed is None else (speed, "writing fresh text")

    def summary(self) -> Json:
        return {text: {kind: asdict(rates) for kind, rates in kinds.items()} for text, kinds in self.rates().items()}

    def table(self) -> Table:
        rows = [
            (text, kind, *map(figure, astuple(rates), (1, 2, 1, 1)))
            for text, kinds in self.rates().items()
            for kind, rates in kinds.items()
        ]
        return Table(
            ("text", "kind", "ms a round", "tokens a round", "tokens a second", "misses a round"), rows, (0, 1)
        )
