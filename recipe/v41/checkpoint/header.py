"""Parses the header of one GGUF file.

gguf.GGUFReader is not used for this. It makes several arrays for every string, which takes seconds and hundreds of
megabytes for the release's vocabulary on every rank; it maps the whole file; and it trusts the counts it reads.
"""

import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from v41.checkpoint.formats import SUPPORTED_TYPE_NAMES, block_values, row_bytes
from v41.errors import InputError

_MAGIC = b"GGUF"
_VERSION = 3
_MAX_DIMENSIONS = 4
# The release's header is 6 MB. Without a bound, one damaged length would pull gigabytes of weights into memory.
_MAX_HEADER_BYTES = 128 << 20
# The release's longest arrays have 129,280 items. As an object, an item takes several times its stored size.
_MAX_ITEMS = 1 << 22
_LENGTH_BYTES = 8

_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# Types of published V4.1 builds that the gguf package has no name for.
_FORK_TYPE_NAMES = {43: "MXFP8", 67: "MXFP8"}


class TruncatedError(InputError):
    """The file ends before its header says it does."""


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor's bytes are."""

    name: str  # as the file spells it
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order: the last extent is a row
    path: Path
    offset: int  # from the start of the file
    nbytes: int
    factor: "TensorInfo | None" = None  # if set, the weight is the elementwise product of the two

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.type, self.shape[-1])


@dataclass(frozen=True)
class Header:
    path: Path
    file_bytes: int
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, TensorInfo] = field(repr=False)

    def check_extents(self) -> None:
        """Refuses a file whose tensors overlap or run past its end."""
        end = 0
        for tensor in sorted(self.tensors.values(), key=lambda tensor: tensor.offset):
            if tensor.offset < end:
                raise InputError(f"{self.path} is damaged: {tensor.name} overlaps the tensor before it")
            end = tensor.offset + tensor.nbytes
        if end > self.file_bytes:
            raise TruncatedError(
                f"{self.path} is truncated: it has {self.file_bytes:,} bytes and its tensors need {end:,}. "
                "Finish or repeat its download"
            )


def read_header(path: Path) -> Header:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file")
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def join_tensors(headers: Iterable[Header]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise InputError(
                    f"{name} is in both {tensors[name].path} and {header.path}: the shards are of different builds"
                )
            tensors[name] = tensor
    return tensors


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._limit = min(self._file_bytes, _MAX_HEADER_BYTES)
        self._position = 0

    def header(self) -> Header:
        self._signature()
        tensor_count, key_count = self._numbers("Q", 2)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {key!r} twice")
            metadata[key] = self._value(key)
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"{Keys.General.ALIGNMENT} is {alignment!r}, not a power of two")
        data_start = self._position + -self._position % alignment
        tensors: dict[str, TensorInfo] = {}
        for name, type, shape, offset in entries:
            if name in tensors:
                raise self._damaged(f"it has the tensor {name} twice")
            nbytes = math.prod(shape[:-1]) * row_bytes(type, shape[-1])
            tensors[name] = TensorInfo(name, type, shape, self._path, data_start + offset, nbytes)
        return Header(self._path, self._file_bytes, metadata, tensors)

    def _signature(self) -> None:
        magic = self._take(len(_MAGIC))
        if magic != _MAGIC:
            raise InputError(f"{self._path} is not a GGUF file: it starts with {magic!r}")
        (version,) = self._numbers("I")
        if version != _VERSION:
            raise InputError(f"{self._path} has GGUF version {version}; v41 reads little-endian version {_VERSION}")

    def _tensor_entry(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name = self._string()
        (dimensions,) = self._numbers("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name!r} has {dimensions} dimensions")
        shape = self._numbers("Q", dimensions)[::-1]
        (type_id,) = self._numbers("I")
        (offset,) = self._numbers("Q")
        try:
            type = GGMLQuantizationType(type_id)
        except ValueError:
            raise InputError(
                f"{name} in {self._path} has the type {_FORK_TYPE_NAMES.get(type_id, 'unknown')} (id {type_id}); "
                f"v41 reads {SUPPORTED_TYPE_NAMES}"
            ) from None
        if shape[-1] % block_values(type):
            raise self._damaged(f"rows of {name} have {shape[-1]} values, which are not whole {type.name} blocks")
        return name, type, shape, offset

    def _value(self, key: str) -> Any:
        (type_id,) = self._numbers("I")
        if type_id != GGUFValueType.ARRAY:
            return self._items(key, type_id, 1)[0]
        (type_id,) = self._numbers("I")
        (count,) = self._numbers("Q")
        if count > _MAX_ITEMS:
            raise self._damaged(f"its header claims {count:,} items for the key {key!r}")
        return self._items(key, type_id, count)

    def _items(self, key: str, type_id: GGUFValueType, count: int) -> tuple[Any, ...]:
        if type_id == GGUFValueType.STRING:
            self._require(count * _LENGTH_BYTES)
            return tuple(self._string() for _ in range(count))
        if type_id not in _STRUCT_CODES:
            raise self._damaged(f"the key {key!r} has a value of type {type_id}")
        return self._numbers(_STRUCT_CODES[type_id], count)

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _string(self) -> str:
        data = self._take(int.from_bytes(self._take(_LENGTH_BYTES), "little"))
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise self._damaged(f"the text that ends at byte {self._position:,} is not UTF-8") from None

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._position += size
        return self._file.read(size)

    def _require(self, size: int) -> None:
        if self._position + size <= self._limit:
            return
        if self._position + size > _MAX_HEADER_BYTES:
            raise self._damaged(f"its header claims {size:,} bytes at byte {self._position:,}")
        raise TruncatedError(
            f"{self._path} is truncated: it ends inside its header, after {self._file_bytes:,} bytes. "
            "Finish or repeat its download"
        )

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} is damaged: {cause}")
