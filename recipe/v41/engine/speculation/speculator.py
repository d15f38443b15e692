"""Chooses the drafts that the next round verifies. Only rank 0 has one."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile

from v41.engine.speculation.adaptive_verify import RoundCost, VerifyPlanner
from v41.engine.speculation.guesses import Calibration, rival_guesses
from v41.engine.speculation.lookup import NgramLookup
from v41.ops.sampling import MOST_DRAFTS


class Speculator:
    """Chooses each slot's drafts. The cost model and the calibration are shared, and outlast the requests.

    The device waits for the other methods, so they leave whatever can wait to `learn`.
    """

    def __init__(self, context: int, slots: int, adaptive: bool) -> None:
        self._context = context
        self._calibration = Calibration()
        self._planner = VerifyPlanner() if adaptive else None
        self._lookups = [NgramLookup(context + 1) for _ in range(slots)]  # the last token chosen needs no position
        self._last_round: tuple[float, float] | None = None  # the clock and the count of misses at its end
        self._lessons: list[Callable[[], None]] = []
        self._prompts: dict[int, Sequence[int]] = {}  # by slot, so those of cancelled requests do not pile up

    def begin(self, slot: int, tokens: Sequence[int]) -> None:
        self._prompts[slot] = tokens
        self.interrupt()

    def interrupt(self) -> None:
        """Says that other work comes before the next round, whose time must then not be learnt from."""
        self._last_round = None

    def observe(self, rows: int, tokens: Mapping[int, Sequence[int]], total_misses: float) -> None:
        """Records a round that gave each slot `tokens`. It is timed from the round before, to include the server."""
        now = time.perf_counter()
        self.learn()
        if self._planner is not None and self._last_round is not None:
            then, misses = self._last_round
            cost = RoundCost(rows, total_misses - misses, now - then, sum(map(len, tokens.values())))
            self._lessons.append(partial(self._planner.observe, cost))
        self._last_round = now, total_misses
        for slot, own in tokens.items():
            self._lookups[slot].extend(own)
            self._lessons += [partial(self._calibration.observe, token, slot) for token in own]

    def learn(self) -> None:
        """Takes in new prompts, and updates the cost model and the calibration. Call it while a round runs."""
        for lesson in self._lessons:
            lesson()
        self._lessons.clear()
        for slot, tokens in self._prompts.items():
            self._calibration.end_reply(slot)
            self._lookups[slot].restart(tokens)
        self._prompts.clear()

    def propose(self, drafted: Mapping[int, tuple[Sequence[int], Sequence[float]]]) -> dict[int, list[int]]:
        """Each slot's drafts to verify, given the drafter's with their confidences. The likeliest get the rows."""
        chains = {slot: self._best_chain(slot, *own) for slot, own in drafted.items()}
        # A chain's chances never rise, so the likeliest drafts of all are the start of each chain.
        ranked = sorted(((chance, slot) for slot, chain in chains.items() for _, chance in chain), reverse=True)
        if self._planner is not None and ranked:
            del ranked[self._planner.count([chance for chance, _ in ranked], step=len(chains)) :]
        counts = Counter(slot for _, slot in ranked)
        return {slot: [token for token, _ in chain[: counts[slot]]] for slot, chain in chains.items()}

    def _best_chain(self, slot: int, drafts: Sequence[int], confidences: Sequence[float]) -> list[tuple[int, float]]:
        """The drafter's tokens or the n-gram lookup's, whichever promise more, each with its chance to be accepted."""
        sound, lookup = len(list(takewhile(_is_sound, zip(drafts, confidences, strict=True)))), self._lookups[slot]
        chains = rival_guesses(drafts[:sound], confidences[:sound], lookup.match(MOST_DRAFTS))
        self._lessons.append(partial(self._calibration.watch, chains, slot))
        best, survival = max(
            ((chain, self._calibration.survival(chain)) for chain in chains), key=lambda rival: sum(rival[1])
        )
        room = max(self._context - len(lookup), 0)
        return [(guess.token, chance) for guess, chance in zip(best, survival, strict=True)][:room]


def _is_sound(draft: tuple[int, float]) -> bool:
    token, confidence = draft
    return token >= 0 and not math.isnan(confidence)
