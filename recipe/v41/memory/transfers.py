"""Bulk copies between host and device that run beside the model."""

from collections.abc import Iterable

import torch
from torch import Tensor

Copy = tuple[Tensor, Tensor]  # target, source


def copy_now(copies: Iterable[Copy]) -> None:
    """In order, on the current stream."""
    for target, source in copies:
        target.copy_(source, non_blocking=True)


class Job:
    def __init__(self, done: torch.cuda.Event | None) -> None:
        self._done = done

    def join(self) -> None:
        """Holds back the model's stream, not the host, until the job is done."""
        if self._done is not None:
            self._done.wait()

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()


class CopyQueue:
    """One direction's stream. Its jobs complete in order; on a CPU, at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, copies: Iterable[Copy]) -> Job:
        """The batch begins after all that the model's stream has been given so far, which may use the same bytes."""
        if self._stream is None:
            copy_now(copies)
            return Job(None)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            copy_now(copies)
        return Job(self._stream.record_event())
