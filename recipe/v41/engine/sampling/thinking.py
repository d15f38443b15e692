"""How a thinking block ends: by its budget, and never together with the turn."""

from collections.abc import Sequence
from enum import Enum, auto

from v41.engine.sampling.options import RequiredAnswer, ThinkingBudget


class _Outside(Enum):
    BEFORE = auto()
    AFTER = auto()


class ThinkingMeter:
    """Counts the tokens of a reply's one thinking block, those in the prompt included.

    Any later start marker is only quoted. Counting from it would force an end marker into the answer, or into a file.
    """

    def __init__(self, budget: ThinkingBudget, prompt: Sequence[int]) -> None:
        self._budget = budget
        self._spent: int | _Outside = _Outside.BEFORE
        for distance, token in enumerate(reversed(prompt)):
            if token == budget.start_token:
                self._spent = distance
            elif token == budget.end_token and distance == 0:  # thinking is off
                self._spent = _Outside.AFTER
            if token in (budget.start_token, budget.end_token):
                break

    def forced_after(self, drafts: Sequence[int]) -> int | None:
        """The end marker, if the budget is used up once `drafts` have joined the reply."""
        spent = self._spent_after(drafts)
        return self._budget.end_token if isinstance(spent, int) and spent >= self._budget.tokens else None

    def record(self, tokens: Sequence[int]) -> None:
        self._spent = self._spent_after(tokens)

    def _spent_after(self, tokens: Sequence[int]) -> int | _Outside:
        spent = self._spent
        for token in tokens:
            if isinstance(spent, int):
                spent = _Outside.AFTER if token == self._budget.end_token else spent + 1
            elif spent is _Outside.BEFORE and token == self._budget.start_token:
                spent = 0
        return spent


class AnswerGuard:
    """Turns an end of the turn inside thinking into the end of thinking, and then lets the answer begin."""

    def __init__(self, markers: RequiredAnswer) -> None:
        self.markers = markers
        self._answered: int | None = None  # the answer's tokens so far; None while thinking

    def closing(self, tokens: Sequence[int]) -> list[int]:
        """A round's `tokens`, of which only the last may be the end of the turn."""
        *accepted, last = tokens
        ends_early = last == self.markers.end_of_turn and self._answered_after(accepted) is None
        return [*accepted, self.markers.end_of_thinking if ends_early else last]

    def answer_is_due_after(self, drafts: Sequence[int]) -> bool:
        return self._answered_after(drafts) == 0

    def record(self, tokens: Sequence[int]) -> None:
        self._answered = self._answered_after(tokens)

    def _answered_after(self, tokens: Sequence[int]) -> int | None:
        if self._answered is not None:
            return self._answered + len(tokens)
        end = self.markers.end_of_thinking
        return len(tokens) - 1 - tokens.index(end) if end in tokens else None
