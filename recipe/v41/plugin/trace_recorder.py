"""`--record-trace`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.errors import InputError
from v41.memory.trace import TraceWriter

_log = logging.getLogger(__name__)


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
            _log.warning("The routing trace %s ends here: %s.", self._path, error.strerror)
            self._recording = False
            with suppress(OSError):  # closing tries the failed write again
                super().close()
