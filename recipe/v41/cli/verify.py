"""`v41 verify`."""

import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from v41.cli.options import DraftOption, JsonOption
from v41.errors import FaultError, InputError
from v41.settings.paths import user_path
from v41.settings.serve import ServeOptions
from v41.settings.values import parse_field

if TYPE_CHECKING:
    from v41.checkpoint.verify import Verdict


def verify(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The checkpoint's folder, or any of its shards.")],
    draft: DraftOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read only the headers, which takes seconds.")] = False,
    rehash: Annotated[bool, typer.Option("--rehash", help="Hash also the files whose hash is remembered.")] = False,
    json_output: JsonOption = False,
) -> None:
    """Check a checkpoint's structure and sizes, and a published build's hashes. Exits 1 if a file is faulty."""
    from v41.checkpoint.drafter.discovery import find_drafter
    from v41.checkpoint.verify import remedy, verify_checkpoint, warn_of_missing_drafter

    if quick and rehash:
        raise InputError("--quick hashes nothing and --rehash everything; pass one of them")
    model = user_path(path, "PATH")
    chosen: Any = parse_field(ServeOptions, "draft", draft or "auto", "--draft")
    drafter = find_drafter(model) if chosen == "auto" else chosen and chosen.absolute()
    if drafter and not os.path.lexists(drafter):
        raise InputError(f"the drafter {drafter} does not exist")
    verdict = verify_checkpoint(model, drafter, "remembered" if quick else "all" if rehash else "new")
    advice = remedy(verdict.files[0].path) if verdict.problems else None
    if json_output:
        release = verdict.release and {"build": verdict.release.build, "layout": verdict.release.layout}
        summary = {"ok": not verdict.problems, "published": release, "problems": verdict.problems, "remedy": advice}
        print(json.dumps(summary | {"files": [asdict(file) for file in verdict.files]}, indent=2, default=str))
    else:
        _print(verdict)
    if verdict.problems:
        raise FaultError("\n  ".join(["the checkpoint is faulty:", *verdict.problems, *filter(None, [advice])]))
    if chosen == "auto" and drafter is None:
        warn_of_missing_drafter(verdict.files[0].path)


def _print(verdict: "Verdict") -> None:
    from v41.checkpoint.verify import UNCENSORED

    for file in verdict.files:
        size = "" if file.nbytes is None else decimal(file.nbytes)
        note = f" ({file.note})" if file.note else ""
        print(f"{'FAULTY' if file.problem else 'ok':6}  {size:>9}  {file.path}{note}")
    if verdict.joint_problems:
        print("A file marked ok is sound by itself, but together they do not make a checkpoint.")
    if verdict.problems:
        return
    if verdict.release is None:
        print("The structure is sound. This is no published build, so there are no hashes to check the weights with.")
    elif any(file.sha256 is None for file in verdict.files):
        print(f"The structure is sound, and is that of {verdict.release}. Not every file was hashed.")
    elif any(file.note == UNCENSORED for file in verdict.files):
        print(f"The structure and the hashes are sound: {verdict.release}, but for AtomicChat's shards.")
    else:
        print(f"The structure and the hashes are sound: {verdict.release}.")
