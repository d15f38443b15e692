"""The limit on a thinking block's length."""

from collections.abc import Sequence

from v41.engine.sampling.options import ThinkingBudget


class ThinkingMeter:
    """Counts the tokens of the open thinking block, those in the prompt included."""

    def __init__(self, budget: ThinkingBudget, prompt: Sequence[int]) -> None:
        self._budget = budget
        self._spent: int | None = None  # None outside a block
        for distance, token in enumerate(reversed(prompt)):
            if token in (budget.start_token, budget.end_token):
                self._spent = distance if token == budget.start_token else None
                break

    @property
    def forced_token(self) -> int | None:
        """The end marker, once the budget is used up."""
        if self._spent is not None and self._spent >= self._budget.tokens:
            return self._budget.end_token
        return None

    def record(self, token: int) -> None:
        if token == self._budget.start_token:
            self._spent = 0
        elif token == self._budget.end_token:
            self._spent = None
        elif self._spent is not None:
            self._spent += 1
