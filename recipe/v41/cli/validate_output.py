"""`v41 validate` on the terminal. Text from the server never passes as rich's markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from v41.checks.validate import published
from v41.checks.validate.check import Check
from v41.checks.validate.run import Run

_STYLES = {"passed": "bold green", "failed": "bold red", "unfinished": "bold yellow"}
_PIPED_WIDTH = 120


def open_console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


@contextmanager
def progress_on(console: Console) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step: as a changing line on a terminal, else as lines on stderr."""
    if console.is_terminal:
        with console.status("", refresh_per_second=4) as status:
            yield lambda step: status.update(Text(step))
    else:
        yield open_console(stderr=True).print


def print_heading(console: Console, run: Run) -> None:
    context = f"{run.server.context:,} tokens" if run.server.context else "unknown"
    console.print(f"{run.model} at {run.server.client.root}; context {context}; seed {run.options.seed}")
    if described := run.server.description:
        console.print(f"{described.weights}, on {described.hardware}")


def print_check(console: Console, check: Check[Any]) -> None:
    console.print(f"\n{check.title}", style="bold")
    for number, data in enumerate([check.table(), *check.further_tables()] if check.rows else []):
        if number:
            console.print()
        columns = (
            Column(heading, justify="left" if column in data.text_columns else "right", overflow="fold")
            for column, heading in enumerate(data.headings)
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in data.rows:
            table.add_row(*map(Text, row))
        console.print(table)
    for failure in check.failures:
        console.print(f"FAILED {failure}", style="red", soft_wrap=True)
    for note in check.notes:
        console.print(note, style="dim", soft_wrap=True)
    if check.published and check.server.is_comparable:
        console.print(f"#1277, as published: {check.published}", style="dim", soft_wrap=True)


def print_summary(console: Console, run: Run) -> None:
    console.print()
    for note in [*run.server.notes, published.SOURCE] if run.server.is_comparable else run.server.notes:
        console.print(note, style="dim", soft_wrap=True)
    console.print()
    width = max(len(check.name) for check in run.checks) + 2
    for check in run.checks:
        status = (f"{check.status:<12}", _STYLES[check.status])
        headline = check.headline() if check.rows else "nothing measured"
        console.print(Text.assemble(check.name.ljust(width), status, headline))
