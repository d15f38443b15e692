"""The source of every random choice in a conversation."""

from collections.abc import Sequence
from random import Random


class Dice(Random):
    """A random generator that carries `pieces`, the texts of the tokens that passages are made of."""

    def __init__(self, seed: str, pieces: Sequence[str]) -> None:
        super().__init__(seed)
        self.pieces = pieces

    def chance(self, probability: float) -> bool:
        return self.random() < probability
