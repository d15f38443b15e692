"""Bulk copies between host and device that run beside the model: experts and KV alike."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from v41.ops.toolchain.driver import copy_bytes

Copy = tuple[Tensor, Tensor]  # target, source

AddressCopy = tuple[int, int, int]
"""A target's address, a source's, and the bytes. A chunk moves thousands of experts, and a tensor for each costs more
than issuing its copy."""

_MS_PER_SECOND = 1000


def copy_now(copies: Iterable[Copy]) -> None:
    """Issues `copies` in order, on the current stream."""
    for target, source in copies:
        target.copy_(source, non_blocking=True)


def copy_addresses_now(copies: Iterable[AddressCopy], device: torch.device) -> None:
    """Issues `copies` in order, on the current stream. The driver tells host memory from the card's by the address."""
    if device.type == "cuda":
        copy_bytes(copies, device)
    else:
        for target, source, nbytes in copies:
            ctypes.memmove(target, source, nbytes)


class _Job(NamedTuple):
    nbytes: int
    began: torch.cuda.Event
    done: torch.cuda.Event


class TransferQueue:
    """A CUDA stream for copies in one direction. Jobs complete in the order of their ids; on a CPU, at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._card = None if self._stream is None else self._stream.device_index
        self._mark = torch.cuda.Event() if device.type == "cuda" else None
        self._running: deque[_Job] = deque()
        self._idle_events: list[torch.cuda.Event] = []
        self._completed = 0
        self.completed_bytes = 0
        self.busy_seconds = 0.0  # on the stream, so 0 on a CPU

    def mark(self) -> None:
        """Notes how far the model's stream has got, for a later job to start `from_mark` instead."""
        if self._mark is not None:
            self._mark.record(self._model_stream())

    def start(self, work: Callable[[], None], nbytes: int, from_mark: bool = False) -> int:
        """Issues `work`, to begin after all that the model's stream has been given so far. Returns the job's id."""
        if self._stream is None or self._mark is None:
            work()
            self.completed_bytes += nbytes
            self._completed += 1
            return self._completed - 1
        self.poll()
        job = _Job(nbytes, self._event(), self._event())
        model_stream = self._model_stream()
        if not from_mark:
            job.done.record(model_stream)  # borrowed for a moment, to mark how far the model's stream has got
        (self._mark if from_mark else job.done).wait(self._stream)
        job.began.record(self._stream)
        torch.cuda.set_stream(self._stream)
        try:
            work()
        finally:
            torch.cuda.set_stream(model_stream)
        job.done.record(self._stream)
        self._running.append(job)
        return self._completed + len(self._running) - 1

    def copy(self, copies: Iterable[Copy]) -> int:
        batch = list(copies)
        return self.start(lambda: copy_now(batch), sum(target.nbytes for target, _ in batch))

    def copy_addresses(self, copies: Sequence[AddressCopy], from_mark: bool = False) -> int:
        work = partial(copy_addresses_now, copies, self._device)
        return self.start(work, sum(nbytes for _, _, nbytes in copies), from_mark)

    def join(self, job: int) -> None:
        """Holds back the model's stream, not the host, until the job is done."""
        if job >= self._completed:
            self._running[job - self._completed].done.wait(self._model_stream())

    def wait(self, job: int) -> None:
        if job >= self._completed:
            self._running[job - self._completed].done.synchronize()
            self.poll()

    def poll(self) -> int:
        """Returns how many jobs have completed, without waiting."""
        while self._running and self._running[0].done.query():
            nbytes, began, done = self._running.popleft()
            self._completed += 1
            self.completed_bytes += nbytes
            self.busy_seconds += began.elapsed_time(done) / _MS_PER_SECOND
            self._idle_events += (began, done)
        return self._completed

    def _model_stream(self) -> torch.cuda.Stream:
        """Calls here name their stream, as torch takes longer to look one up than to issue a copy."""
        return torch.cuda.current_stream(self._card)

    def _event(self) -> torch.cuda.Event:
        return self._idle_events.pop() if self._idle_events else torch.cuda.Event(enable_timing=True)


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self.inward = TransferQueue(device)
        self.outward = TransferQueue(device)

    def counters(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, queue in (("inward", self.inward), ("outward", self.outward)):
            queue.poll()
            totals |= {f"transfer_{name}_bytes": queue.completed_bytes, f"transfer_{name}_seconds": queue.busy_seconds}
        return totals
