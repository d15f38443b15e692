"""Where each expert lies. `placement.h` describes the methods; this class needs neither weights nor a GPU."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from v41.memory.experts.native import Handle, call
from v41.memory.experts.slots import StorePlan

NOWHERE = -1

# The most background copies during one round. Loads share the PCIe uplink with the round's own misses; write-backs use
# its other direction.
BACKGROUND_LOADS = 4
BACKGROUND_WRITE_BACKS = 12

MOVE = np.dtype(
    [("gpu", "i8"), ("other", "i8"), ("bytes", "i8"), ("kind", "i4"), ("expert", "i4"), ("evicted", "i4")], align=True
)
"""The layout of `Move` in lane_protocol.h."""

_COUNTERS = ("hits", "misses", "write_backs", "swaps", "admissions", "loaded_bytes", "written_bytes")


class MoveKind(IntEnum):
    LOAD = 0
    SWAP = 1
    WRITE_BACK = 2
    RELOCATE = 3


class Placement:
    """The native placement. `gpu_offsets`, `host_offsets` and `scores` are live views of it, [layers, experts]."""

    def __init__(self, plan: StorePlan, profile: np.ndarray | None = None) -> None:
        shape = self._shape = len(plan.expert_bytes), plan.experts
        layer_size_classes = np.empty(shape[0], dtype=np.int64)
        for index, size_class in enumerate(plan.size_classes):
            layer_size_classes[list(size_class.layers)] = index
        self.handle = Handle(
            "placement",
            *shape,
            plan.round_experts,
            layer_size_classes,
            len(plan.size_classes),
            np.array([size_class.slot_bytes for size_class in plan.size_classes], dtype=np.int64),
            len(plan.gpu_layout),
            plan.gpu_layout,
            len(plan.host_layout),
            plan.host_layout,
            None if profile is None else np.ascontiguousarray(profile, dtype=np.float32).reshape(shape),
        )
        self.gpu_offsets = self.handle.view("gpu_offsets", np.int64, *shape)
        self.host_offsets = self.handle.view("host_offsets", np.int64, *shape)
        self.scores = self.handle.view("scores", np.float32, *shape)
        self._counters = self.handle.view("counters", np.int64, len(_COUNTERS))
        self._moves = np.empty(shape[0] * shape[1], dtype=MOVE)

    def counters(self) -> dict[str, int]:
        return dict(zip(_COUNTERS, self._counters.tolist(), strict=True))

    def route(self, layer: int, picks: ArrayLike) -> np.ndarray:
        return self._moves_of("placement_route", *self._checked(layer, picks))

    def end_prompt(self, layer: int, picks: ArrayLike) -> None:
        call("placement_end_prompt", self.handle, *self._checked(layer, picks))

    def start_background(self, loads: int = BACKGROUND_LOADS, write_backs: int = BACKGROUND_WRITE_BACKS) -> np.ndarray:
        return self._moves_of("placement_start_background", loads, write_backs)

    def start_loads(self) -> np.ndarray:
        return self._moves_of("placement_start_loads", BACKGROUND_LOADS)

    def finish_background(self) -> None:
        call("placement_finish_background", self.handle)

    def lend(self, offset: int, idle_layer: int) -> np.ndarray:
        return self._moves_of("placement_lend", offset, idle_layer)

    def give_back(self) -> None:
        call("placement_give_back", self.handle)

    def reseed(self, profile: np.ndarray) -> None:
        call("placement_reseed", self.handle, np.ascontiguousarray(profile, dtype=np.float32).reshape(self._shape))

    def _moves_of(self, function: str, *arguments: object) -> np.ndarray:
        return self._moves[: call(function, self.handle, *arguments, self._moves)].copy()

    def _checked(self, layer: int, picks: ArrayLike) -> tuple[int, np.ndarray, int]:
        flat = np.ascontiguousarray(picks, dtype=np.int32).ravel()
        layers, experts = self._shape
        if not 0 <= layer < layers or flat.view(np.uint32).max(initial=0) >= experts:
            raise ValueError(f"picks must be of layers below {layers} and experts below {experts}")
        return layer, flat, len(flat)
