"""Work for the scheduler's idle time, in which vLLM blocks on its queue and calls nothing of ours."""

import threading
from collections.abc import Callable

_INTERVAL_SECONDS = 0.5


class IdleTimer:
    """Calls `work` at intervals on a thread of its own, but never between `pause` and `resume`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._working = threading.Lock()
        self._is_idle = True
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="idle-timer", daemon=True).start()

    def pause(self) -> None:
        """Waits for a call that is under way."""
        with self._working:
            self._is_idle = False

    def resume(self) -> None:
        self._is_idle = True

    def stop(self) -> None:
        self.pause()
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            with self._working:
                if self._is_idle:
                    self._work()
