"""Sharded chunks on four real ranks, whose collectives run beside the kernels. They may share a card."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from tests.comm.as_hosts import pose_as_a_host
from tests.conformance_rule import FP16, OUTLIER, position_errors
from tests.engine.engines import engine_on, poison_kv, prompt_logits, random_tokens
from v41.checkpoint.files import open_checkpoint
from v41.comm.group import LoopbackGroup
from v41.comm.spawn import run_ranks
from v41.engine.backend import choose_ops
from v41.settings.switches import Switches

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
TOKENS, OUTPUTS = 4501, 800  # three tiles, the first padded. The last layer goes unsharded


def logits_at(offloads, folder, group):
    checkpoint, switches, found = open_checkpoint(folder), Switches(peer_comm=False, shard_tokens=1024), []
    ops, tokens = choose_ops(checkpoint.geometry, group, switches), random_tokens(checkpoint, TOKENS)
    for offload in offloads:
        with closing(poison_kv(engine_on(ops, checkpoint, group, TOKENS, TOKENS, offload, switches))) as engine:
            found.append(prompt_logits(engine, tokens, TOKENS, TOKENS - OUTPUTS))
    return found


def logits_of_rank(folder, posing, group):
    if posing:
        pose_as_a_host(group)
    return logits_at((0, 0.4), folder, group)


@pytest.mark.parametrize("posing", [True, False], ids=["NCCL", "gloo, if the ranks share cards"])
def test_four_ranks_agree_with_one_and_to_the_bit_with_each_other(tiny_dir, posing):
    ranks = run_ranks(4, DEVICE, partial(logits_of_rank, tiny_dir, posing))
    (alone,) = logits_at((0,), tiny_dir, LoopbackGroup(torch.device(DEVICE, 0)))
    errors = position_errors(ranks[0][0], alone)
    print(f"median {np.median(errors):.4f}, {np.mean(errors > OUTLIER):.0%} above {OUTLIER}")
    assert all(np.array_equal(logits, ranks[0][0]) for rank in ranks for logits in rank)
    assert np.median(errors) <= FP16.median
    assert np.mean(errors > OUTLIER) <= FP16.outlier_share
