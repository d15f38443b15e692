"""ADAPTIVE_VERIFY: how many drafts are worth their rows. It sees only numbers, so a simulation runs it exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

# Decay factors: the share of each running sum that is kept from one round to the next.
_COSTS_KEPT = 0.99  # costs change slowly, with the machine and the depth of the context
_RATE_KEPT = 0.95
_MISSES_KEPT = 0.8  # misses change quickly, with the subject

_LONGEST_SURPRISE = 3.0  # a round counts as at most this many times its estimate: the rest was a pause

# The prior: a row costs this share of a round, and a miss nothing. It has the weight of one observed round.
_ROW_SHARE_OF_ROUND = 0.05


@dataclass(frozen=True)
class RoundCost:
    rows: int
    misses: float
    seconds: float
    tokens: int


class VerifyPlanner:
    """Fits seconds = fixed + a cost for each row + a cost for each miss, by exponentially weighted least squares."""

    def __init__(self) -> None:
        self._products = [[0.0] * 3] * 3  # sums of the pairwise products of (1, rows, misses)
        self._timed = [0.0] * 3  # sums of (1, rows, misses) times seconds
        self._costs = 0.0, 0.0, 0.0
        self._tokens = self._seconds = self._misses = self._rows = 0.0

    @property
    def row_seconds(self) -> float:
        """What one more row costs now, with the misses that it brings."""
        _, row, miss = self._costs
        return max(row + miss * self._misses / self._rows, 0.0)

    def count(self, survival: Sequence[float], step: int = 1) -> int:
        """How many drafts to verify, in multiples of `step`. `survival[i]` is the chance that draft i is accepted.

        The most tokens a second come from verifying each draft that yields more than its time would at the usual rate.
        """
        if not self._seconds:
            return len(survival) // step * step
        price = self.row_seconds * self._tokens / self._seconds
        gains = list(accumulate((chance - price for chance in survival), initial=0.0))[::step]
        return gains.index(max(gains)) * step

    def observe(self, cost: RoundCost) -> None:
        features, seconds = (1.0, cost.rows, cost.misses), cost.seconds
        if self._seconds:
            usual = self._timed[0] / self._products[0][0]
            seconds = min(seconds, _LONGEST_SURPRISE * max(usual, _dot(features, self._costs)))
        self._products = [_decayed(row, features, by) for row, by in zip(self._products, features, strict=True)]
        self._timed = _decayed(self._timed, features, seconds)
        self._costs = self._fit()
        self._tokens = _RATE_KEPT * self._tokens + cost.tokens
        self._seconds = _RATE_KEPT * self._seconds + seconds
        self._misses = _MISSES_KEPT * self._misses + cost.misses
        self._rows = _MISSES_KEPT * self._rows + cost.rows

    def _fit(self) -> tuple[float, float, float]:
        """Solves the normal equations by eliminating the fixed cost. numpy would take a tenth of the host's time."""
        (rounds, rows, misses), (_, rows_squared, crossed), (_, _, misses_squared) = self._products
        seconds, by_rows, by_misses = self._timed
        usual = seconds / rounds
        # Each added 1 is the prior's weight.
        row_spread, miss_spread = rows_squared + 1 - rows * rows / rounds, misses_squared + 1 - misses * misses / rounds
        shared = crossed - rows * misses / rounds
        row_seconds, miss_seconds = by_rows + (_ROW_SHARE_OF_ROUND - rows) * usual, by_misses - misses * usual
        determinant = row_spread * miss_spread - shared * shared
        row = (row_seconds * miss_spread - miss_seconds * shared) / determinant
        miss = (miss_seconds * row_spread - row_seconds * shared) / determinant
        return usual - (row * rows + miss * misses) / rounds, row, miss


def _decayed(sums: Sequence[float], features: Sequence[float], factor: float) -> list[float]:
    return [_COSTS_KEPT * total + feature * factor for total, feature in zip(sums, features, strict=True)]


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(map(mul, first, second), 0.0)
