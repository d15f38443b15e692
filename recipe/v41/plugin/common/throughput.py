"""Tokens a second over the last minutes, for /v41/status."""

import math

from pydantic import BaseModel

_INTERVAL_SECONDS = 2
_INTERVALS = 150


class Throughput(BaseModel):
    """Tokens a second of all requests together, for each interval up to `end_time`, the oldest first."""

    interval_seconds: int = _INTERVAL_SECONDS
    end_time: float = 0  # seconds since 1970
    prompt: list[float] = [0] * _INTERVALS  # without the cached tokens
    reply: list[float] = [0] * _INTERVALS

    def count(self, prompt_tokens: int, reply_tokens: int, start: float, stop: float) -> None:
        """Spreads tokens over the time in which they were computed, as a prompt's chunk can take many intervals."""
        step = self.interval_seconds
        start = min(start, stop - 1e-3)
        self._end_at(math.ceil(stop / step) * step)
        for age in range(len(self.reply)):
            end = self.end_time - age * step
            if end <= start:
                break
            share = (min(end, stop) - max(end - step, start)) / (stop - start)
            self.prompt[-1 - age] += prompt_tokens * share / step
            self.reply[-1 - age] += reply_tokens * share / step

    def end_before(self, time: float) -> None:
        """Moves the window so that it ends with the last interval that was over at `time`."""
        self._end_at(math.floor(time / self.interval_seconds) * self.interval_seconds)

    def _end_at(self, end_time: float) -> None:
        if shift := round((end_time - self.end_time) / self.interval_seconds):
            self.prompt, self.reply = _shifted(self.prompt, shift), _shifted(self.reply, shift)
            self.end_time = end_time


def _shifted(rates: list[float], shift: int) -> list[float]:
    return [rates[at + shift] if 0 <= at + shift < len(rates) else 0 for at in range(len(rates))]
