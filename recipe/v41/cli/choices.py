"""Shows settings and switches with their origins, as a table or for JSON."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from v41.settings.choices import SWITCH_NAMES, Choice, Choices
from v41.settings.switches import variable_name

_UNWRAPPED_WIDTH = 10_000


def switches_of(choices: Choices) -> Choices:
    return {variable_name(name): choices[name] for name in SWITCH_NAMES}


def as_json(choices: Choices) -> dict[str, dict[str, object]]:
    return {
        name: {"value": _plain(choice.value), "origin": choice.origin, "detail": choice.detail}
        for name, choice in choices.items()
    }


def print_table(heading: str, choices: Choices, meanings: Mapping[str, str] | None = None) -> None:
    headings = ["Value", "Origin", *(["Meaning"] if meanings else [])]
    columns = [Column(heading, no_wrap=True), *(Column(heading, overflow="fold") for heading in headings)]
    table = Table(*columns, box=None, pad_edge=False)
    for name, choice in choices.items():
        cells = [name, _words(choice.value), _origin(choice), *([meanings[name]] if meanings else [])]
        table.add_row(*map(Text, cells))  # as Text, or brackets in a path would be read as markup
    console = Console()
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH  # one line for each row, for grep
    console.print(table)


def _plain(value: object) -> object:
    return str(value) if isinstance(value, Path | SecretStr) else value  # a secret's str() is a row of stars


def _words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(value) or "none"
    return "none" if value is None else str(value)


def _origin(choice: Choice) -> str:
    return (
        choice.origin
        if choice.origin in ("flag", "environment", "phase", "default")
        else f"{choice.origin} ({choice.detail})"
    )
