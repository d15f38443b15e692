"""The GPU's idle time between rounds, from the counters of a running server."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import SecretStr

from v41.checks.bench.speed.result import MS_PER_SECOND, Figure, Row
from v41.checks.validate.client import connect
from v41.checks.validate.reply import user
from v41.checks.validate.server import Server, discover
from v41.engine.round_clock import GapPart
from v41.errors import FaultError

_REPLIES = 3
_WARM_UP_TOKENS = 7
_LEAST_TOKENS, _MOST_TOKENS = 16, 256
_REPLY_SECONDS = 6  # a reply is shortened to this where rounds are slow, as when ranks share a card
_TIMEOUT_SECONDS = 600
_PARTS = {
    GapPart.SCHEDULING: "waiting for vLLM",
    GapPart.RANKS: "waiting for the other ranks",
}


@dataclass(frozen=True)
class _Means:
    """The mean seconds of a round and of a gap, over one reply."""

    round: float
    engram_wait: float  # within the round
    gap: float
    parts: dict[GapPart, float]


def host_rows(root: str, key: SecretStr | None) -> Iterator[Row]:
    tokens, replies = asyncio.run(_measure(root, key))

    def median_ms(seconds: list[float]) -> str:
        return f"{Figure.of(seconds, MS_PER_SECOND).median:.2f}"

    parts = ", ".join(f"{name} {median_ms([each.parts[part] for each in replies])}" for part, name in _PARTS.items())
    yield Row(
        name="host",
        label="the GPU idle between two rounds, through the server",
        unit="ms",
        **Figure.of([each.gap for each in replies], MS_PER_SECOND).model_dump(),
        baseline="about 2 ms in the best V100 port",
        target=0.3,
        note=f"{parts}. That server's graph took {median_ms([each.round for each in replies])} ms, and waited "
        f"{median_ms([each.engram_wait for each in replies])} of them for the host's Engram reads. "
        f"Replies of {tokens} tokens; the target is for TP 4",
    )


async def _measure(root: str, key: SecretStr | None) -> tuple[int, list[_Means]]:
    async with connect(root, key, _TIMEOUT_SECONDS) as client:
        server = await discover(client, None)
        await server.plain_fields()  # this sends a request of its own, which must not be counted
        warm_up = await _reply(server, root, 0, _WARM_UP_TOKENS)
        tokens = min(max(int(_REPLY_SECONDS / warm_up.round), _LEAST_TOKENS), _MOST_TOKENS)
        return tokens, [await _reply(server, root, 1 + number, tokens) for number in range(_REPLIES)]


async def _reply(server: Server, root: str, number: int, tokens: int) -> _Means:
    before = await server.counters()
    await server.ask([user(f"Tell story number {number}.")], tokens, ignore_eos=True)
    counted = await server.counted_since(before)

    def total(name: str) -> float:
        return counted.get(f"v41_{name}_total", 0)

    rounds, gaps = total("rounds"), total("round_gaps")
    if not (rounds and gaps):
        raise FaultError(f"{root}/metrics counted no gaps between rounds; is it a v41 server?")
    parts = {part: total(part) / gaps for part in GapPart}
    return _Means(
        total("round_seconds") / rounds,
        total("round_engram_wait_seconds") / rounds,
        total("round_gap_seconds") / gaps,
        parts,
    )
