"""Tells the stored conversations that a server may reuse from all others."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from v41.engine.prefix.entry_file import IDENTITY_BYTES
from v41.memory.kv.pages import PoolPlan

RESULTS_VERSION = 1
"""Raise it in a release that corrects a wrong result. What earlier releases stored is then kept, but not reused."""

SUSPECT_SWITCHES = (
    "cublas",
    "cuda_graphs",
    "decoder_skip",
    "lend_workspace",
    "packed_kv",
    "peer_comm",
    "shard_tokens",
    "stage_ring",
)
"""Those that HANDOFF.md has a user turn off to find a fault. Such a run must not resume from the faulty one."""

_UNRECORDED_RESULTS_VERSION = 1
_UNRECORDED_SAMPLES, _UNRECORDED_SAMPLE_BYTES = 64, 4096


class Maker(BaseModel):
    """Whatever computed a stored conversation. Only a server with the same `identity` reuses it."""

    model_config = ConfigDict(frozen=True)

    name: str  # of the model's first file. It is for people, and no part of the identity
    model: str  # the checkpoint's fingerprint
    drafter: str | None
    kv_layout: str
    device: Literal["cpu", "cuda"]
    tp: int
    offloads: bool
    turned_off: tuple[str, ...]  # sorted. Only these count, so that a new switch orphans no conversation
    results_version: int
    damage: tuple[str, ...] = ()  # the wrong hashes that its files had been found with when it started

    @property
    def identity(self) -> str:
        parts = self.model, self.drafter, self.kv_layout, self.device, self.tp, self.offloads, self.turned_off
        text = repr((*parts, self.results_version, *self.damage))
        return hashlib.blake2b(text.encode(), digest_size=IDENTITY_BYTES).hexdigest()

    def __str__(self) -> str:
        parts = [f"{self.name} on {self.device} at TP {self.tp}"]
        parts += ["no drafter"] * (self.drafter is None) + ["no offload"] * (not self.offloads)
        parts += [f"{name} off" for name in self.turned_off]
        parts += ["after damage was found"] * bool(self.damage)
        parts += ["retired by a later release"] * (self.results_version < RESULTS_VERSION)
        return ", ".join(parts)


def unrecorded_identity(files: Sequence[Path], pool: PoolPlan) -> str | None:
    """The identity that the first release, which recorded no maker, gave these files. None once its state is retired.

    It goes by each file's size, time and a few samples, and by the KV layout.
    """
    if RESULTS_VERSION != _UNRECORDED_RESULTS_VERSION:
        return None
    layout = pool.signature, pool.page_bytes, pool.snapshot_pages
    digest = hashlib.blake2b(repr(layout).encode(), digest_size=IDENTITY_BYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            digest.update(f"{status.st_size} {int(status.st_mtime)}".encode())
            for sample in range(_UNRECORDED_SAMPLES):
                offset = status.st_size * sample // _UNRECORDED_SAMPLES
                digest.update(os.pread(file.fileno(), _UNRECORDED_SAMPLE_BYTES, offset))
    return digest.hexdigest()
