"""The folder of stored conversations as a whole: what it holds, who made it, and in which order it is given up."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from v41.engine.prefix.entry_file import SUFFIX, DamagedFileError, Header, UnknownFileError, file_prefix, read_header
from v41.engine.prefix.identity import Maker
from v41.engine.prefix.tree import Kind
from v41.errors import InputError
from v41.settings.whole_file import PARTIAL_SUFFIX, write_whole

SNAPSHOTS = "snapshots"
"""The folder's name within the state folder."""

RECORD = "makers.json"
_OWNER_ONLY = 0o700


class Record(BaseModel):
    """What the files' headers do not say."""

    version: Literal[1] = 1
    makers: dict[str, Maker] = {}  # by identity
    adopted: dict[str, str] = {}  # maps an identity that the first release gave to that of the server that took it over

    @staticmethod
    def read(folder: Path) -> "Record":
        """Losing it loses no file, so a record that is absent or damaged is begun again."""
        try:
            return Record.model_validate_json((folder / RECORD).read_bytes())
        except (FileNotFoundError, ValidationError):
            return Record()

    def write(self, folder: Path) -> None:
        write_whole(folder / RECORD, self.model_dump_json(indent=2).encode(), private=True)

    def owner(self, header: Header) -> str:
        identity = header.identity.hex()
        return self.adopted.get(identity, identity)


@dataclass(eq=False, slots=True)
class StoredFile:
    name: str
    nbytes: int
    used: float  # seconds since 1970
    header: Header | None  # None if this v41 cannot read it


@dataclass
class Contents:
    by_owner: defaultdict[str, list[StoredFile]] = field(default_factory=lambda: defaultdict(list))
    unknown: list[tuple[StoredFile, InputError]] = field(default_factory=list)
    damaged: list[tuple[StoredFile, InputError]] = field(default_factory=list)
    half_written: list[str] = field(default_factory=list)


def make_folder(folder: Path) -> None:
    folder.parent.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    folder.mkdir(_OWNER_ONLY, exist_ok=True)


def scan(folder: Path, record: Record) -> Contents:
    """Reads every header and changes nothing. Files that are not v41's are left out."""
    contents = Contents()
    for path in folder.iterdir():
        try:
            if not path.is_file():
                continue
            status = path.stat()
        except FileNotFoundError:  # a running server has just evicted it
            continue
        if path.suffix == PARTIAL_SUFFIX:
            contents.half_written.append(path.name)
        elif path.suffix == SUFFIX:
            file = StoredFile(path.name, status.st_size, status.st_mtime, None)
            try:
                file.header = read_header(path)
            except UnknownFileError as error:
                contents.unknown.append((file, error))
            except DamagedFileError as error:
                contents.damaged.append((file, error))
            else:
                contents.by_owner[record.owner(file.header)].append(file)
    return contents


def in_eviction_order(files: Iterable[StoredFile]) -> list[StoredFile]:
    """Sorts one owner's files: the conversation used longest ago first, and each from its end backwards.

    Only a conversation's last files have its time, so this first passes each file's time on to the block before it.
    """
    with_headers = sorted(((file, file.header) for file in files if file.header), key=lambda pair: -pair[1].start)
    latest: defaultdict[bytes, float] = defaultdict(lambda: -math.inf)
    for file, header in with_headers:
        file.used = max(file.used, latest[header.name])
        latest[header.parent] = max(latest[header.parent], file.used)
    return sorted((file for file, _ in with_headers), key=lambda file: file.used)


def unknown_in_eviction_order(files: list[StoredFile]) -> list[StoredFile]:
    """Without headers to go by, they count as one conversation, whose end is what was written last."""
    newest_first = sorted(files, key=lambda file: -file.used)
    for file in newest_first:
        file.used = newest_first[0].used
    return newest_first


def conversations_in(files: Iterable[StoredFile]) -> list[tuple[int, float]]:
    """The length in tokens and the last use of each conversation among one owner's files, the latest first."""
    blocks = [(file.header, file.used) for file in files if file.header and file.header.kind is Kind.BLOCK]
    continued = {header.parent for header, _ in blocks}
    ends = [(header.end, used) for header, used in blocks if header.name not in continued]
    return sorted(ends, key=lambda end: -end[1])


def files_of(folder: Path, identity: str) -> list[Path]:
    """By their names alone."""
    return list(folder.glob(f"{file_prefix(bytes.fromhex(identity))}*{SUFFIX}"))


def move_files(identity: str, source: Path, target: Path) -> None:
    for path in files_of(source, identity):
        make_folder(target)
        path.rename(target / path.name)


def names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return set()
