"""How long does a prompt that the server has never seen wait for its first token?"""

from dataclasses import dataclass

from v41.checks.validate import published
from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.sizing import K, fitting_lengths, label

_LENGTHS = (100, *published.TTFT_SECONDS)
_TEMPLATE_TOKENS = K // 4
"""The tokens of a chat template's start, which is the same in every prompt and so may be cached."""


@dataclass(frozen=True)
class TtftRow:
    length: int
    prompt_tokens: int | None
    cached_tokens: int | None
    first_token_seconds: float

    @property
    def tokens(self) -> int:
        return self.prompt_tokens or self.length


class Ttft(Check[TtftRow]):
    name = "ttft"
    title = "First token, cold"

    def prepare(self) -> None:
        self._lengths = fitting_lengths(self.options.lengths, _LENGTHS, self.server.context, room=1)

    async def run(self) -> None:
        for length in self._lengths:
            with self.step(where := f"{label(length)} tokens"):
                reply = await self.server.ask(await self.sizer.new_document(length, "Sum this up."), 1)
                row = TtftRow(length, reply.usage.prompt_tokens, reply.cached_tokens, reply.first_token_seconds)
                self.rows.append(row)
                if row.cached_tokens is None:
                    self.note("The server gives no cached_tokens. Each prompt is cold because its start is random.")
                elif row.cached_tokens > _TEMPLATE_TOKENS:
                    self.failures.append(f"{where}: the server took {row.cached_tokens:,} new tokens for cached ones")
                if row.tokens < length / 2 - _TEMPLATE_TOKENS:
                    self.failures.append(f"{where}: the server read only {row.tokens:,} tokens")

    def headline(self) -> str:
        longest = max(self.rows, key=lambda row: row.length)
        return f"{label(longest.length)} tokens in {longest.first_token_seconds:,.1f} s"

    def lead(self) -> tuple[float, str]:
        longest = max(self.rows, key=lambda row: row.length)
        return longest.tokens / longest.first_token_seconds, f"reading a new prompt of {label(longest.length)}"

    def table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                label(row.length),
                figure(row.prompt_tokens),
                figure(row.first_token_seconds, 2),
                figure(row.tokens / row.first_token_seconds),
                figure(published.TTFT_SECONDS.get(row.length), 1),
            )
            for row in self.rows
        ]
        headings = ("length", "tokens", "first token, s", "tokens a second", "#1277's own, s")
        return Table(headings, rows) if self.server.is_comparable else Table(headings[:-1], [row[:-1] for row in rows])
