"""The layout of `--help`. Typer's own names each flag's Python type, and cuts long words and summaries short."""

import inspect
from collections import defaultdict
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) is None:
                continue
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((parameter.metavar, record[1]))
            else:
                sections[getattr(parameter, "rich_help_panel", None) or "Options"].append(record)
        for title in sorted(sections, key=lambda title: (title != "Arguments", title != "Options")):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def use_plain_help(app: typer.Typer) -> None:
    """Call it once every command is registered."""
    app.rich_markup_mode = None
    for command in app.registered_commands:
        command.cls = _Command
        command.short_help = (command.help or inspect.getdoc(command.callback) or "").partition("\n\n")[0]
    for group in app.registered_groups:
        assert group.typer_instance is not None
        group.short_help = group.typer_instance.info.help
        use_plain_help(group.typer_instance)
