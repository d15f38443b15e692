"""The server under test: its model and context, and which of vLLM's extras it has."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite

from prometheus_client.parser import text_string_to_metric_families

from v41.checks.validate.client import Client, OnOutput, RequestError
from v41.checks.validate.reply import Json, Messages, Reply, user
from v41.checks.validate.wire import DescribedStatus, Description, ModelList, ScoredPrompt, TokenIds
from v41.errors import FaultError, InputError

GREETING = [user("Hello")]
_ENCODE_BYTES = 120_000  # /tokenize may refuse over 128K tokens, and a token has at least one byte
_MINUS_INFINITY = -9999.0  # as vLLM writes it in JSON
_ROUNDING = 1e-3


def thinking_field(on: bool) -> Json:
    return {"chat_template_kwargs": {"thinking": on, "enable_thinking": on}}  # DeepSeek's name, and most others'


@dataclass
class Server:
    client: Client
    model: str
    context: int | None
    notes: list[str] = field(default_factory=list)
    """What the server lacks, and what follows from that for the checks."""
    description: Description | None = None
    sees_images: bool | None = None  # None if it does not say
    _accepted: dict[str, bool] = field(default_factory=dict)

    @property
    def is_comparable(self) -> bool:
        """Whether #1277's figures mean anything beside this server's."""
        return self.description is not None and self.description.full_size

    async def describe(self) -> None:
        """Asks for the weights and the hardware, which only v41 tells."""
        with suppress(RequestError):
            told = (await self.client.fetch(DescribedStatus, "/v41/status")).server
            quoted = {"weights": self.client.quote(told.weights), "hardware": self.client.quote(told.hardware)}
            self.description = told.model_copy(update=quoted)

    async def chat(
        self, messages: Messages, on_output: OnOutput | None = None, *, stream: bool = True, **fields: object
    ) -> Reply:
        body = {"model": self.model, "messages": messages, "stream": stream}
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        return await self.client.chat(body | usage | fields, on_output)

    async def ask(self, messages: Messages, tokens: int, **fields: object) -> Reply:
        """Sends a chat request: greedy, streamed and without thinking, unless `fields` say otherwise."""
        chosen: Json = await self.plain_fields() | {"max_tokens": tokens} | fields
        return await self.chat(messages, **chosen)

    async def plain_fields(self) -> Json:
        return {"temperature": 0} | await self.optional(thinking_field(False))

    async def optional(self, fields: Json, probe: Messages = GREETING) -> Json:
        """`fields`, or none if the server refuses them. The first call for them sends `probe`, to find out."""
        name = json.dumps(fields)
        if name not in self._accepted:
            try:
                await self.chat(probe, max_tokens=1, **fields)
                self._accepted[name] = True
            except RequestError as error:
                if not error.is_refusal:
                    raise
                self._accepted[name] = False
                self.notes.append(f"The server refuses {' and '.join(fields)}, so the checks did without.")
        return fields if self._accepted[name] else {}

    async def encode(self, text: str) -> list[int]:
        """Tokenizes `text` without special tokens. A long text goes in parts, which may split a word each."""
        ids = []
        while text:
            part = text[:_ENCODE_BYTES].encode()[:_ENCODE_BYTES].decode(errors="ignore")
            body = {"model": self.model, "prompt": part, "add_special_tokens": False}
            ids += (await self.client.fetch(TokenIds, "/tokenize", body)).tokens
            text = text[len(part) :]
        return ids

    async def losses(self, prompt: list[int]) -> list[float]:
        """−ln p of each token but the first, given those before it."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        rows = (await self.client.fetch(ScoredPrompt, "/v1/completions", body)).choices[0].prompt_logprobs
        if rows is None:
            raise RequestError("the server gives no prompt_logprobs")
        if len(rows) != len(prompt):
            raise RequestError(f"the server scored {len(rows):,} positions of a prompt of {len(prompt):,}")
        losses = []
        for position, (token, row) in enumerate(zip(prompt[1:], rows[1:], strict=True), start=1):
            if not row or token not in row:
                raise RequestError(f"the server did not score the token at position {position:,}")
            logprob = row[token].logprob
            if logprob is None or not isfinite(logprob) or logprob <= _MINUS_INFINITY:
                raise RequestError(f"the log-probability at position {position:,} is NaN or infinite")
            if logprob > _ROUNDING:
                raise RequestError(f"the log-probability at position {position:,} is {logprob:g}, which is above 0")
            losses.append(-logprob)
        return losses

    async def counters(self) -> dict[str, float]:
        """Each sample of /metrics, summed over its labels. Empty if there is no such page."""
        totals: dict[str, float] = defaultdict(float)
        try:
            for family in text_string_to_metric_families(await self.client.text("/metrics")):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        except (RequestError, ValueError, IndexError):
            return {}
        return {name: total for name, total in totals.items() if isfinite(total)}

    async def counted_since(self, before: dict[str, float]) -> dict[str, float]:
        return {name: total - before[name] for name, total in (await self.counters()).items() if name in before}


async def discover(client: Client, model: str | None, context: int | None = None) -> Server:
    """Finds the server's model and context. `model` and `context` are the user's choices, if given."""
    try:
        cards = {card.id: card for card in (await client.fetch(ModelList, "/v1/models")).data}
    except RequestError as error:
        if error.status in (401, 403):
            raise InputError(f"{client.root} wants a valid key; give it with --api-key or VLLM_API_KEY") from None
        if error.status == 503:
            raise FaultError(f"the server at {client.root} is not ready: {error}") from None
        raise FaultError(f"no OpenAI-compatible server answers at {client.root}: {error}") from None
    if model is not None and model not in cards:
        raise InputError(f"--model is {model!r}, but the server has {client.quote(', '.join(cards))}")
    card = cards[model or next(iter(cards))]
    if context and card.max_model_len and context > card.max_model_len:
        raise InputError(f"--max-model-len is {context:,}, but the server's is {card.max_model_len:,}")
    return Server(client, card.id, context or card.max_model_len, sees_images=card.sees_images)
