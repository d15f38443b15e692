"""Prompts of a given number of tokens, and the lengths that a server's context has room for."""

import secrets
from collections.abc import Callable, Sequence
from math import ceil
from random import Random

from v41.checks.validate.client import RequestError
from v41.checks.validate.needle_task import BLOCK, filler
from v41.checks.validate.reply import Messages, user
from v41.checks.validate.server import Server, thinking_field
from v41.checks.validate.wire import TokenCount
from v41.errors import InputError

K = 1024
ASSUMED_CONTEXT = 16 * K
_SAMPLE_SENTENCES = 2 * BLOCK
_ESTIMATE_MARGIN = 32  # for the words that are not filler
_GUESSED_CHARACTERS_A_TOKEN = 3


def label(tokens: int) -> str:
    for suffix, unit in (("M", K * K), ("K", K)):
        if tokens % unit == 0:
            return f"{tokens // unit}{suffix}"
    return f"{tokens:,}"


def fitting_lengths(given: Sequence[int] | None, defaults: Sequence[int], context: int | None, room: int) -> list[int]:
    """Prompt lengths that leave `room` tokens. Defaults that are too long give way to the longest that fits."""
    longest = (context or ASSUMED_CONTEXT) - room
    if given and (context is None or max(given) <= longest):
        return list(given)
    if longest <= 0:
        raise InputError(f"the replies need {room:,} tokens, more than the context has; lower --tokens")
    if given:
        raise InputError(
            f"a prompt of {max(given):,} tokens and {room:,} more for what follows it do not fit the server's context "
            f"of {context:,}; --lengths can go up to {longest:,}"
        )
    return sorted({min(length, longest) for length in defaults})


class Sizer:
    """Sizes prompts. It counts tokens with /tokenize, or else scales the server's count of a sample."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._has_tokenize = True
        self._empty_tokens = 0.0
        self._sentence_tokens = 0.0
        self._character_tokens = 0.0

    async def sentences_for(self, tokens: int, prompt: Callable[[int], str]) -> int:
        """The sentences of filler with which `prompt` comes just under `tokens`; 0 if it is longer without any."""
        if not self._sentence_tokens:
            await self._calibrate()
        sentences = max(0, int((tokens - await self._count(prompt(0))) / self._sentence_tokens))
        while sentences and (excess := await self._count(prompt(sentences)) - tokens) > 0:
            sentences = max(0, sentences - ceil(excess / self._sentence_tokens))
        return sentences

    async def new_document(self, tokens: int, request: str) -> Messages:
        """A prompt that no cache can hold, even after a run with the same seed."""
        return await self.document(secrets.token_hex(4), tokens, request)

    async def document(self, name: str, tokens: int, request: str) -> Messages:
        def prompt(sentences: int) -> str:
            return f"{name}\n{' '.join(filler(Random(name), sentences))}\n\n{request}"

        return [user(prompt(await self.sentences_for(tokens, prompt)))]

    async def _count(self, text: str) -> float:
        if self._has_tokenize:
            return await self._tokenize(text)
        return self._empty_tokens + len(text) * self._character_tokens + _ESTIMATE_MARGIN

    async def _tokenize(self, text: str) -> int:
        thinking = await self._server.optional(thinking_field(False))
        body = {"model": self._server.model, "messages": [user(text)]} | thinking
        return (await self._server.client.fetch(TokenCount, "/tokenize", body)).count

    async def _calibrate(self) -> None:
        short, long = (" ".join(filler(Random(0), count)) for count in (BLOCK, BLOCK + _SAMPLE_SENTENCES))
        try:
            counts = [await self._tokenize(text) for text in (short, long)]
        except RequestError:
            counts = [(await self._server.ask([user(text)], 1)).usage.prompt_tokens or 0 for text in (short, long)]
            self._has_tokenize = False
            self._server.notes.append("The server has no usable /tokenize, so prompts were sized from a sample.")
        if counts[1] <= counts[0]:
            counts = [len(text) // _GUESSED_CHARACTERS_A_TOKEN for text in (short, long)]
            self._has_tokenize = False
            self._server.notes.append("The server counts no tokens, so the lengths of prompts are guesses.")
        self._sentence_tokens = (counts[1] - counts[0]) / _SAMPLE_SENTENCES
        self._character_tokens = (counts[1] - counts[0]) / (len(long) - len(short))
        self._empty_tokens = counts[0] - len(short) * self._character_tokens
