"""`v41 cache`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.filesize import decimal

from v41.cli.options import ConfigOption, JsonOption, StateDirOption
from v41.errors import FaultError
from v41.settings.choices import gather
from v41.settings.fit import settle_paths
from v41.settings.paths import DEMO_FOLDER
from v41.settings.whole_file import PARTIAL_SUFFIX

if TYPE_CHECKING:
    from v41.engine.prefix.folder import StoredFile

app = typer.Typer(no_args_is_help=True, help="Show or delete the conversations that are stored on disk.")

_JSON_VERSION = 1
_SPELLINGS = ("spellings-v*", f".spellings-v*{PARTIAL_SUFFIX}")


@app.command("list")
def list_stored(state_dir: StateDirOption = None, config: ConfigOption = None, json_output: JsonOption = False) -> None:
    """List the stored conversations, by the model and the settings that made them. No text is shown."""
    folders = _state_folders(state_dir, config)
    with _as_fault("read"):
        groups = [group for folder in folders for group in _groups(folder)]
    if json_output:
        print(json.dumps({"version": _JSON_VERSION, "groups": groups}, indent=2))
        return
    for group in groups:
        print(f"{group['folder']}: {decimal(group['bytes'])} in {group['files']:,} files, {group['description']}")
        for conversation in group["conversations"]:
            used = datetime.fromtimestamp(conversation["last_used"])
            print(f"  {conversation['tokens']:>9,} tokens, last used {used:%Y-%m-%d %H:%M}")
    if not groups:
        print(f"No conversation is stored in {folders[0]}.")


@app.command()
def clear(state_dir: StateDirOption = None, config: ConfigOption = None, json_output: JsonOption = False) -> None:
    """Delete every stored conversation, the demo's too, and the tool calls' spellings. A server may be running."""
    from v41.engine.prefix.entry_file import SUFFIX
    from v41.engine.prefix.folder import RECORD, SNAPSHOTS

    folders = _state_folders(state_dir, config)
    files = nbytes = 0
    with _as_fault("delete"):
        for folder in folders:
            stored = [path for path in _files_in(folder / SNAPSHOTS) if path.suffix in (SUFFIX, PARTIAL_SUFFIX)]
            spellings = [path for path in _files_in(folder) if any(map(path.match, _SPELLINGS))]
            for path in (*stored, *spellings, folder / SNAPSHOTS / RECORD):
                with suppress(FileNotFoundError, NotADirectoryError):  # a running server may have been quicker
                    size = path.stat().st_size
                    path.unlink()
                    files, nbytes = files + 1, nbytes + size
    if json_output:
        print(json.dumps({"version": _JSON_VERSION, "files": files, "bytes": nbytes}, indent=2))
    else:
        print(f"Deleted {decimal(nbytes)} in {files:,} files from {folders[0]}.")
        print("A server that is running still has its latest conversations in RAM, until it stops.")


def _state_folders(flag: str | None, config: Path | None) -> tuple[Path, Path]:
    folder: Path = settle_paths(gather({"state_dir": flag}, config))["state_dir"].value
    return folder, folder / DEMO_FOLDER


def _files_in(folder: Path) -> list[Path]:
    """Unlike a glob, this raises for a folder that may not be read."""
    return [path for path in folder.iterdir() if path.is_file()] if folder.is_dir() else []


def _groups(state_folder: Path) -> Iterator[dict[str, Any]]:
    from v41.engine.prefix.folder import SNAPSHOTS, Record, conversations_in, scan

    folder = state_folder / SNAPSHOTS
    if not folder.is_dir():
        return
    record = Record.read(folder)
    contents = scan(folder, record)

    def group(files: "list[StoredFile]", description: str, maker: object = None) -> dict[str, Any]:
        return {
            "folder": str(folder),
            "description": description,
            "maker": maker,
            "files": len(files),
            "bytes": sum(file.nbytes for file in files),
            "conversations": [{"tokens": tokens, "last_used": used} for tokens, used in conversations_in(files)],
        }

    for identity, files in sorted(contents.by_owner.items()):
        if maker := record.makers.get(identity):
            yield group(files, f"made with {maker}", maker.model_dump())
        else:
            yield group(files, "whose maker was not recorded")
    if unreadable := [*contents.unknown, *contents.damaged]:
        yield group([file for file, _ in unreadable], f"which are of no use to this v41: {unreadable[0][1]}")


@contextmanager
def _as_fault(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FaultError(f"cannot {action} {error.filename}: {error.strerror}") from None
