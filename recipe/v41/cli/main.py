"""The `v41` command: its subcommands, its log and its exit codes."""

import io
import logging
import sys
from typing import Annotated, NoReturn

import typer

from v41 import __version__
from v41.cli import cache
from v41.cli.bench import ops as bench
from v41.cli.build import build
from v41.cli.chat import chat
from v41.cli.connect import connect
from v41.cli.doctor import doctor
from v41.cli.fetch import fetch
from v41.cli.help import use_plain_help
from v41.cli.plan import plan
from v41.cli.report import report
from v41.cli.selftest import selftest
from v41.cli.serve import serve
from v41.cli.status import status
from v41.cli.switches import switches
from v41.cli.synth import synth
from v41.cli.validate import validate
from v41.cli.verify import verify
from v41.errors import FaultError, InputError
from v41.settings.environment import number_gpus_by_bus
from v41.settings.log import log_to_stderr

EXIT_FAULT = 1
EXIT_WRONG_INPUT = 2

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(serve)
app.command()(plan)
app.command()(doctor)
app.command()(fetch)
app.command()(verify)
app.command()(validate)
app.command()(report)
app.command()(status)
app.command()(chat)
app.command()(connect)
app.command()(switches)
app.command()(build)
app.command()(synth)
app.command()(selftest)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")
use_plain_help(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"v41 {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serve DeepSeek-V4.1-Flash from its GGUF on Volta GPUs."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr, for a locale that lacks a character
    log_to_stderr(logging.getLogger("v41"), logging.INFO)
    number_gpus_by_bus()
    try:
        app(prog_name="v41")
    except InputError as error:
        _fail(error, EXIT_WRONG_INPUT)
    except FaultError as error:
        _fail(error, EXIT_FAULT)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"v41: error: {error}", file=sys.stderr)
    sys.exit(status)
