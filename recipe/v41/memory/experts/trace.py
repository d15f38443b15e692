"""A routing trace: every pick that the expert cache saw, in order. `docs/memory.md` gives the layout.

The file is a series of checksummed records, each appended with one write. A record's head has its own checksum, which
tells a damaged length from a file that a kill cut short.
"""

import logging
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.errors import InputError

logger = logging.getLogger(__name__)


MAGIC, VERSION = b"V41TRACE", 1

_START = struct.Struct("<8sI")  # magic, version
_HEAD = struct.Struct("<III")  # kind, the payload's length, its CRC-32; the head's own CRC-32 follows
_WORD = struct.Struct("<I")
_SHAPE = struct.Struct("<III")  # layers, experts, experts a token
_ID = np.dtype("<u2")
_MOST_IDS = np.iinfo(_ID).max


class TraceError(InputError):
    """The file cannot be opened, is damaged, or is not a trace."""


class _Kind(IntEnum):
    SHAPE = 0
    ROUND = 1
    PROMPT = 2


@dataclass(frozen=True)
class Round:
    picks: np.ndarray  # [layers, rows, experts a token]


@dataclass(frozen=True)
class Prompt:
    """A prompt of `tokens` new tokens has ended."""

    tokens: int
    tail: Sequence[np.ndarray]  # by layer, the picks of its last tokens: [rows, experts a token]


@dataclass(frozen=True)
class Trace:
    layers: int
    experts: int
    experts_per_token: int
    events: Sequence[Round | Prompt]
    cut_short: bool = False  # the file ended inside a record


class TraceWriter:
    """Starts a new trace at `path`. It replaces an older trace there, but no other kind of file."""

    def __init__(self, path: Path, layers: int, experts: int, experts_per_token: int) -> None:
        if experts > _MOST_IDS:
            raise ValueError(f"a trace cannot number {experts} experts")
        self._layers, self._experts, self._experts_per_token = layers, experts, experts_per_token
        try:
            if path.is_file():
                with path.open("rb") as old:
                    if not MAGIC.startswith(old.read(len(MAGIC))):
                        raise TraceError(f"{path} exists and is not a routing trace; name another file")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb")
        except OSError as error:
            raise TraceError(f"cannot write the routing trace {path}: {error.strerror}") from error
        self._file.write(_START.pack(MAGIC, VERSION))
        self._append(_Kind.SHAPE, _SHAPE.pack(layers, experts, experts_per_token))

    def round(self, picks: np.ndarray) -> None:
        """Appends a round's `picks`, [layers, rows, experts a token]."""
        if picks.ndim != 3 or len(picks) != self._layers or not picks.size:
            raise ValueError(f"a round needs rows for each of {self._layers} layers, not the shape {picks.shape}")
        self._append(_Kind.ROUND, self._ids(picks))

    def prompt(self, tokens: int, tail: Sequence[np.ndarray]) -> None:
        """Appends the end of a prompt. The arguments are the fields of `Prompt`."""
        if len(tail) != self._layers or any(picks.ndim != 2 for picks in tail):
            raise ValueError(f"a prompt's tail needs a matrix for each of {self._layers} layers")
        rows = np.array([len(picks) for picks in tail], dtype=_ID)
        self._append(_Kind.PROMPT, _WORD.pack(tokens) + rows.tobytes() + self._ids(np.concatenate(tail)))

    def close(self) -> None:
        self._file.close()

    def _ids(self, picks: np.ndarray) -> bytes:
        if picks.shape[-1] != self._experts_per_token or ((picks < 0) | (picks >= self._experts)).any():
            raise ValueError(f"each token must pick {self._experts_per_token} experts, from 0 to {self._experts - 1}")
        return picks.astype(_ID).tobytes()

    def _append(self, kind: _Kind, payload: bytes) -> None:
        head = _HEAD.pack(kind, len(payload), zlib.crc32(payload))
        self._file.write(head + _WORD.pack(zlib.crc32(head)) + payload)
        self._file.flush()


def read_trace(path: Path) -> Trace:
    """The trace, up to its last whole record."""
    try:
        with path.open("rb") as file:
            start = file.read(_START.size)
            if len(start) < _START.size or not start.startswith(MAGIC):
                raise TraceError(f"{path} is not a v41 routing trace")
            if (version := _START.unpack(start)[1]) != VERSION:
                raise TraceError(f"{path} is a routing trace of version {version}; this v41 reads {VERSION}")
            content = memoryview(file.read())
    except OSError as error:
        raise TraceError(f"cannot read the routing trace {path}: {error.strerror}") from error
    try:
        return _parse(content)
    except (ValueError, struct.error) as error:
        raise TraceError(f"the routing trace {path} is damaged: {error}") from error


def _parse(content: memoryview) -> Trace:
    records = list(_records(content))
    if not records or records[0][0] != _Kind.SHAPE:
        raise ValueError("it does not start with the model's shape")
    shape = _SHAPE.unpack(records[0][1])
    layers, experts, experts_per_token = shape
    if not (0 < layers <= _MOST_IDS and 0 < experts_per_token <= experts <= _MOST_IDS):
        raise ValueError(f"its shape is {shape}")
    whole_bytes = sum(_HEAD.size + _WORD.size + len(payload) for _, payload in records)
    events = [_event(kind, payload, *shape) for kind, payload in records[1:]]
    return Trace(layers, experts, experts_per_token, events, cut_short=whole_bytes < len(content))


def _records(content: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while (payload_at := at + _HEAD.size + _WORD.size) <= len(content):
        head = content[at : at + _HEAD.size]
        kind, length, checksum = _HEAD.unpack(head)
        head_is_sound = zlib.crc32(head) == _WORD.unpack_from(content, at + _HEAD.size)[0]
        payload = content[payload_at : payload_at + length]
        if head_is_sound and len(payload) < length:
            return
        if not head_is_sound or zlib.crc32(payload) != checksum:
            raise ValueError(f"the record at byte {_START.size + at} fails its checksum")
        yield kind, payload
        at = payload_at + length


def _event(kind: int, payload: memoryview, layers: int, experts: int, experts_per_token: int) -> Round | Prompt:
    def picks_in(data: memoryview) -> np.ndarray:
        ids = np.frombuffer(data, dtype=_ID)
        if ids.max(initial=0) >= experts:
            raise ValueError(f"it names expert {ids.max()}, of {experts}")
        return ids

    if kind == _Kind.ROUND:
        if not payload:
            raise ValueError("it has a round without rows")
        return Round(picks_in(payload).reshape(layers, -1, experts_per_token))
    if kind != _Kind.PROMPT:
        raise ValueError(f"it has a record of kind {kind}")
    rows = np.frombuffer(payload, dtype=_ID, count=layers, offset=_WORD.size)
    tail = picks_in(payload[_WORD.size + rows.nbytes :]).reshape(int(rows.sum()), experts_per_token)
    return Prompt(_WORD.unpack_from(payload)[0], np.split(tail, rows.cumsum(dtype=np.int64)[:-1]))


class TraceRecorder(TraceWriter):
    """A writer for which a full disk ends the trace, and not the request. What it wrote before stays readable."""

    def __init__(self, path: Path, geometry: Geometry) -> None:
        try:
            super().__init__(path, geometry.layers, geometry.experts, geometry.experts_per_token)
        except OSError as error:
            raise InputError(f"cannot write the routing trace {path}: {error.strerror}") from error
        self._path = path
        self._recording = True

    def round(self, picks: np.ndarray) -> None:
        self._attempt(super().round, picks)

    def prompt(self, tokens: int, tail: Sequence[np.ndarray]) -> None:
        self._attempt(super().prompt, tokens, tail)

    def close(self) -> None:
        self._attempt(super().close)

    def _attempt(self, write: Callable[..., None], *arguments: object) -> None:
        if not self._recording:
            return
        try:
            write(*arguments)
        except OSError as error:
            logger.warning("The routing trace %s ends here: %s.", self._path, error.strerror)
            self._recording = False
            with suppress(OSError):  # closing tries the failed write again
                super().close()
