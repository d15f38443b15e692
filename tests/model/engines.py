"""Engines in the test's own process, on any backend."""

import numpy as np
import torch

from tests.shim.launcher import ShimLauncher
from v41.comm.group import LoopbackGroup
from v41.engine.engine import Engine
from v41.engine.footprint import gpu_footprint
from v41.memory.workspace import StackWorkspace
from v41.ops.cuda.backend import CudaOps
from v41.ops.reference.backend import ReferenceOps
from v41.settings.switches import Switches

CPU = torch.device("cpu")
ALONE = LoopbackGroup(CPU)
MAX_LENGTH = 2048


def reference_engine(checkpoint, chunk=MAX_LENGTH, wide=torch.float32, group=ALONE, length=MAX_LENGTH, **switches):
    ops = ReferenceOps(checkpoint.geometry, group.device, wide)
    return Engine(checkpoint, group, ops, max_model_len=length, chunk=chunk, switches=Switches(**switches))


def shim_engine(checkpoint, chunk, group=ALONE):
    """The cuda backend on the CPU, with exactly the workspace that a GPU would get. All unwritten memory is NaN."""
    size = gpu_footprint(checkpoint, group.rank, group.world_size, MAX_LENGTH, chunk)["workspace"]
    ops = CudaOps(checkpoint.geometry, ShimLauncher(), StackWorkspace(torch.full((size,), 0xFF, dtype=torch.uint8)))
    return poison_kv(Engine(checkpoint, group, ops, max_model_len=MAX_LENGTH, chunk=chunk, switches=Switches()))


def poison_kv(engine):
    kv = engine.model.kv
    for cache in [*kv.rings, *(cache for source in kv.sources.values() for cache in vars(source).values())]:
        cache.fill_(torch.nan)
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
