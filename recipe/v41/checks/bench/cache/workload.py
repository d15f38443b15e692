"""A synthetic trace of one user's day: conversations of a few turns, each on another subject than the last."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.checks.bench.cache.routing import RoutingSource
from v41.memory.experts.store import PROMPT_TAIL_TOKENS
from v41.memory.experts.trace import Prompt, Round, Trace
from v41.ops.operands import SEQUENCE_ROWS

SUBJECTS = 8
TURNS = 1, 3
FIRST_PROMPT_TOKENS = 64, 16_384
LATER_PROMPT_TOKENS = 16, 2_048
REPLY_ROUNDS = 30, 300


def synthetic_trace(geometry: Geometry, rounds: int, seed: int) -> Trace:
    """A trace of `rounds` rounds. Every row is a new token, as if all drafts were accepted."""
    shape = geometry.layers, geometry.experts, geometry.experts_per_token
    events: list[Round | Prompt] = []
    for prompt, reply in _turns(RoutingSource(*shape, seed), np.random.default_rng([seed, *shape])):
        events += [prompt, *islice(reply, rounds)]
        rounds -= len(reply)
        if rounds <= 0:
            break
    return Trace(*shape, events)


def _turns(source: RoutingSource, random: np.random.Generator) -> Iterator[tuple[Prompt, list[Round]]]:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    subject = 0
    while True:
        subject = (subject + int(random.integers(1, SUBJECTS))) % SUBJECTS
        later_turns = int(random.integers(*TURNS, endpoint=True)) - 1
        prompts = [log_uniform(*FIRST_PROMPT_TOKENS), *(log_uniform(*LATER_PROMPT_TOKENS) for _ in range(later_turns))]
        # Only a prompt's tail reaches the cache, so the rest is never drawn.
        lengths = [
            n
            for tokens in prompts
            for n in (min(tokens, PROMPT_TAIL_TOKENS), SEQUENCE_ROWS * log_uniform(*REPLY_ROUNDS))
        ]
        parts = np.split(source.conversation(subject, sum(lengths)), np.cumsum(lengths)[:-1], axis=1)
        for tokens, tail, reply in zip(prompts, parts[::2], parts[1::2], strict=True):
            rounds = np.split(reply, reply.shape[1] // SEQUENCE_ROWS, axis=1)
            yield Prompt(tokens, list(tail)), [Round(picks) for picks in rounds]
