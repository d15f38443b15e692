"""`v41 report`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from v41.cli.choices import as_json, switches_of
from v41.cli.options import ConfigOption, DraftOption, JsonOption, PhaseOption, TpOption, text_option
from v41.errors import FaultError, InputError
from v41.settings.choices import SETTING_NAMES, Choices, gather
from v41.settings.environment import variable
from v41.settings.gpus import find_gpus, free_bytes
from v41.settings.paths import user_path

_SECONDS = {"doctor": 600, "plan": 300, "verify": 300, "selftest": 1200}


def report(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="Where to write. Default: v41-report-TIME.json.")
    ] = None,
    model: Annotated[str | None, text_option("PATH", "The checkpoint that you serve.", "the IQ2_XXS release")] = None,
    draft: DraftOption = None,
    phase: PhaseOption = None,
    config: ConfigOption = None,
    tp: TpOption = None,
    json_output: JsonOption = False,
) -> None:
    """Gather doctor, plan, selftest, versions and switches into one file for a bug report. It has no key or prompt."""
    from v41.checks.doctor import report as gathering

    flags = {"model": model, "draft": draft, "phase": phase, "tp": tp}
    choices = gather(flags, config)
    options = [f"--{name}={value}" for name, value in (flags | {"config": config}).items() if value is not None]
    commands = {"doctor": options, "plan": options}
    if path := choices["model"].value:
        commands["verify"] = [str(path.absolute()), f"--draft={choices['draft'].value or 'none'}", "--quick"]
    if (reason := _why_no_selftest()) is None:
        commands["selftest"] = ["--quick"]

    now = datetime.now(UTC)
    target = None if json_output and file is None else user_path(file or f"v41-report-{now:%Y%m%d-%H%M%S}.json", "FILE")
    with _new_file(target) as output:
        content: dict[str, Any] = {
            "format": gathering.FORMAT,
            "version": gathering.VERSION,
            "time": now.isoformat(timespec="seconds"),
            "versions": gathering.versions(),
            "settings": as_json(_shareable_settings(choices)),
            "switches": as_json(switches_of(choices)),
            "variables": gathering.variables(),
            "selftest": {"skipped": reason},
        }
        for name, arguments in commands.items():
            print(f"Running v41 {name}", file=sys.stderr, flush=True)
            content[name] = gathering.run_command([name, *arguments], _SECONDS[name])
        text = json.dumps(gathering.scrubbed(content, _keys(choices)), indent=2)
        if output is not None:
            print(text, file=output)
    print(
        text if json_output else f"Wrote {target}. It names this machine's cards and paths, and has no key or prompt."
    )


def _why_no_selftest() -> str | None:
    from v41.checks.doctor.cards import BUSY_BYTES

    with suppress(FaultError):  # the selftest's own error may tell more
        if not (gpus := find_gpus()).count:
            return gpus.evidence
        if min(free_bytes(gpus.uuids)) < BUSY_BYTES:
            return "a card is in use"
    return None


def _shareable_settings(choices: Choices) -> Choices:
    """The settings for a report. vLLM's flags go without their values, which may hold a password or a token."""
    arguments = choices["vllm_args"]
    names = tuple(argument.partition("=")[0] for argument in arguments.value if argument.startswith("--"))
    return {name: choices[name] for name in SETTING_NAMES} | {"vllm_args": replace(arguments, value=names)}


def _keys(choices: Choices) -> set[str]:
    key = choices["api_key"].value
    return set(filter(None, (key and key.get_secret_value(), variable("HF_TOKEN"))))


@contextmanager
def _new_file(path: Path | None) -> Iterator[TextIO | None]:
    """Creates the report's file before minutes of work, and removes it if that work does not finish."""
    if path is None:
        yield None
        return
    try:
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the report to {path}: {error.strerror}; name another file") from None
    try:
        with file:
            yield file
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise FaultError(f"cannot finish the report {path}: {error.strerror}") from None
        raise
