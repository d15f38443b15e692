"""What rejected drafts do to the expert cache, on synthetic routing."""

import numpy as np

from v41.checks.bench.cache.routing import RoutingSource
from v41.memory.experts.placement import NOWHERE, Placement
from v41.memory.experts.slots import SizeClass, StorePlan
from v41.ops.operands import SEQUENCE_ROWS

LAYERS, EXPERTS, PICKS = 4, 384, 6
RESIDENT = 0.85
CONVERSATIONS, WARM_UP, ROUNDS = 8, 2, 150


def misses_of_kept_rows(subject_shift):
    """The accepted rows' misses, one to five rows a round. The other rows route as another chat, or not at all."""
    source, rng = RoutingSource(LAYERS, EXPERTS, PICKS, seed=0), np.random.default_rng(0)
    size_class = SizeClass(tuple(range(LAYERS)), 16, int(RESIDENT * LAYERS * EXPERTS), LAYERS * EXPERTS)
    placement, misses = Placement(StorePlan((16,) * LAYERS, EXPERTS, 2, (size_class,), 0, 0, 0)), 0
    for conversation in range(CONVERSATIONS):
        subjects = conversation % 4, conversation % 4 + (subject_shift or 0)
        reply, other = (source.conversation(subject, SEQUENCE_ROWS * ROUNDS) for subject in subjects)
        for kept in rng.integers(1, SEQUENCE_ROWS, ROUNDS):
            rejected = 0 if subject_shift is None else SEQUENCE_ROWS - kept
            for layer in range(LAYERS):
                absent = placement.gpu_offsets[layer, np.unique(reply[layer, :kept])] == NOWHERE
                misses += absent.sum() * (conversation >= WARM_UP)
                placement.route(layer, np.concatenate([reply[layer, :kept], other[layer, :rejected]]))
            reply, other = reply[:, kept:], other[:, rejected:]
    return misses


def test_rejected_rows_do_not_flush_the_experts_that_the_reply_needs():
    alone, same_subject, other_subject = map(misses_of_kept_rows, (None, 0, 4))
    print(f"kept rows miss {same_subject / alone:.2f} and {other_subject / alone:.2f} times as often")
    assert same_subject < alone
    assert other_subject < 1.25 * alone
