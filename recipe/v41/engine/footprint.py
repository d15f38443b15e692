"""What a rank keeps on its GPU, found by running the real passes on tensors that have shapes but no memory."""

import torch

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import share
from v41.comm.group import LoopbackGroup
from v41.engine.inputs import StepInputs
from v41.memory.kv import KvStore, Span
from v41.memory.workspace import StackWorkspace
from v41.model.loading import WeightLoader
from v41.model.step import whole_pass
from v41.model.transformer import Transformer
from v41.ops.cuda.backend import CudaOps
from v41.ops.operands import DECODE_ROWS
from v41.ops.toolchain.launcher import DryLauncher

LOGIT_ROWS = 64
"""Logits are made for this many tokens at a time: those of a whole chunk would take gigabytes."""


def gpu_footprint(checkpoint: Checkpoint, rank: int, world_size: int, max_model_len: int, chunk: int) -> dict[str, int]:
    """Bytes by item."""
    geometry, meta = checkpoint.geometry, torch.device("meta")
    loader = WeightLoader(RankReader(checkpoint, rank, world_size), geometry, meta)
    weights = loader.load()
    kv = KvStore(geometry, 1, max_model_len, meta, torch.float32)
    inputs = StepInputs(checkpoint, share(geometry.engram_columns, rank, world_size), max(chunk, DECODE_ROWS), meta)

    def peak_bytes(count: int, span: Span | None) -> int:
        workspace = StackWorkspace.for_measuring()
        ops = CudaOps(geometry, DryLauncher(), workspace)
        model = Transformer(weights, kv, ops, LoopbackGroup(meta, rank, world_size))
        hidden = model.forward(inputs.step(count, max_model_len, span, whole_pass(geometry, count), count))
        model.logits(hidden[:LOGIT_ROWS])
        return workspace.peak_bytes

    # A sum, because a chunk's skipped tail can be short enough for the decode kernels, which have scratch of their own.
    workspace_bytes = peak_bytes(chunk, Span(0, range(chunk))) + peak_bytes(DECODE_ROWS, None)
    return {
        "routed experts": loader.store.nbytes,
        "dense weights": loader.dense_bytes,
        "KV": kv.nbytes,
        "workspace": workspace_bytes,
    }
