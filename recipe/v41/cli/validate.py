"""`v41 validate`."""

import asyncio
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from math import isnan
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, BeforeValidator

from v41.checks.validate.options import CHECKS, IMAGES, QUALITY, TEXTS_URL, Options
from v41.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    DEFAULT_URL,
    EXIT_INTERRUPTED,
    ApiKeyOption,
    JsonOption,
    ModelNameOption,
    TimeoutOption,
    UrlOption,
    api_key,
)
from v41.errors import FaultError, InputError
from v41.settings.paths import user_path
from v41.settings.values import UserPath, nearest, parse_field, whole_number
from v41.settings.whole_file import write_whole

_DEFAULT = Options()
_DEFAULT_DEPTHS = ",".join(f"{depth:.0%}" for depth in _DEFAULT.depths)


def _share(raw: str) -> float:
    with suppress(ValueError):
        share = float(raw.strip().removesuffix("%")) / (100 if "%" in raw else 1)
        if 0 <= share <= 1:
            return share
    raise ValueError("a fraction from 0 to 1, such as 0.4 or 40%")


class _Values(BaseModel):
    length: Annotated[int, whole_number(32, 2**24)]
    share: Annotated[float, BeforeValidator(_share)]
    path: UserPath


def _parse(kind: str, raw: str, flag: str) -> Any:
    return parse_field(_Values, kind, raw, flag)


def _parse_list(kind: str, raw: str, flag: str) -> tuple[Any, ...]:
    return tuple(sorted({_parse(kind, item, f"a value of {flag}") for item in raw.split(",")}))


def _panel(checks: str) -> Callable[..., Any]:
    return lambda metavar, meaning, **more: typer.Option(metavar=metavar, help=meaning, rich_help_panel=checks, **more)


_sizes, _needle, _turns, _tools, _soak = map(_panel, ("Sizes", "needle", "turns", "tools", "soak"))
_load = _panel("concurrency and soak")
_quality = _panel(QUALITY)


def validate(
    checks: Annotated[
        list[str], typer.Argument(metavar="CHECK", help=f"{', '.join(CHECKS)}, {IMAGES}, or all; and {QUALITY}.")
    ],
    url: UrlOption = DEFAULT_URL,
    key: ApiKeyOption = None,
    model: ModelNameOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a run's prompts. Default: a new one.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a report with charts.")] = None,
    json_output: JsonOption = False,
    lengths: Annotated[
        str | None,
        _sizes("LIST", "Prompt tokens, such as 8K,128K,500K. Default: each check's own, cut to the context."),
    ] = None,
    tokens: Annotated[int | None, _sizes("N", "The most tokens in a reply. Default: each check's own.", min=1)] = None,
    max_model_len: Annotated[str | None, _sizes("TOKENS", "The context to fill. Default: the server's.")] = None,
    depths: Annotated[str, _needle("LIST", "Where the fact stands.")] = _DEFAULT_DEPTHS,
    prompts: Annotated[
        int, _sizes("N", "Prompts: for decode, each of code, JSON and prose; for concurrency, in all.", min=1, max=16)
    ] = _DEFAULT.prompts,
    follow_ups: Annotated[int, _turns("N", "Turns after the cold one.", min=1)] = _DEFAULT.follow_ups,
    conversations: Annotated[int, _turns("N", "Conversations that alternate.", min=1)] = _DEFAULT.conversations,
    thinking: Annotated[bool, _turns(None, "Let the model think.")] = _DEFAULT.thinking,
    cache: Annotated[bool, _turns(None, "Fail a follow-up that misses the prefix cache.")] = _DEFAULT.cache,
    calls: Annotated[int, _tools("N", "Only the first N cases.", min=1, max=_DEFAULT.calls)] = _DEFAULT.calls,
    requests: Annotated[int, _soak("N", "Requests in all.", min=1, max=10**6)] = _DEFAULT.requests,
    clients: Annotated[int, _load("N", "The most requests open at once.", min=1, max=512)] = _DEFAULT.clients,
    cancel: Annotated[str, _soak("FRACTION", "The share whose client hangs up.")] = str(_DEFAULT.cancel),
    tolerance: Annotated[
        float, _load("NATS", "How far a log-probability may be from the idle server's.", min=0, max=100)
    ] = _DEFAULT.tolerance,
    pid: Annotated[int | None, _soak("N", "Watch this process and its children for leaks.", min=1, max=2**22)] = None,
    text: Annotated[
        list[str] | None, _quality("FILE", "A UTF-8 text to score; repeatable. Default: two that are downloaded.")
    ] = None,
    expect_loss: Annotated[
        float | None, _quality("NATS", "The loss to hold the server to. Default: the published one.", min=0, max=100)
    ] = None,
    texts_url: Annotated[
        str, _quality("URL", "The folder from which the two texts are downloaded.", show_default=False)
    ] = TEXTS_URL,
) -> None:
    """Check and time a running OpenAI-compatible server."""
    # Imported here so that `v41 --help` does not wait for the openai library.
    from v41.checks.validate.client import connect, server_root
    from v41.checks.validate.run import Run
    from v41.checks.validate.server import discover
    from v41.cli import validate_output as output

    if isnan(tolerance):
        raise InputError("--tolerance must be a number")
    names, root, secret = _check_names(checks, has_texts=bool(text)), server_root(url), api_key(key)
    report = _writable(_parse("path", html, "--html")) if html is not None else None
    context = _parse("length", max_model_len, "--max-model-len") if max_model_len is not None else None
    options = Options(
        seed=secrets.randbelow(10**9) if seed is None else seed,
        lengths=_parse_list("length", lengths, "--lengths") if lengths is not None else None,
        tokens=tokens,
        depths=_parse_list("share", depths, "--depths"),
        prompts=prompts,
        follow_ups=follow_ups,
        conversations=conversations,
        thinking=thinking,
        cache=cache,
        calls=calls,
        requests=requests,
        clients=clients,
        cancel=_parse("share", cancel, "--cancel"),
        tolerance=tolerance,
        pid=pid,
        expect_loss=expect_loss,
        texts=_text_files(text, texts_url) if QUALITY in names else (),  # last, as it may download
    )
    console = output.open_console(stderr=json_output)

    async def run_checks() -> Run:
        async with connect(root, secret, timeout) as client:
            server = await discover(client, model, context)
            await server.describe()
            with output.progress_on(console) as progress:
                with_images = "all" in checks and (IMAGES in checks or server.sees_images)
                run = Run(server, [*names, IMAGES] if with_images else names, options, progress)
                output.print_heading(console, run)
                try:
                    await run.run(lambda check: output.print_check(console, check))
                except asyncio.CancelledError:  # Ctrl-C: what was measured is still reported
                    output.print_check(console, next(check for check in run.checks if not check.finished))
                return run

    run = asyncio.run(run_checks())
    output.print_summary(console, run)
    if json_output:
        print(json.dumps(run.as_json(), indent=2))
    if report:
        from v41.checks.validate.page import render

        try:
            write_whole(report.resolve(), render(run).encode())
        except OSError as error:
            raise FaultError(f"the report could not be written to {report}: {error.strerror}") from None
        console.print(f"The report is in {report}", soft_wrap=True)
    if not all(check.finished for check in run.checks):
        raise typer.Exit(EXIT_INTERRUPTED)
    if failed := [check.name for check in run.checks if check.failures]:
        raise FaultError(f"the server failed {', '.join(failed)}")


def _check_names(asked: list[str], has_texts: bool) -> list[str]:
    known = (*CHECKS, IMAGES, QUALITY, "all")
    for name in asked:
        if name not in known:
            raise InputError(f"there is no check {name!r}; the nearest is {nearest(name, known)}")
    if "all" in asked:
        return [*CHECKS, QUALITY] if has_texts or QUALITY in asked else list(CHECKS)
    return list(dict.fromkeys(asked))


def _text_files(given: list[str] | None, texts_url: str) -> tuple[str, ...]:
    from v41.checks.validate.client import http_address
    from v41.checks.validate.texts import fetch_published

    if given:
        return tuple(dict.fromkeys(str(user_path(path, "--text")) for path in given))
    return tuple(map(str, fetch_published(http_address(texts_url, "--texts-url"))))


def _writable(path: Path) -> Path:
    """Checks that the report can be written, before a run that may take an hour."""
    may_replace = not os.path.exists(path) or (os.path.isfile(path) and os.access(path, os.W_OK))
    if not (may_replace and os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"--html is {path}; it must be a file that can be written, in a folder that exists")
    return path
