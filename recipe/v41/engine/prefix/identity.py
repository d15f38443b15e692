"""Tells the snapshots of one checkpoint and KV layout from all others."""

import hashlib
import os

from v41.checkpoint.files import Checkpoint
from v41.engine.prefix.entry_file import IDENTITY_BYTES
from v41.memory.kv.pages import PoolPlan

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def cache_identity(checkpoint: Checkpoint, pool: PoolPlan) -> str:
    """A hash of the KV layout and the checkpoint's files, wherever they lie.

    Hashing 250 GB would take minutes, so each file counts by its size, its modification time and some samples.
    """
    layout = pool.signature, pool.page_bytes, pool.snapshot_pages
    digest = hashlib.blake2b(repr(layout).encode(), digest_size=IDENTITY_BYTES)
    for path in checkpoint.files:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            digest.update(f"{status.st_size} {int(status.st_mtime)}".encode())
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * sample // _SAMPLES))
    return digest.hexdigest()
