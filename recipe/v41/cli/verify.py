"""`v41 verify`."""

import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from v41.cli.options import DraftOption, JsonOption, MmprojOption
from v41.errors import FaultError, InputError
from v41.settings.paths import user_path
from v41.settings.serve import ServeOptions
from v41.settings.values import parse_field

if TYPE_CHECKING:
    from v41.checkpoint.verify import VerifyReport


def verify(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The checkpoint's folder, or any of its shards.")],
    draft: DraftOption = None,
    mmproj: MmprojOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read only the headers, which takes seconds.")] = False,
    rehash: Annotated[bool, typer.Option("--rehash", help="Hash also the files whose hash is remembered.")] = False,
    json_output: JsonOption = False,
) -> None:
    """Check a checkpoint's structure and sizes, and a published build's hashes. Exits 1 if a file is faulty."""
    from v41.checkpoint.drafter.discovery import find_drafter
    from v41.checkpoint.projector import find_projector
    from v41.checkpoint.verify import remedy, verify_checkpoint, warn_of_missing_drafter

    if quick and rehash:
        raise InputError("--quick hashes nothing and --rehash everything; pass one of them")
    model = user_path(path, "PATH")
    chosen: Any = parse_field(ServeOptions, "draft", draft or "auto", "--draft")
    drafter = find_drafter(model) if chosen == "auto" else chosen and chosen.absolute()
    if drafter and not os.path.lexists(drafter):
        raise InputError(f"the drafter {drafter} does not exist")
    given: Any = parse_field(ServeOptions, "mmproj", mmproj or "auto", "--mmproj")
    projector = find_projector(model) if given == "auto" else given and given.absolute()
    if projector and not os.path.lexists(projector):
        raise InputError(f"the projector {projector} does not exist")
    report = verify_checkpoint(model, drafter, "remembered" if quick else "all" if rehash else "new", projector)
    advice = remedy(report.files[0].path) if report.problems else None
    if json_output:
        release = report.release and {"build": report.release.build, "layout": report.release.layout}
        summary = {"ok": not report.problems, "published": release, "problems": report.problems, "remedy": advice}
        print(json.dumps(summary | {"files": [asdict(file) for file in report.files]}, indent=2, default=str))
    else:
        _print(report)
    if report.problems:
        raise FaultError("\n  ".join(["the checkpoint is faulty:", *report.problems, *filter(None, [advice])]))
    if chosen == "auto" and drafter is None:
        warn_of_missing_drafter(report.files[0].path)


def _print(report: "VerifyReport") -> None:
    from v41.checkpoint.verify import UNCENSORED

    for file in report.files:
        size = "" if file.nbytes is None else decimal(file.nbytes)
        note = f" ({file.note})" if file.note else ""
        print(f"{'FAULTY' if file.problem else 'ok':6}  {size:>9}  {file.path}{note}")
    if report.joint_problems:
        print("A file marked ok is sound by itself, but together they do not make a checkpoint.")
    if report.problems:
        return
    if report.release is None:
        print("The structure is sound. This is no published build, so there are no hashes to check the weights with.")
    elif any(file.sha256 is None for file in report.files):
        print(f"The structure is sound, and is that of {report.release}. Not every file was hashed.")
    elif any(file.note == UNCENSORED for file in report.files):
        print(f"The structure and the hashes are sound: {report.release}, but for AtomicChat's shards.")
    else:
        print(f"The structure and the hashes are sound: {report.release}.")
