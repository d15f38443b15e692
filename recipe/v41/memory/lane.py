"""The lane, and the model stream's two ways of talking to it. `lane_protocol.h` states the protocol."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from v41.errors import FaultError
from v41.memory.host_buffer import HostBuffer
from v41.memory.native import Handle, call
from v41.memory.placement import NOWHERE, Placement
from v41.ops.toolchain.launcher import Launcher

PATIENCE_SECONDS = 10.0

_GPU_SPIN_NANOSECONDS = 20_000_000  # a GPU's next request is microseconds away; a CPU needs the core itself
_FETCH_BLOCKS = 40
_FAILURES = {
    1: "did not answer a miss in time",
    2: "did not get through a round's requests in time",
    3: "got a request that it could not serve",
}


class Lane:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._layers = len(placement.gpu_offsets)
        self.patience_nanoseconds = int(PATIENCE_SECONDS * 1e9)
        self.mailbox = HostBuffer(call("mailbox_bytes", self._layers), device)
        spin = _GPU_SPIN_NANOSECONDS if device.type == "cuda" else 0
        self._handle = Handle("lane", placement.handle, self.mailbox.address, spin, needs=(placement, self.mailbox))
        self._counters = self._handle.view("counters", np.int64, 2)

    def start_round(self) -> None:
        call("lane_start_round", self._handle)

    def finish_round(self) -> None:
        """Call once the stream has run the round. After one failure, every round fails."""
        if failure := call("lane_finish_round", self._handle, self.patience_nanoseconds):
            raise FaultError(f"the expert lane {_FAILURES[failure]}, so this step's results were discarded")

    def last_picks(self, count: int) -> np.ndarray:
        """[layers, count]."""
        picks = np.empty((self._layers, count), dtype=np.int32)
        call("mailbox_picks", self.mailbox.address, self._layers, count, picks)
        return picks

    def counters(self) -> dict[str, float]:
        replies, nanoseconds = self._counters.tolist()
        return {"lane_replies": replies, "lane_seconds": nanoseconds / 1e9}

    def stop(self) -> None:
        call("lane_stop", self._handle)


class LaneClient(ABC):
    """The stream's side. `table` [layers, experts] is its own record of each expert's slot."""

    def __init__(self, lane: Lane, arena: Tensor, host_arena: HostBuffer, table: Tensor) -> None:
        self._lane = lane
        self._arena = arena
        self._host_arena = host_arena
        self._table = table
        self._experts = table.shape[1]
        self._arrived = torch.empty_like(table[0])

    @abstractmethod
    def publish(self, layer: int, picks: Tensor) -> None: ...

    @abstractmethod
    def fetch(self, layer: int) -> Tensor:
        """Brings in the published picks that were not resident. Returns a slot table of those alone."""


class KernelClient(LaneClient):
    def __init__(self, lane: Lane, arena: Tensor, host_arena: HostBuffer, table: Tensor, launcher: Launcher) -> None:
        super().__init__(lane, arena, host_arena, table)
        self._launcher = launcher
        self._shared_arguments: dict[str, Tensor | int] = {
            "experts": self._experts,
            "mailbox": lane.mailbox.address,
            "table": table,
            "rounds": torch.zeros(len(table), dtype=torch.int32, device=table.device),
            "missed": torch.zeros(1, dtype=torch.int32, device=table.device),
            "arrived": self._arrived,
        }

    def publish(self, layer: int, picks: Tensor) -> None:
        self._launcher.launch(
            "publish_picks", (1,), picks=picks, count=_checked_count(picks), layer=layer, **self._shared_arguments
        )

    def fetch(self, layer: int) -> Tensor:
        self._launcher.launch(
            "fetch_experts",
            (_FETCH_BLOCKS,),
            layer=layer,
            patience_nanoseconds=self._lane.patience_nanoseconds,
            arena=self._arena,
            host_arena=self._host_arena.address,
            **self._shared_arguments,
        )
        return self._arrived


class CpuClient(LaneClient):
    _missed = False

    def publish(self, layer: int, picks: Tensor) -> None:
        mailbox, table = self._lane.mailbox.address, self._table.numpy()
        flat = np.ascontiguousarray(picks.numpy(), dtype=np.int32)
        self._missed = call("publish_picks", mailbox, layer, self._experts, flat, _checked_count(picks), table)

    def fetch(self, layer: int) -> Tensor:
        self._arrived.fill_(NOWHERE)
        if self._missed:
            call(
                "fetch_experts",
                self._lane.mailbox.address,
                layer,
                self._experts,
                self._lane.patience_nanoseconds,
                self._arena.numpy(),
                self._host_arena.address,
                self._table.numpy(),
                self._arrived.numpy(),
            )
        return self._arrived


def _checked_count(picks: Tensor) -> int:
    if picks.numel() > call("max_picks"):
        raise ValueError(f"a layer may pick {call('max_picks')} experts in a round, not {picks.numel()}")
    return picks.numel()
