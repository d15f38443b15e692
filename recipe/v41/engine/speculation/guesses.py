"""How likely each draft is to be accepted, learnt from how earlier ones fared."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from v41.engine.speculation.lookup import MATCH_LENGTHS, NgramMatch

_MATCH_LOG_ODDS = dict(zip(MATCH_LENGTHS, (0.0, 1.0, 2.0, 3.0), strict=True))  # before anything is learnt
_LEARNING_RATE = 0.1
_MOST_LOG_ODDS = 12.0


class Support(IntEnum):
    """Whether the other proposer (drafter or n-gram lookup) agrees. The value is the initial log-odds that it adds."""

    AGREED = 1
    ALONE = 0
    DISPUTED = -1


class Guess(NamedTuple):
    token: int
    log_odds: float  # the proposer's own estimate that this is right, given that those before it are
    support: Support
    match_length: int = 0  # of the n-gram match; 0 for the drafter's guesses


def rival_guesses(drafts: Sequence[int], confidences: Sequence[float], match: NgramMatch | None) -> list[list[Guess]]:
    """The drafter's chain of guesses, and the n-gram lookup's if it has a match."""
    copied = match.continuation if match else []
    chains = [list(map(Guess, drafts, confidences, _supports(drafts, copied)))]
    if match:
        chains.append([])
        for step, (token, support) in enumerate(zip(copied, _supports(copied, drafts), strict=True)):
            length = max(length for length in MATCH_LENGTHS if length <= match.length + step)
            chains[-1].append(Guess(token, _MATCH_LOG_ODDS[length], support, length))
    return chains


def _supports(tokens: Sequence[int], others: Sequence[int]) -> list[Support]:
    supports = []
    for token, other in zip(tokens, others, strict=False):
        supports.append(Support.AGREED if token == other else Support.DISPUTED)
        if token != other:
            break
    return supports + [Support.ALONE] * (len(tokens) - len(supports))


class Calibration:
    """Corrects each kind of guess's log-odds. The reply shows whether a guess was right, verified or not."""

    def __init__(self) -> None:
        self._corrections: defaultdict[tuple[Support, int], float] = defaultdict(float)
        # By slot: unresolved chains, each starting with its guess at the next token.
        self._open: defaultdict[int, list[deque[Guess]]] = defaultdict(list)

    def chance(self, guess: Guess) -> float:
        own = min(max(guess.log_odds, -_MOST_LOG_ODDS), _MOST_LOG_ODDS)
        return 1 / (1 + math.exp(-own - guess.support - self._corrections[guess.support, guess.match_length]))

    def survival(self, chain: Iterable[Guess]) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        return list(accumulate(map(self.chance, chain), mul))

    def watch(self, chains: Iterable[Sequence[Guess]], slot: int = 0) -> None:
        self._open[slot] += [deque(chain) for chain in chains if chain]

    def observe(self, token: int, slot: int = 0) -> None:
        """Learns from the reply's next token whether each open guess was right."""
        still_open = []
        for chain in self._open[slot]:
            guess = chain.popleft()
            error = (guess.token == token) - self.chance(guess)
            self._corrections[guess.support, guess.match_length] += _LEARNING_RATE * error
            if chain and guess.token == token:
                still_open.append(chain)
        self._open[slot] = still_open

    def end_reply(self, slot: int = 0) -> None:
        self._open[slot].clear()
