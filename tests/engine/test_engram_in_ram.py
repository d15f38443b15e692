"""Where the Engram table lies changes no bit, and a table in RAM is never read from the disk."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.engine.engines import PLENTY, decode_logits, prompt_logits, random_tokens
from v41.checkpoint.files import open_checkpoint
from v41.comm.group import LoopbackGroup
from v41.engine.engine import Engine
from v41.engine.plan.planner import make_plan
from v41.settings.machine import Machine
from v41.settings.switches import Switches

PROMPT, CHUNK = 12, 7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_logits_are_the_same_with_none_half_or_all_of_the_table_in_ram(synth_dir, tmp_path, device):
    checkpoint = open_checkpoint(shutil.copytree(synth_dir, tmp_path / "model"))
    table, tokens = checkpoint.engram_table, random_tokens(checkpoint, PROMPT + 3)
    machine = Machine(None if device == "cpu" else PLENTY, PLENTY)
    sizes = {"world_size": 1, "max_model_len": 256, "chunk": CHUNK, "offload": 0, "cache_bytes": 0}
    logits, reads = [], []
    for engram_bytes in (0, table.rows * table.row_bytes // 2, None):
        plan = make_plan(checkpoint, machine, switches=Switches(), engram_bytes=engram_bytes, **sizes)
        with closing(Engine.load(checkpoint, LoopbackGroup(torch.device(device)), plan, Switches())) as engine:
            if engram_bytes is None:
                os.truncate(table.path, 0)  # any read would now fail
            engine.warm_up()
            rows = prompt_logits(engine, tokens[:PROMPT], CHUNK), decode_logits(engine, tokens, PROMPT, rows=3)
            logits.append(np.concatenate(rows))
            reads.append(engine.counters()["engram_reads"])
    assert np.isfinite(logits[0]).all()
    assert logits[0].tobytes() == logits[1].tobytes() == logits[2].tobytes()
    assert reads[1] == pytest.approx(reads[0] / 2, rel=0.25)
    assert reads[0] > reads[2] == 0
