"""Playback with real streams, cuBLAS and NCCL changes no bit. The ranks may share a card."""

from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.comm.as_hosts import pose_as_a_host
from tests.engine.engines import decode_logits, engine_on, poison_kv, random_tokens
from tests.model.test_playback import GEOMETRY
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import write_checkpoint
from v41.comm.group import LoopbackGroup
from v41.comm.spawn import run_ranks
from v41.engine.backend import choose_ops
from v41.settings.switches import Switches

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
TURNS = (300, 1, 5, 63, 511, 1100, 2047, 64)


def logits_after_each_turn(engine, tokens):
    poison_kv(engine)
    found, start = [], 0
    for count in TURNS:
        stop = start + count
        engine.prefill(tokens[:stop], start, stop, stop)
        found.append(decode_logits(engine, tokens[: stop + 1], stop))
        start = stop + 1
    return np.concatenate(found)


def with_and_without_playback(folder, group):
    if group.world_size > 1:
        pose_as_a_host(group)
    checkpoint, switches = open_checkpoint(folder), Switches(peer_comm=False, kv_hot_positions=1024)
    ops, tokens = choose_ops(checkpoint.geometry, group, switches), random_tokens(checkpoint, sum(TURNS) + len(TURNS))
    with closing(engine_on(ops, checkpoint, group, max(TURNS), len(tokens), 0.2, switches)) as engine:
        played = logits_after_each_turn(engine, tokens)
        with patch.object(engine.model, "_plays_back", False):
            return played, logits_after_each_turn(engine, tokens)


@pytest.mark.parametrize("ranks", [1, 2])
def test_playback_changes_no_bit(tmp_path, ranks):
    write_checkpoint(tmp_path, GEOMETRY)
    work = partial(with_and_without_playback, tmp_path)
    results = run_ranks(ranks, DEVICE, work) if ranks > 1 else [work(LoopbackGroup(torch.device(DEVICE, 0)))]
    for played, direct in results:
        assert np.isfinite(played).all()
        assert np.array_equal(played, direct)
