"""Does a fact anywhere in a long prompt reach the answer?"""

from dataclasses import dataclass
from itertools import product

from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.needle_task import needle_task
from v41.checks.validate.reply import user
from v41.checks.validate.sizing import K, fitting_lengths, label

_LENGTHS = (8 * K, 128 * K, 500 * K)
_TOKENS = 48
_LEAST_SHARE_READ = 0.5


@dataclass(frozen=True)
class NeedleRow:
    length: int
    depth: float
    found: bool
    expected: str
    reply: str
    prompt_tokens: int | None
    cached_tokens: int | None
    first_token_seconds: float
    seed: str
    sentences: int
    """`seed`, `sentences` and `depth` are the arguments of `needle_task`."""


def percent(depth: float) -> str:
    return f"{depth * 100:g}%"


class Needle(Check[NeedleRow]):
    name = "needle"
    title = "Needle retrieval"
    published = "its needle is found at 4K, 32K, 128K and 500K."

    def prepare(self) -> None:
        self._tokens = self.options.tokens or _TOKENS
        self.lengths = fitting_lengths(self.options.lengths, _LENGTHS, self.server.context, self._tokens)

    async def run(self) -> None:
        for length, depth in product(self.lengths, self.options.depths):
            with self.step(where := f"{label(length)} tokens, depth {percent(depth)}"):
                row = await self._try(length, depth)
                self.rows.append(row)
                if not row.found:
                    self.failures.append(f"{where}: the reply is not {row.expected}")
                if row.sentences and row.prompt_tokens and row.prompt_tokens < length * _LEAST_SHARE_READ:
                    self.failures.append(f"{where}: the server read only {row.prompt_tokens:,} tokens")

    async def _try(self, length: int, depth: float) -> NeedleRow:
        seed = f"{self.options.seed}/{length}/{depth}"
        sentences = await self.sizer.sentences_for(length, lambda count: needle_task(seed, count, depth).prompt)
        task = needle_task(seed, sentences, depth)
        reply = await self.server.ask([user(task.prompt)], self._tokens)
        if reply.reasoning and not reply.text:
            self.note("A reply ended while the model was still thinking; raise --tokens.")
        return NeedleRow(
            length=length,
            depth=depth,
            found=task.is_answered_by(reply.text),
            expected=task.value,
            reply=self.server.client.quote(reply.text),
            prompt_tokens=reply.usage.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            first_token_seconds=reply.first_token_seconds,
            seed=seed,
            sentences=sentences,
        )

    def headline(self) -> str:
        return f"{sum(row.found for row in self.rows)} of {len(self.lengths) * len(self.options.depths)} found"

    def table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                label(row.length),
                percent(row.depth),
                figure(row.prompt_tokens),
                figure(row.first_token_seconds, 2),
                "found" if row.found else "missed",
                row.expected,
                row.reply,
            )
            for row in self.rows
        ]
        return Table(("length", "depth", "tokens", "first token, s", "result", "expected", "reply"), rows, (0, 4, 5, 6))
