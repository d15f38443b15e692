"""Shows on stderr how far a long read or write has come."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def loading_bar(total_bytes: int, description: str, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes done. A terminal gets a bar, a log an occasional line."""
    if not enabled:
        yield lambda count: None
    elif sys.stderr.isatty():
        with _terminal_bar() as bar:
            task = bar.add_task(description, total=total_bytes)
            yield lambda count: bar.advance(task, count)
    else:
        lines = _LogLines(total_bytes, description)
        yield lines.advance
        lines.finish()


def _terminal_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,  # stdout may carry JSON
    )


class _LogLines:
    def __init__(self, total_bytes: int, description: str) -> None:
        self._total_bytes = total_bytes
        self._description = description
        self._done_bytes = 0
        self._started = self._last_line = time.monotonic()

    def advance(self, count: int) -> None:
        self._done_bytes += count
        now = time.monotonic()
        if self._done_bytes and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            speed = self._done_bytes / (now - self._started)
            left = timedelta(seconds=round(max(self._total_bytes - self._done_bytes, 0) / speed))
            self._log(f"of {decimal(self._total_bytes)}, {decimal(round(speed))}/s, {left} left")

    def finish(self) -> None:
        self._log(f"in {time.monotonic() - self._started:.1f} s")

    def _log(self, detail: str) -> None:
        logger.info("%s: %s %s", self._description, decimal(self._done_bytes), detail)
