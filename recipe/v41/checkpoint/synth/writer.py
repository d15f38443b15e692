"""Writes GGUF files whose tensors arrive in pieces, so that a file may be larger than memory."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValue, GGUFWriter
from numpy.typing import NDArray
from rich.filesize import decimal

from v41.checkpoint.catalog import Shape
from v41.checkpoint.formats import row_bytes
from v41.errors import FaultError, InputError

_HEADER_ALLOWANCE = 16 << 20


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: GGMLQuantizationType
    shape: Shape
    pieces: Callable[[], Iterable[NDArray[np.uint8]]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])


@dataclass(frozen=True)
class PlannedFile:
    name: str
    metadata: dict[str, GGUFValue]
    tensors: list[PlannedTensor]


def tensor_bytes(files: Sequence[PlannedFile]) -> int:
    return sum(tensor.nbytes for file in files for tensor in file.tensors)


def check_destination(folder: Path, files: Sequence[PlannedFile]) -> None:
    """Refuses a folder where these files would replace others or fill the disk."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is not a folder")
        for path in (folder / file.name for file in files):
            if path.exists() or path.is_symlink():
                raise InputError(f"{path} already exists; remove it or choose another folder")
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    needed = tensor_bytes(files) + _HEADER_ALLOWANCE
    if needed > free:
        raise InputError(f"this checkpoint needs {decimal(needed)}, and {folder} has {decimal(free)} free")


def write_files(folder: Path, files: Sequence[PlannedFile], on_bytes: Callable[[int], None] | None = None) -> None:
    """Writes all of `files`, or leaves none of them behind."""
    check_destination(folder, files)
    created: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            (folder / file.name).touch(exist_ok=False)
            created.append(folder / file.name)
            _write_file(folder / file.name, file, on_bytes)
    except BaseException as error:
        for path in created:
            path.unlink()
        if isinstance(error, OSError):
            failure = FaultError if created else InputError
            raise failure(f"cannot write to {folder}: {error.strerror}") from error
        raise


def _write_file(path: Path, file: PlannedFile, on_bytes: Callable[[int], None] | None) -> None:
    # The library writes the header. Its own shards and tensor data would need each tensor whole in memory.
    header = GGUFWriter(path, arch="")
    for key, value in file.metadata.items():
        header.add_key_value(key, value.value, value.type, value.sub_type)
    for tensor in file.tensors:
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=tensor.type)
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()

    with path.open("ab") as output:
        output.write(bytes(-output.tell() % GGUF_DEFAULT_ALIGNMENT))
        for tensor in file.tensors:
            for piece in tensor.pieces():
                output.write(piece.data)
                if on_bytes is not None:
                    on_bytes(piece.nbytes)
            output.write(bytes(-output.tell() % GGUF_DEFAULT_ALIGNMENT))
