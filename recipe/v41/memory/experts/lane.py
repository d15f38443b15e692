"""The lane, a host thread that serves expert misses in a round, and its GPU client. See `lane_protocol.h`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from v41.errors import FaultError
from v41.memory.experts.native import Handle, call
from v41.memory.experts.placement import BACKGROUND_WRITE_BACKS, MOVE, Placement
from v41.memory.host_buffer import HostBuffer
from v41.ops.operands import Fetcher
from v41.ops.toolchain.launcher import Launcher

TIMEOUT_SECONDS = 10.0

# How long the lane polls eagerly. A GPU's next request is microseconds away; a CPU model needs the core itself.
_GPU_EAGER_NANOSECONDS = 20_000_000
_NAP_NANOSECONDS = 20_000  # between polls, if waits do not spin. Linux adds up to 50 microseconds
_FAILURES = {
    1: "did not answer a miss in time",
    2: "did not get through a round's requests in time",
    3: "got a request that it could not serve",
}


class Lane:
    def __init__(self, placement: Placement, device: torch.device, spin_waits: bool) -> None:
        self._layers = len(placement.gpu_offsets)
        self.timeout_nanoseconds = int(TIMEOUT_SECONDS * 1e9)
        self.mailbox = HostBuffer(call("mailbox_bytes", self._layers), device)
        polling = _GPU_EAGER_NANOSECONDS if device.type == "cuda" else 0, 0 if spin_waits else _NAP_NANOSECONDS
        self._handle = Handle("lane", placement.handle, self.mailbox.address, *polling, needs=(placement, self.mailbox))
        self._counters = self._handle.view("counters", np.int64, 4)
        self._failure = 0
        self._write_backs = np.empty(BACKGROUND_WRITE_BACKS, dtype=MOVE)

    def start_round(self) -> None:
        call("lane_start_round", self._handle, len(self._write_backs))

    def take_write_backs(self) -> np.ndarray:
        """The moves that the thread planned as the round began. They last until the next call."""
        count = call("lane_take_write_backs", self._handle, self.timeout_nanoseconds, self._write_backs)
        return self._write_backs[:count]

    def finish_round(self) -> None:
        """Ends a round that the stream has run, and raises if the lane failed. A failure is permanent."""
        self._failure = call("lane_finish_round", self._handle, self.timeout_nanoseconds)
        self.check()

    def check(self) -> None:
        if self._failure:
            raise FaultError(f"the expert lane {_FAILURES[self._failure]}, so this step's results were discarded")

    def last_picks(self, count: int) -> np.ndarray:
        """The experts that each layer picked in the last round, [layers, count]."""
        picks = np.empty((self._layers, count), dtype=np.int32)
        call("mailbox_picks", self.mailbox.address, self._layers, count, picks)
        return picks

    def counters(self) -> dict[str, float]:
        replies, answering, waiting, copying = self._counters.tolist()
        return {
            "lane_replies": replies,
            "lane_seconds": answering / 1e9,
            "lane_wait_seconds": waiting / 1e9,
            "lane_copy_seconds": copying / 1e9,
        }

    def stop(self) -> None:
        call("lane_stop", self._handle)


class LaneClient:
    """The model's side of the lane protocol. It runs as kernels, or on the CPU if there is no `launcher`.

    `table` [layers, experts] is its own record of each expert's slot.
    """

    def __init__(
        self, lane: Lane, arena: Tensor, host_arena: HostBuffer, table: Tensor, launcher: Launcher | None
    ) -> None:
        self._lane = lane
        self._arena = arena
        self._host_arena = host_arena
        self._table = table
        self._launcher = launcher
        self._block_counts = torch.zeros(2, dtype=torch.int32, device=table.device)

    def fetcher(self, layer: int) -> Fetcher:
        return Fetcher(partial(self._fetch, layer), self._kernel_arguments(layer))

    def _fetch(self, layer: int, picks: Tensor) -> None:
        picks, count, experts = picks.contiguous(), _checked_count(picks), self._table.shape[1]
        if self._launcher is not None:
            grid = (self._launcher.constant("fetch_experts", "FETCH_BLOCKS"),)
            self._launcher.launch(
                "fetch_experts", grid, picks=picks, count=count, expert_count=experts, **self._kernel_arguments(layer)
            )
        else:
            call(
                "fetch_experts",
                self._lane.mailbox.address,
                layer,
                experts,
                picks.int().numpy(),
                count,
                self._lane.timeout_nanoseconds,
                self._arena.numpy(),
                self._host_arena.address,
                self._table.numpy(),
            )

    def _kernel_arguments(self, layer: int) -> dict[str, Tensor | int]:
        return {
            "layer": layer,
            "mailbox": self._lane.mailbox.address,
            "timeout_nanoseconds": self._lane.timeout_nanoseconds,
            "arena": self._arena,
            "host_arena": self._host_arena.address,
            "table": self._table,
            "block_counts": self._block_counts,
        }


def _checked_count(picks: Tensor) -> int:
    if picks.numel() > call("max_picks"):
        raise ValueError(f"a layer may pick {call('max_picks')} experts in a round, not {picks.numel()}")
    return picks.numel()
