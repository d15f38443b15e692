"""The host pool: equal pages in memory that all of a server's processes share. docs/memory.md explains the design.

A page holds every source's global rows for PAGE_TOKENS consecutive positions, or a piece of a snapshot.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from v41.memory.host_buffer import open_shared
from v41.ops.operands import PAGE_TOKENS

__all__ = ["PAGE_TOKENS", "PoolPlan", "Resume", "map_pool", "pages_for"]


@dataclass(frozen=True)
class PoolPlan:
    page_bytes: int
    pages: int  # 0 where all KV stays on the GPU and none is kept
    sequence_pages: int  # for the longest sequence
    snapshot_pages: int  # for one snapshot
    signature: str  # equal only for pools whose pages are laid out alike

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes


@dataclass(frozen=True)
class Resume:
    """Where a request begins. The default is a cold start."""

    start: int = 0  # the first position to compute
    rows: int = 0  # the global rows of the positions below this are in the pages already
    snapshot: tuple[int, ...] = ()  # pages of the snapshot at `start`; without one, the windows are replayed
    resident: int = 0  # the slot's last request had the same global rows below this position, so they are on the card


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_TOKENS)


def map_pool(path: Path, plan: PoolPlan) -> Tensor:
    """Maps the shared pool as uint8 [pages, page bytes]."""
    return torch.frombuffer(open_shared(path, plan.nbytes), dtype=torch.uint8).view(plan.pages, plan.page_bytes)
