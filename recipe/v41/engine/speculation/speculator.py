"""Chooses the drafts that the next round verifies. Only rank 0 has one."""

import math
import time
from collections.abc import Sequence
from itertools import takewhile

from v41.engine.speculation.adaptive_verify import RoundCost, VerifyPlanner
from v41.engine.speculation.guesses import Calibration, rival_guesses
from v41.engine.speculation.lookup import NgramLookup
from v41.ops.sampling import MOST_DRAFTS


class Speculator:
    """Chooses drafts for one reply at a time. Its cost model and calibration carry over to the next reply."""

    def __init__(self, context: int, adaptive: bool) -> None:
        self._context = context
        self._calibration = Calibration()
        self._planner = VerifyPlanner() if adaptive else None
        self._lookup = NgramLookup(0)
        self._length = 0
        self._last_round: tuple[float, float] | None = None  # the clock and the count of misses at its end

    def begin(self, tokens: Sequence[int]) -> None:
        self._calibration.end_reply()
        self._lookup = NgramLookup(self._context + 1)  # the last token chosen needs no position
        self._lookup.extend(tokens)
        self._length = len(tokens)
        self._last_round = None

    def observe(self, rows: int, tokens: Sequence[int], total_misses: float) -> None:
        """Records a round of `rows` that gave `tokens`. It is timed from the round before, to include the server."""
        now = time.perf_counter()
        if self._planner is not None and self._last_round is not None:
            then, misses = self._last_round
            self._planner.observe(RoundCost(rows, total_misses - misses, now - then, len(tokens)))
        self._last_round = now, total_misses
        self._lookup.extend(tokens)
        self._length += len(tokens)
        for token in tokens:
            self._calibration.observe(token)

    def propose(self, drafts: Sequence[int], confidences: Sequence[float]) -> list[int]:
        """The drafts to verify: the drafter's or the n-gram lookup's, whichever promise more accepted tokens."""
        sound = len(list(takewhile(_is_sound, zip(drafts, confidences, strict=True))))
        chains = rival_guesses(drafts[:sound], confidences[:sound], self._lookup.match(MOST_DRAFTS))
        self._calibration.watch(chains)
        best, survival = max(
            ((chain, self._calibration.survival(chain)) for chain in chains), key=lambda rival: sum(rival[1])
        )
        del survival[max(self._context - self._length, 0) :]
        count = len(survival) if self._planner is None else self._planner.count(survival)
        return [guess.token for guess in best[:count]]


def _is_sound(draft: tuple[int, float]) -> bool:
    token, confidence = draft
    return token >= 0 and not math.isnan(confidence)
