"""Notices a step that never ends. vLLM does so only with several ranks, and cannot say where they are."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.25
_LEAD_SECONDS = 5


class StepTimer:
    """Calls `on_hang` once, from another thread, just before vLLM's own timeout, so that the cause is logged first."""

    def __init__(self, vllm_seconds: float, on_hang: Callable[[], None]) -> None:
        self.seconds = vllm_seconds - min(vllm_seconds / 2, _LEAD_SECONDS)
        self._deadline = math.inf
        threading.Thread(target=self._watch, args=(on_hang,), name="step-timer", daemon=True).start()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self.seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def _watch(self, on_hang: Callable[[], None]) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(_POLL_SECONDS)
        on_hang()
