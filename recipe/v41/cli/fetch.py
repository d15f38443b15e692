"""`v41 fetch`."""

import json
import logging
import shlex
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from v41.cli.options import JsonOption, text_option
from v41.errors import FaultError, InputError
from v41.settings.paths import user_path

if TYPE_CHECKING:
    from v41.checkpoint.fetch import Item
    from v41.checkpoint.metadata import Layout

logger = logging.getLogger(__name__)

_LAYOUTS: dict[str, "Layout"] = {"a": "A", "b": "B"}


def fetch(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A folder on an NVMe disk, with 258 GB free.")],
    build: Annotated[
        str | None, text_option("IQ2_XXS|IQ1_M|IQ2_XS", "The quantisation.", "the one in DIR, or IQ2_XXS")
    ] = None,
    layout: Annotated[str | None, text_option("a|b", "Four shards, or six.", "the one in DIR, or b")] = None,
    drafter: Annotated[bool, typer.Option("--drafter/--no-drafter", help="Also get the drafter, 7.9 GB.")] = True,
    mmproj: Annotated[
        bool, typer.Option("--mmproj/--no-mmproj", help="Also get the projector, 1 GB, which lets the model see.")
    ] = True,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Also replace a complete file of unknown hash. It is renamed, not deleted."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what is missing; download nothing.")] = False,
    json_output: JsonOption = False,
) -> None:
    """Download the model, its Engram table, drafter and projector. Run it again to resume, or to get what it lacks."""
    from v41.checkpoint.fetch import (
        check_folder,
        check_space,
        choose_release,
        describe_conflicts,
        download,
        sole_writer,
        survey,
    )

    if layout is not None and layout.lower() not in _LAYOUTS:
        raise InputError(f"--layout is {layout!r}; it must be a or b")
    folder = user_path(directory, "DIR")
    check_folder(folder)
    release = choose_release(folder, build, None if layout is None else _LAYOUTS[layout.lower()])
    with nullcontext() if dry_run else sole_writer(folder) as refusal:
        items = survey(folder, release, drafter, replace, mmproj)
        conflicts = describe_conflicts(items)
        files = [_described(item) for item in items]
        missing = sum(item.missing_bytes for item in items)
        if not json_output:
            for item in items:
                print(f"{_action(item):8}  {decimal(item.file.nbytes):>9}  {item.path}")
            print(f"{decimal(missing)} to download for {release}.", flush=True)
        wanted = any(item.needs_download for item in items)
        if conflicts and (dry_run or wanted):  # warn now, as the error comes only after hours of downloading
            logger.warning("%s", conflicts)
        if refusal and wanted:
            raise refusal
        if not dry_run:
            check_space(folder, items)
            download(items)

    first_shard = str(items[0].path)
    if json_output:
        summary = {"path": first_shard, "build": release.build, "layout": release.layout, "dry_run": dry_run}
        print(json.dumps(summary | {"download_bytes": missing, "files": files}, indent=2))
    elif not (dry_run or conflicts):
        print(f"Every file is there, and its hash is checked. Next: v41 serve --model {shlex.quote(first_shard)}")
    if dry_run:
        check_space(folder, items)
    elif conflicts:
        raise FaultError(conflicts)


def _action(item: "Item") -> str:
    if item.sound:
        return "keep"
    if item.conflict:
        return "conflict"
    return "resume" if item.beginning else "replace" if item.in_the_way else "download"


def _described(item: "Item") -> dict[str, object]:
    source = {"repository": item.file.repository, "revision": item.file.revision}
    return {"path": str(item.path), "bytes": item.file.nbytes, "action": _action(item)} | source
