"""Eight processes against one, on a synthetic model with the release's output groups and Engram columns."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tests.conformance_rule import position_errors
from tests.engine.engines import ALONE, decode_logits, prompt_logits, random_tokens, reference_engine
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import RELEASE, TINY, write_checkpoint
from v41.comm.spawn import run_ranks

GEOMETRY = replace(TINY, output_groups=RELEASE.output_groups, output_rank=32, engram_heads=RELEASE.engram_heads)
PROMPT, CHUNK = 38, 21  # more rows than the indexer selects, in chunks that eight does not divide
SAME = 1e-12  # in FP64


def logits_of(checkpoint, group):
    tokens = random_tokens(checkpoint, PROMPT + 3)
    options = {"length": 256, "offload": 0.4, "shard_tokens": CHUNK}  # the first chunk is sharded, and the second not
    with closing(reference_engine(checkpoint, CHUNK, torch.float64, group, **options)) as engine:
        prompt = prompt_logits(engine, tokens[:PROMPT], CHUNK)
        return np.concatenate([prompt, decode_logits(engine, tokens, PROMPT, rows=3)])


def test_eight_ranks_give_the_logits_of_one(tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, GEOMETRY))
    alone = logits_of(checkpoint, ALONE)
    first, *others = run_ranks(8, "cpu", partial(logits_of, checkpoint))
    assert position_errors(first, alone).max() < SAME
    assert all(np.array_equal(other, first) for other in others)
