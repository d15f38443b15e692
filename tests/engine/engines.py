"""Engines in the test's own process, on any backend."""

from contextlib import nullcontext

import numpy as np
import torch

from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.reader import RankReader
from v41.comm.group import LoopbackGroup
from v41.engine.engine import Engine
from v41.engine.plan.planner import make_plan
from v41.model.drafter_loading import DrafterSource
from v41.ops.cuda.backend import CudaOps
from v41.ops.reference.backend import ReferenceOps
from v41.ops.workspace import StackWorkspace
from v41.settings.machine import Machine
from v41.settings.switches import Switches

CPU = torch.device("cpu")
ALONE = LoopbackGroup(CPU)
MAX_LENGTH = 2048
PLENTY = 1 << 50


def plan_for(checkpoint, group, kernels, chunk, length, offload, switches, drafter=None, slots=1, vision=None):
    machine = Machine(PLENTY if kernels else None, PLENTY)
    return make_plan(
        checkpoint,
        machine,
        world_size=group.world_size,
        max_model_len=length,
        chunk=chunk,
        offload=offload,
        switches=switches,
        drafter=drafter,
        sequences=slots,
        vision=vision,
    )


def engine_on(ops, checkpoint, group, chunk, length, offload, switches, drafter=None, pool=None, slots=1):
    plan = plan_for(checkpoint, group, isinstance(ops, CudaOps), chunk, length, offload, switches, drafter, slots)
    return engine_for(plan, ops, checkpoint, group, switches, drafter, pool)


def engine_for(plan, ops, checkpoint, group, switches, drafter=None, pool=None, progress=None, tower=None):
    part = group.rank, group.world_size, switches.down_rows
    with (
        RankReader(checkpoint, *part) as reader,
        DrafterReader(drafter, *part) if drafter else nullcontext() as weights,
    ):
        draft = drafter and DrafterSource(drafter.geometry, weights)
        return Engine(
            checkpoint, reader, group, ops, plan, switches, pool=pool, drafter=draft, tower=tower, progress=progress
        )


def reference_engine(
    checkpoint,
    chunk=MAX_LENGTH,
    accum_dtype=torch.float32,
    group=ALONE,
    length=MAX_LENGTH,
    offload=0,
    drafter=None,
    slots=1,
    **switches,
):
    ops = ReferenceOps(checkpoint.geometry, group.device, accum_dtype)
    return engine_on(ops, checkpoint, group, chunk, length, offload, Switches(**switches), drafter, slots=slots)


def shim_engine(checkpoint, chunk, group=ALONE, offload=0, drafter=None, slots=1, **switches):
    """The cuda backend on the CPU, with exactly the memory that a GPU would get. Unwritten rows are NaN."""
    ops = CudaOps(checkpoint.geometry, ShimLauncher(), StackWorkspace(), Switches(**switches))
    engine = engine_on(ops, checkpoint, group, chunk, MAX_LENGTH, offload, Switches(**switches), drafter, slots=slots)
    engine.experts.decode_memory.fill_(0xFF)
    return poison_kv(engine)


def poison_kv(engine):
    kv = engine.model.kv
    for cache in [kv.windows.rings, *(source.waiting for source in kv.global_rows.sources.values())]:
        cache.fill_(torch.nan)
    older = [source.older.rows for source in kv.global_rows.sources.values() if source.older is not None]
    for rows in [kv.global_rows.arena, *older]:
        rows.fill_(0xFF)  # NaN as FP16 and as a packed row's scale
    return engine


def random_tokens(checkpoint, count, seed=0):
    return np.random.default_rng(seed).integers(checkpoint.geometry.vocab_size, size=count).tolist()


def prompt_logits(engine, tokens, chunk, logits_from=0):
    """Prefills `tokens`; the logits from position `logits_from` on."""
    tiles = []
    for start in range(0, len(tokens), chunk):
        hidden = engine.prefill(tokens, start, min(start + chunk, len(tokens)), logits_from)
        tiles += [engine.logits(tile).cpu().numpy().copy() for tile in hidden.split(engine.logit_rows) if len(tile)]
    return np.concatenate(tiles)


def decode_logits(engine, tokens, start, rows=1):
    """Decodes `tokens` from `start` on, `rows` at a time."""
    steps = range(start, len(tokens), rows)
    return np.concatenate([engine.decode(tokens[: first + rows], first).cpu().numpy().copy() for first in steps])


def golden_run(engine, golden, chunk, rows=1):
    """The prompt's logits, and those along the golden continuation after a prefill with the skip."""
    prompt, greedy = golden["tokens"].tolist(), golden["greedy"].tolist()
    whole = prompt_logits(engine, prompt, chunk, logits_from=len(prompt) - len(golden["logits"]))
    first = prompt_logits(engine, prompt, chunk, logits_from=len(prompt) - 1)
    return whole, np.concatenate([first, decode_logits(engine, prompt + greedy[:-1], len(prompt), rows)])
