"""The pocket model's shapes on the kernels, run on the CPU: on four cards a rank has a single head."""

import numpy as np

from tests.conformance_rule import FP16, position_errors
from tests.engine.engines import CPU, decode_logits, prompt_logits, random_tokens, reference_engine, shim_engine
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.pocket import POCKET_FOLDER
from v41.comm.group import LoopbackGroup


def test_one_rank_of_four_agrees_with_the_reference():
    pocket, group = open_checkpoint(POCKET_FOLDER), LoopbackGroup(CPU, 1, 4)
    quarter = pocket.geometry.vocab_size // 4
    tokens = [token % quarter + quarter for token in random_tokens(pocket, 46)]  # the rank embeds no others

    def run(engine):
        return np.concatenate([prompt_logits(engine, tokens[:40], 40, 30), decode_logits(engine, tokens, 40, rows=3)])

    errors = position_errors(run(shim_engine(pocket, 40, group)), run(reference_engine(pocket, group=group)))
    assert np.median(errors) <= FP16.median
