"""The requests of a soak."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

from v41.checks.validate.agreement import scoring_fields
from v41.checks.validate.decode_prompts import prompts
from v41.checks.validate.reply import Json, Messages, user
from v41.checks.validate.server import Server, thinking_field
from v41.checks.validate.sizing import Sizer
from v41.checks.validate.tool_cases import CASES

INVALID = "invalid"
_GREEDY_SHARE = 0.5
_ALTERNATIVES = 20
_NEW = "new"
"""The kind of request that starts differently each time, so caches fill and a client can drop a cold prefill."""


@dataclass(frozen=True, eq=False)
class Request:
    kind: str
    messages: Messages
    fields: Json
    compared: bool = False
    """Whether the request is greedy, so that its reply must agree with the idle server's."""


@dataclass(frozen=True)
class Job:
    request: Request
    cancel_after: float | None = None
    """The share of a typical wait after which the client hangs up, unless the first token comes sooner."""


async def greedy_requests(server: Server, sizer: Sizer, rng: Random, lengths: list[int]) -> list[Request]:
    """Short prompts, and long ones that share prefixes in the ways a cache must tell apart."""
    fields = await scoring_fields(server, _ALTERNATIVES)
    chats = [("short", [user(prompt)]) for _, prompt in prompts(rng, 1)]
    for length in lengths:
        (opening,) = await sizer.document(rng.randbytes(4).hex(), length, "Who is named first?")
        text = opening["content"]
        chats += [
            ("long", [opening]),
            ("follow-up", [opening, {"role": "assistant", "content": "Let me look."}, user("And who last?")]),
            ("branch", [user(f"{text[: len(text) // 2]}\n\nWhich places are named?")]),
        ]
    return [
        Request(kind, messages, fields | {"stream": number % 2 == 0}, compared=True)
        for number, (kind, messages) in enumerate(chats)
    ]


async def other_requests(server: Server, sizer: Sizer, rng: Random, length: int) -> list[Request]:
    """One request of each further kind that the server accepts."""
    code, records, essay = ([user(prompt)] for _, prompt in prompts(rng, 1))
    kinds = [
        ("sampled", essay, {"temperature": 1.0, "top_p": 0.95}),
        ("thinking", code, thinking_field(True)),
        ("JSON", records, {"response_format": {"type": "json_object"}}),
        ("tools", [user(CASES[0].request)], {"tools": CASES[0].tools}),
        ("stop", essay, {"stop": ["e"]}),
        ("penalties", code, {"temperature": 0.7, "frequency_penalty": 0.5}),
    ]
    taken = [Request(kind, chat, fields) for kind, chat, fields in kinds if await server.optional(fields, chat)]
    new = Request(_NEW, await sizer.new_document(length, "Who is named last?"), {})
    return [*taken, new, Request(INVALID, [{"role": "user", "content": 7}], {})]


def draw_jobs(rng: Random, greedy: list[Request], others: list[Request], count: int, cancel: float) -> list[Job]:
    compared = round(count * _GREEDY_SHARE)
    requests = list(islice(cycle(rng.sample(greedy, len(greedy))), compared))
    for request in islice(cycle(rng.sample(others, len(others))), count - compared):
        messages = request.messages
        if request.kind == _NEW:
            messages = [user(f"{len(requests)} {messages[0]['content']}")]
        requests.append(replace(request, messages=messages, fields=request.fields | {"stream": rng.random() < 0.5}))
    rng.shuffle(requests)
    valid = [number for number, request in enumerate(requests) if request.kind != INVALID]
    cancelled = set(rng.sample(valid, min(len(valid), round(count * cancel))))
    return [Job(request, rng.random() if number in cancelled else None) for number, request in enumerate(requests)]
