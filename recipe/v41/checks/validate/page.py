"""A run as one HTML page that needs no other file. Its charts are SVG that takes its colours from the page."""

import io
import re
from importlib.resources import files
from operator import attrgetter
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from v41 import __version__
from v41.checks.validate import published
from v41.checks.validate.check import Check
from v41.checks.validate.concurrency import Concurrency
from v41.checks.validate.decode import ALL_KINDS, Decode
from v41.checks.validate.needle import percent
from v41.checks.validate.quality import Quality
from v41.checks.validate.run import Run
from v41.checks.validate.sizing import label
from v41.checks.validate.ttft import Ttft
from v41.checks.validate.turns import Turns

# Stand-ins, which `chart` replaces with the page's CSS variables.
_INK, _RULE, _FIRST, _SECOND, _THEIRS = "#010101", "#020202", "#030303", "#040404", "#050505"
_VARIABLES = {_INK: "muted", _RULE: "rule", _FIRST: "first", _SECOND: "second", _THEIRS: "theirs"}
_THEIR_LABEL = "#1277, as published"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _RULE),
}


def chart(check: Check[Any]) -> str | None:
    """The check's chart as SVG, or None if it has no chart or no rows."""
    if not _has_chart(check):
        return None
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, 3.4), layout="constrained")
        axes = figure.subplots()
        match check:
            case Ttft():
                _draw_ttft(axes, check)
            case Decode():
                _draw_decode(axes, check)
            case Turns():
                _draw_turns(axes, check)
            case Concurrency():
                _draw_concurrency(axes, check)
            case Quality():
                _draw_depths(axes, check)
        axes.grid(axis="y")
        figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1.2, handlelength=1.5)
        file = io.StringIO()
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = file.getvalue()
    return re.sub("|".join(_VARIABLES), lambda colour: f"var(--{_VARIABLES[colour[0]]})", svg[svg.index("<svg") :])


def _has_chart(check: Check[Any]) -> bool:
    if isinstance(check, Quality):
        return bool(check.depths)
    if isinstance(check, Concurrency):
        return any(load.tokens_a_second for load in check.loads)
    return bool(check.rows) and isinstance(check, Ttft | Decode | Turns)


def _draw_ttft(axes: Axes, check: Ttft) -> None:
    points = sorted((row.tokens, row.first_token_seconds) for row in check.rows)
    axes.plot(*zip(*points, strict=True), "o-", color=_FIRST, label="this server")
    if check.server.is_comparable:
        theirs = published.TTFT_SECONDS
        axes.plot(list(theirs), list(theirs.values()), "s--", color=_THEIRS, ms=4, label=_THEIR_LABEL)
    _seconds_by_tokens(axes)


def _draw_turns(axes: Axes, check: Turns) -> None:
    cold = sorted((row.length, row.first_token_seconds) for row in check.rows if not row.turn)
    axes.plot(*zip(*cold, strict=True), "o-", color=_FIRST, label="cold")
    if later := [(row.length, row.first_token_seconds) for row in check.rows if row.turn]:
        axes.plot(*zip(*later, strict=True), "D", color=_SECOND, ms=5, label="follow-ups")
    if check.server.is_comparable:
        axes.axhspan(*published.FOLLOW_UP_SECONDS, color=_THEIRS, alpha=0.3, lw=0, label="#1277's, as published")
    _seconds_by_tokens(axes)


def _draw_decode(axes: Axes, check: Decode) -> None:
    """In tokens a second, or in ms a round for a server that counts no tokens."""
    rates = check.rates()
    kinds = [kind for kind in rates["fresh"] if kind != ALL_KINDS]
    has_tokens = all(row.tokens is not None for row in check.rows)
    measure = attrgetter("tokens_a_second" if has_tokens else "ms_a_round")
    for text, colour, shift in zip(rates, (_FIRST, _SECOND), (-0.2, 0.2), strict=True):
        ours = {place + shift: measure(rates[text][kind]) for place, kind in enumerate(kinds) if kind in rates[text]}
        axes.bar(list(ours), list(ours.values()), 0.38, color=colour, label=text)
    if check.server.is_comparable:
        theirs = published.FRESH_TOKENS_A_SECOND if has_tokens else published.FRESH_MS_A_ROUND
        axes.bar(len(kinds), theirs, 0.38, fill=False, edgecolor=_FIRST, hatch="///")
        kinds.append(_THEIR_LABEL.replace(" ", "\n", 1))
    for bars in axes.containers:
        assert isinstance(bars, BarContainer)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{1 if value < 100 else 0}f}", padding=2, fontsize=9)
    axes.set_xticks(range(len(kinds)), kinds)
    axes.set_ylabel("tokens a second" if has_tokens else "ms a round")
    axes.margins(y=0.1)


def _draw_concurrency(axes: Axes, check: Concurrency) -> None:
    totals = [load.tokens_a_second for load in check.loads]
    each = [load.tokens_a_second_a_client for load in check.loads]
    for name, rates, colour, shift in (("in total", totals, _FIRST, -0.2), ("each client", each, _SECOND, 0.2)):
        bars = {place + shift: rate for place, rate in enumerate(rates) if rate is not None}
        axes.bar(list(bars), list(bars.values()), 0.38, color=colour, label=name)
    axes.set_xticks(range(len(check.loads)), [str(load.clients) for load in check.loads])
    axes.set(xlabel="clients", ylabel="tokens a second")


def _draw_depths(axes: Axes, check: Quality) -> None:
    places = range(len(check.depths))
    axes.plot(places, [row.loss for row in check.depths], "o-", color=_FIRST, label="loss")
    axes.bar(places, [row.change for row in check.depths], 0.5, color=_SECOND, label="change from short pieces")
    axes.axhline(0, color=_INK, lw=0.8)
    axes.set_xticks(places, [label(row.stop) for row in check.depths], fontsize=9)
    axes.set(xlabel="depth, up to", ylabel="nats a token")


def _seconds_by_tokens(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    axes.set(xlim=(left / 1.5, right * 1.5), ylim=(low / 1.5, high * 1.5))
    axes.set(xlabel="prompt tokens", ylabel="seconds to the first token")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: label(round(tokens))))
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:,g}"))
    axes.yaxis.set_minor_locator(NullLocator())


def render(run: Run) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    checks = sorted((check for check in run.checks if check.rows), key=lambda check: not isinstance(check, Decode))
    leads = [lead for check in checks if (lead := check.lead())]
    return template.render(
        run=run, leads=leads, version=__version__, source=published.SOURCE, chart=chart, label=label, percent=percent
    )
