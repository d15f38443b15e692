"""The needle task: a number stated somewhere in filler text, and a question about it.

It depends on nothing but its arguments and the standard library, so that a model can be trained on the same task.
"""

import re
from dataclasses import dataclass
from random import Random

ADJECTIVES = (
    *("old", "young", "tall", "small", "quiet", "busy", "kind", "tired"),
    *("happy", "careful", "clever", "gentle", "proud", "calm", "brave", "patient"),
)
PEOPLE = (
    *("farmer", "teacher", "doctor", "driver", "baker", "sailor", "painter", "student"),
    *("writer", "singer", "pilot", "nurse", "judge", "cook", "guard", "miner"),
)
VERBS = (
    *("sees", "likes", "visits", "leaves", "passes", "cleans", "paints", "finds"),
    *("watches", "reaches", "enters", "crosses", "draws", "knows", "misses", "avoids"),
)
PLACES = (
    *("garden", "market", "bridge", "river", "station", "forest", "harbor", "village"),
    *("school", "field", "tower", "valley", "street", "island", "castle", "square"),
)
KEYS = (
    *("lion", "tiger", "bear", "wolf", "fox", "deer", "horse", "sheep", "goat", "mouse", "rabbit", "eagle"),
    *("owl", "duck", "swan", "crow", "whale", "shark", "seal", "crab", "frog", "snake", "turtle", "bee"),
)
DIGITS = 6
DECOYS = 3
BLOCK = len(PEOPLE)
"""This many sentences use every filler word once, so all blocks have the same number of tokens."""


@dataclass(frozen=True)
class NeedleTask:
    prompt: str
    key: str
    value: str
    """The number to find, which is also the ideal reply."""
    decoy_values: tuple[str, ...]

    def is_answered_by(self, reply: str) -> bool:
        numbers = set(re.findall(r"\d+", re.sub(r"(?<=\d),(?=\d{3}\b)", "", reply)))
        return self.value in numbers and numbers.isdisjoint(self.decoy_values)


def filler(rng: Random, sentences: int) -> list[str]:
    text: list[str] = []
    while len(text) < sentences:
        columns = [rng.sample(words, BLOCK) for words in (ADJECTIVES, PEOPLE, VERBS, PLACES)]
        text += ["The {} {} {} the {}.".format(*words) for words in zip(*columns, strict=True)]
    return text[:sentences]


def fact(key: str, value: str) -> str:
    return f"The secret number of the {key} is {value}."


def question(key: str) -> str:
    return f"What is the secret number of the {key}? Answer with the number only."


def needle_task(seed: int | str, sentences: int, depth: float, decoys: int = DECOYS) -> NeedleTask:
    """The fact stands at `depth`, from 0 to 1, among `sentences` of filler and the facts of `decoys` other keys."""
    rng = Random(seed)
    key, *decoy_keys = rng.sample(KEYS, 1 + decoys)
    value, *decoy_values = map(str, rng.sample(range(10 ** (DIGITS - 1), 10**DIGITS), 1 + decoys))
    text = filler(rng, sentences)
    for decoy in map(fact, decoy_keys, decoy_values):
        text.insert(rng.randint(0, len(text)), decoy)
    text.insert(round(depth * len(text)), fact(key, value))
    return NeedleTask(f"{' '.join(text)}\n\n{question(key)}", key, value, tuple(decoy_values))
