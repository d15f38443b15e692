"""Does a follow-up start from the cached conversation, and how soon?"""

from dataclasses import dataclass
from itertools import product
from statistics import median

from v41.checks.validate import published
from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.needle_task import PEOPLE
from v41.checks.validate.reply import Messages, user
from v41.checks.validate.server import thinking_field
from v41.checks.validate.sizing import K, fitting_lengths, label

_LENGTHS = (4 * K, 32 * K, 128 * K)
_TOKENS = 32
_THINKING_TOKENS = 256
_QUESTION_TOKENS = 64
_RETOKENIZED = 3  # a reply that ends inside a character, or in broken ones, comes back as more tokens
_CACHE_BLOCK = 256
_CACHE_HITS = "vllm:prefix_cache_hits_total"


@dataclass(frozen=True)
class TurnRow:
    length: int
    conversation: int
    turn: int
    """Turn 0 is the cold one."""
    prompt_tokens: int | None
    cached_tokens: int | None
    first_token_seconds: float


class Turns(Check[TurnRow]):
    name = "turns"
    title = "Follow-up turns"
    published = "{} to {} s to a follow-up's first token, at 4K to 500K.".format(*published.FOLLOW_UP_SECONDS)

    def prepare(self) -> None:
        self._tokens = self.options.tokens or (_THINKING_TOKENS if self.options.thinking else _TOKENS)
        room = self._tokens + self.options.follow_ups * (_RETOKENIZED * self._tokens + _QUESTION_TOKENS)
        self._lengths = fitting_lengths(self.options.lengths, _LENGTHS, self.server.context, room)

    async def run(self) -> None:
        for length in self._lengths:
            histories: dict[int, Messages] = {}
            for turn, conversation in product(range(self.options.follow_ups + 1), range(self.options.conversations)):
                if turn and conversation not in histories:
                    continue  # one of its turns failed
                which = f", conversation {conversation + 1}" if self.options.conversations > 1 else ""
                with self.step(where := f"{label(length)} tokens{which}, {_turn_name(turn)}"):
                    question = f"What does the {PEOPLE[turn % len(PEOPLE)]} do?"
                    if turn:
                        messages = [*histories.pop(conversation), user(question)]
                    else:
                        messages = await self.sizer.new_document(length, question)
                    histories[conversation] = await self._take_turn(messages, length, conversation, turn)
                    if turn and self.options.cache and (problem := self._cache_problem()):
                        self.failures.append(f"{where}: {problem}")
                        self.note("If this server is meant to have no prefix cache, as in phase 2, pass --no-cache.")

    async def _take_turn(self, messages: Messages, length: int, conversation: int, turn: int) -> Messages:
        fields = await self.server.optional(thinking_field(self.options.thinking))
        before = await self.server.counters()
        reply = await self.server.ask(messages, self._tokens, **fields)
        cached = reply.cached_tokens
        if cached is None and (hits := (await self.server.counted_since(before)).get(_CACHE_HITS)) is not None:
            cached = round(hits)
        self.rows.append(
            TurnRow(length, conversation, turn, reply.usage.prompt_tokens, cached, reply.first_token_seconds)
        )
        return [*messages, reply.as_message()]

    def _cache_problem(self) -> str | None:
        """What shows that the latest turn did not resume the one before."""
        row = self.rows[-1]
        chat = [other for other in self.rows if (other.length, other.conversation) == (row.length, row.conversation)]
        cold, known = chat[0].first_token_seconds, chat[-2].prompt_tokens
        if row.cached_tokens is None or row.prompt_tokens is None or known is None:
            self.note(f"Hits were judged by time: the server gives neither cached_tokens nor {_CACHE_HITS}.")
            if row.first_token_seconds > cold / 2:
                return f"it took {row.first_token_seconds:.2f} s, and the cold turn {cold:.2f} s"
        elif row.cached_tokens > row.prompt_tokens:
            return f"the server claims {row.cached_tokens:,} cached tokens in a prompt of {row.prompt_tokens:,}"
        elif row.cached_tokens < max(known - _CACHE_BLOCK, known // 2):
            return f"only {row.cached_tokens:,} of the {known:,} tokens that the server had read were cached"
        return None

    def headline(self) -> str:
        seconds = [row.first_token_seconds for row in self.rows if row.turn]
        return f"a follow-up starts in {median(seconds):,.2f} s (median)" if seconds else "no follow-up was answered"

    def table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                label(row.length) + (f" #{row.conversation + 1}" if self.options.conversations > 1 else ""),
                _turn_name(row.turn),
                figure(row.prompt_tokens),
                figure(row.cached_tokens),
                figure(row.first_token_seconds, 2),
            )
            for row in self.rows
        ]
        return Table(("length", "turn", "tokens", "cached", "first token, s"), rows, (0, 1))


def _turn_name(turn: int) -> str:
    return f"follow-up {turn}" if turn else "cold"
