"""A block or a snapshot as a file: a header, its tokens, a checksum of both, then its pages. All is little-endian."""

import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from v41.engine.prefix.tree import NAME_BYTES, TOKEN_BYTES, Kind, entry_name
from v41.errors import InputError
from v41.memory.kv.pages import PAGE_TOKENS
from v41.settings.whole_file import replacing

MAGIC, VERSION = b"v41 kv\r\n", 1
IDENTITY_BYTES = 16
SUFFIX = ".kv"

# Magic, version, identity, the parent's name, kind, first position, tokens, bytes of pages, their checksum.
_FIELDS = struct.Struct(f"<8sI{IDENTITY_BYTES}s{NAME_BYTES}sIIIQI")
_CHECKSUM_BYTES = 4
_KINDS = (Kind.BLOCK, Kind.SNAPSHOT, Kind.PARTIAL_SNAPSHOT)


class DamagedFileError(InputError):
    """The file is not what was written."""


class UnknownFileError(InputError):
    """The file may be sound, but it cannot be read just now, or has another version of the format."""


@dataclass(frozen=True)
class Header:
    identity: bytes
    parent: bytes
    kind: Kind
    start: int
    tokens: bytes
    payload_bytes: int

    @property
    def name(self) -> bytes:
        return entry_name(self.parent, self.kind, self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    @property
    def file_name(self) -> str:
        return f"{file_prefix(self.identity)}{self.name.hex()}{SUFFIX}"

    @property
    def file_bytes(self) -> int:
        return _FIELDS.size + len(self.tokens) + _CHECKSUM_BYTES + self.payload_bytes


def file_prefix(identity: bytes) -> str:
    return f"{identity[:4].hex()}-"


def write_entry(folder: Path, header: Header, payload: bytes) -> None:
    """Writes an entry's file atomically: a kill leaves either the whole file or a temporary one."""
    count = len(header.tokens) // TOKEN_BYTES
    fields = header.identity, header.parent, header.kind, header.start, count, len(payload), zlib.crc32(payload)
    head = _FIELDS.pack(MAGIC, VERSION, *fields) + header.tokens
    with replacing(folder / header.file_name, private=True) as partial, partial.open("wb") as file:
        file.write(head + _checksum(head))
        file.write(payload)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _read_header(file, path)[0]
    except OSError as error:
        raise UnknownFileError(f"{path} cannot be read: {error.strerror}") from error


def read_pages(folder: Path, expected: Header, pages: Sequence[np.ndarray]) -> None:
    """Reads an entry's payload into `pages`. After an error their content is undefined."""
    path, found = folder / expected.file_name, 0
    try:
        with path.open("rb") as file:
            header, checksum = _read_header(file, path)
            if header != expected:
                raise DamagedFileError(f"{path} has been replaced")
            for page in pages:
                if file.readinto(page.data) != page.nbytes:
                    raise DamagedFileError(f"{path} is cut short")
                found = zlib.crc32(page.data, found)
    except OSError as error:
        raise UnknownFileError(f"{path} cannot be read: {error.strerror}") from error
    if found != checksum:
        raise DamagedFileError(f"{path} fails its checksum")


def _read_header(file: BinaryIO, path: Path) -> tuple[Header, int]:
    """The file's header, and the checksum that its pages should have."""
    fields = file.read(_FIELDS.size)
    if len(fields) < _FIELDS.size or not fields.startswith(MAGIC):
        raise DamagedFileError(f"{path} does not begin like a snapshot file")
    _, version, identity, parent, kind, start, count, payload_bytes, checksum = _FIELDS.unpack(fields)
    if version != VERSION:
        raise UnknownFileError(f"{path} has format version {version}, and this v41 reads {VERSION}")
    tokens = file.read(min(count, PAGE_TOKENS) * TOKEN_BYTES)
    if file.read(_CHECKSUM_BYTES) != _checksum(fields + tokens):
        raise DamagedFileError(f"{path} fails its header's checksum")
    if kind not in _KINDS or not 0 < count <= PAGE_TOKENS or start % PAGE_TOKENS:
        raise DamagedFileError(f"{path} has an impossible header")
    header = Header(identity, parent, Kind(kind), start, tokens, payload_bytes)
    if os.fstat(file.fileno()).st_size != header.file_bytes:
        raise DamagedFileError(f"{path} does not have the length that its header gives")
    if path.name != header.file_name:
        raise DamagedFileError(f"{path} has been renamed")
    return header, checksum


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
