"""All that the harnesses need from the device under test, so that CI can stand the CPU shim in for a GPU."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch

from v41.checkpoint.geometry import Geometry
from v41.ops.cuda.tiling import Tiling
from v41.ops.interface import Ops
from v41.ops.toolchain.launcher import Launcher
from v41.ops.workspace import Workspace

Result = TypeVar("Result")


class Rig(ABC):
    device: torch.device
    card: str
    code: str  # what form the kernels run in
    cache_bytes: int  # of the last-level cache
    launched: Counter[str]  # by kernel
    launcher: Launcher
    tiling = Tiling()  # of the backends that `ops` makes

    @abstractmethod
    def ops(self, geometry: Geometry, workspace: Workspace) -> Ops:
        """The backend under test."""

    @abstractmethod
    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """Records `run`. Each call of what is returned replays it on what its operands hold by then."""

    @abstractmethod
    def seconds(self, replay: Callable[[], object], samples: int) -> list[float]: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def still_works(self) -> bool:
        """Whether the device still works. After some faults, such as a stray read, a GPU refuses all further work."""
