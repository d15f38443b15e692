"""`v41 status` on the terminal. plugin/common/page/status.js shows the same in a browser."""

import math
from collections.abc import Iterator
from statistics import fmean

from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from v41.checks.validate.check import UNMEASURED, figure
from v41.checks.validate.client import printable
from v41.plugin.common.status import Loading, RequestRecord, Status
from v41.settings.machine import GIB

_ID_CHARACTERS = 17
_CHART_COLUMNS = 30
_STATES = {"prefill": "reading", "decode": "writing"}


def render(status: Status, console: Console) -> RenderableType:
    if status.loading is not None:
        return Text(f"loading: {_loading(status.loading)}")
    lines = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    bars = "_.:-=+*#" if console.options.ascii_only else "▁▂▃▄▅▆▇█"
    for name, value in (*_figures(status, bars), *_open_requests(status)):
        lines.add_row(name, _text(value))
    return Group(lines, "", _recent(status.recent_requests)) if status.recent_requests else lines


def _loading(loading: Loading) -> str:
    if loading.done_bytes < loading.total_bytes:
        return f"the first rank has read {decimal(loading.done_bytes)} of {decimal(loading.total_bytes)}"
    return "the weights are read; warming up" if loading.total_bytes else "starting the processes, and checking them"


def _figures(status: Status, bars: str) -> Iterator[tuple[str, str]]:
    yield "State", _STATES.get(status.state, status.state)
    if server := status.server:
        yield "Model", f"{server.model} ({server.weights})"
        yield "Hardware", server.hardware
    if history := status.throughput:
        minutes = len(history.reply) * history.interval_seconds / 60
        for name, rates in (("Written", history.reply), ("Read", history.prompt)):
            yield name, f"{_chart(rates, bars)} {rates[-1]:,.1f} tokens/s; {minutes:g}-min peak {max(rates):,.1f}"
    if experts := status.experts:
        yield "Experts", f"{_percent(experts.hit_rate)} hits, {_percent(experts.resident_fraction)} resident"
    if cache := status.prefix_cache:
        ram = f"{cache.ram_bytes / GIB:.1f} of {cache.ram_limit_bytes / GIB:.1f} GiB"
        yield "Cache", f"{_percent(cache.hit_rate)} hits, {ram}"
    if drafter := status.drafter:
        yield "Drafts", f"{_percent(drafter.acceptance)} accepted, {figure(drafter.tokens_per_round, 1)} tokens a round"


def _chart(rates: list[float], bars: str) -> str:
    """Only a column without any token gets the lowest bar."""
    width = math.ceil(len(rates) / _CHART_COLUMNS)
    columns = [fmean(rates[at : at + width]) for at in range(0, len(rates), width)]
    return "".join(bars[math.ceil(column / (max(columns) or 1) * (len(bars) - 1))] for column in columns)


def _open_requests(status: Status) -> Iterator[tuple[str, str]]:
    for request in status.running_requests:
        doing = f"reading: {request.computed_tokens:,} of {request.prompt_tokens:,} tokens"
        doing += f", {request.cached_tokens:,} cached"
        if request.reply_tokens:
            doing = f"writing: {request.reply_tokens:,} tokens, {figure(request.decode_tokens_per_second, 1)} a second"
        yield "Running", f"{request.id[:_ID_CHARACTERS]} {doing}"
    for waiting in status.waiting_requests:
        name = (waiting.id or "new")[:_ID_CHARACTERS]
        yield "Waiting", f"{name} {figure(waiting.prompt_tokens)} tokens, for {figure(waiting.queue_seconds)} s"
    if unlisted := status.queued - len(status.waiting_requests):
        yield "Waiting", f"{unlisted:,} more"


def _recent(requests: list[RequestRecord]) -> Table:
    figures = (Column(name, justify="right") for name in ("Prompt", "Cached", "First token, s", "Reply", "Tokens/s"))
    table = Table("Recent request", "End", *figures, box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for request in requests:
        first_token = request.queue_seconds + request.prefill_seconds if request.reply_tokens else None
        names = map(_text, (request.id[:_ID_CHARACTERS], request.end or ""))
        counts = map(figure, (request.prompt_tokens, request.cached_tokens))
        speed = figure(request.decode_tokens_per_second, 1)
        table.add_row(*names, *counts, figure(first_token, 2), figure(request.reply_tokens), speed)
    return table


def _percent(share: float | None) -> str:
    return UNMEASURED if share is None else f"{share:.1%}"


def _text(words: str) -> Text:
    """A client chooses its request's id, so that must neither drive the terminal nor start a line."""
    return Text(printable(" ".join(words.split())))
