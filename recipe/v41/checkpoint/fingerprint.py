"""Knows a checkpoint by its content, wherever its files lie and whatever their times."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from v41.checkpoint.header import Header, TensorInfo, read_header
from v41.errors import InputError

# Stored conversations go by the fingerprint, so a change to any of these would orphan them all.
_SAMPLE_BYTES = 4096
_LEAST_SAMPLES = 8
_BYTES_PER_SAMPLE = 64 << 20
_DIGEST_BYTES = 16


def fingerprint(files: Sequence[Path]) -> str:
    """A hash of each file's header and of samples from every tensor. Hashing all 250 GB would take minutes."""
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for path in files:
        extents = list(_extents(read_header(path)))
        try:
            with path.open("rb", buffering=0) as file:
                for offset, nbytes in extents:  # so that the disk works on many at once, and reads nothing ahead
                    os.posix_fadvise(file.fileno(), offset, nbytes, os.POSIX_FADV_WILLNEED)
                for offset, nbytes in extents:
                    digest.update(os.pread(file.fileno(), nbytes, offset))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def _extents(header: Header) -> Iterator[tuple[int, int]]:
    """The offset and the length of each piece that is hashed."""
    tensors = sorted(header.tensors.values(), key=lambda tensor: tensor.offset)
    yield 0, tensors[0].offset if tensors else header.file_bytes
    for tensor in tensors:
        yield from _samples(tensor)


def _samples(tensor: TensorInfo) -> list[tuple[int, int]]:
    """Evenly spread from the tensor's first byte to its last. A small tensor is taken whole."""
    count = max(_LEAST_SAMPLES, tensor.nbytes // _BYTES_PER_SAMPLE)
    if tensor.nbytes <= count * _SAMPLE_BYTES:
        return [(tensor.offset, tensor.nbytes)]
    last = tensor.nbytes - _SAMPLE_BYTES
    return [(tensor.offset + last * number // (count - 1), _SAMPLE_BYTES) for number in range(count)]
