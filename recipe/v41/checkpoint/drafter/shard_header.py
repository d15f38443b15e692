"""Parses the header of one safetensors file.

The safetensors package is not used for this: it maps the whole file, and does not say where a tensor's bytes are.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from v41.checkpoint.header import TruncatedError
from v41.errors import InputError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 << 20  # the format's own limit


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_ENTRIES = TypeAdapter(dict[str, _Entry])


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    path: Path
    offset: int  # from the start of the file
    nbytes: int


def read_shard_header(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, by name. It refuses a file that is shorter than its tensors."""
    try:
        if not path.is_file():
            raise InputError(f"{path} is {'a broken link' if path.is_symlink() else 'not a regular file'}")
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > _MAX_HEADER_BYTES:
                raise InputError(f"{path} is not a safetensors file: it claims a header of {length:,} bytes")
            start = _LENGTH_BYTES + length
            _check_length(path, file_bytes, start)
            entries = _parse(path, file.read(length))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    tensors = {}
    for name, entry in entries.items():
        first, stop = entry.data_offsets
        tensors[name] = StoredTensor(name, entry.dtype, entry.shape, path, start + first, stop - first)
    _check_length(path, file_bytes, max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0))
    return tensors


def _parse(path: Path, text: bytes) -> dict[str, _Entry]:
    try:
        entries = json.loads(text)
        if isinstance(entries, dict):
            entries.pop("__metadata__", None)
        return _ENTRIES.validate_python(entries)
    except (ValidationError, ValueError, RecursionError):
        raise InputError(f"{path} is not a safetensors file: its header is no table of tensors") from None


def _check_length(path: Path, file_bytes: int, needed: int) -> None:
    if needed > file_bytes:
        raise TruncatedError(
            f"{path} is truncated: it has {file_bytes:,} bytes and needs {needed:,}. Finish or repeat its download"
        )
