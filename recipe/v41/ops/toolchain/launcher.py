"""Launching a kernel by name: the checks that are the same on a GPU, on the test shim and in a dry run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from operator import index

import torch

from v41.ops.toolchain.arguments import Argument, ArgumentBlock
from v41.ops.toolchain.recording import record_launch
from v41.ops.toolchain.sources import Kernel, kernel_table

Grid = tuple[int, int, int]

MAX_GRID_X = 2**31 - 1
MAX_GRID_YZ = 65535


class Launcher(ABC):
    """Runs `kernels` (by default all of v41k) on `device`. It reuses argument storage, so one thread at a time."""

    card = "no card"
    multiprocessors = 80  # a V100's, where there is no card to ask
    limited_to: int | None = None  # `multiprocessors`, if those are not all of the card's

    def __init__(self, device: torch.device, kernels: Mapping[str, Kernel] | None = None) -> None:
        self.device = device
        self.kernels = kernel_table() if kernels is None else kernels
        self.launched: Counter[str] = Counter()
        self._blocks = {name: ArgumentBlock(kernel, device) for name, kernel in self.kernels.items()}

    def launch(self, name: str, grid: tuple[int, ...], /, **arguments: Argument) -> None:
        """Runs `name` on a grid of one to three dimensions. An empty grid is checked, but neither run nor counted."""
        block = self._block(name)
        full_grid = _full_grid(name, grid)
        block.fill(arguments)
        if 0 not in full_grid:
            self._start(block, full_grid)
            record_launch(block, partial(self._start, block, full_grid))

    def constant(self, kernel_name: str, constant_name: str) -> int:
        """A top-level `constexpr int` of the kernel's file or of its headers."""
        try:
            return self.kernels[kernel_name].constants[constant_name]
        except KeyError:
            known = sorted(self._block(kernel_name).kernel.constants)
            raise ValueError(
                f"kernel {kernel_name} has no `constexpr int {constant_name} = <literal>;`; it has {known}"
            ) from None

    @abstractmethod
    def _run(self, kernel: Kernel, grid: Grid, arguments: int) -> None:
        """Starts the kernel. `arguments` is the address of a `void*` array, valid until this returns."""

    def _start(self, block: ArgumentBlock, grid: Grid) -> None:
        self._run(block.kernel, grid, block.address)
        self.launched[block.kernel.name] += 1

    def _block(self, name: str) -> ArgumentBlock:
        if name not in self._blocks:
            raise ValueError(f"no kernel is named {name}; the nearest are {get_close_matches(name, self._blocks)}")
        return self._blocks[name]


class DryLauncher(Launcher):
    """Checks launches on meta tensors and runs nothing, so that a pass can be walked to size its workspace."""

    def __init__(self, kernels: Mapping[str, Kernel] | None = None) -> None:
        super().__init__(torch.device("meta"), kernels)

    def _run(self, kernel: Kernel, grid: Grid, arguments: int) -> None:
        pass


def _full_grid(name: str, grid: tuple[int, ...]) -> Grid:
    if 1 <= len(grid) <= 3:
        x, y, z = map(index, (*grid, 1, 1)[:3])
        if 0 <= x <= MAX_GRID_X and 0 <= y <= MAX_GRID_YZ and 0 <= z <= MAX_GRID_YZ:
            return x, y, z
    raise ValueError(
        f"kernel {name}: the grid is {grid}; it takes one to three sizes from 0 up to "
        f"({MAX_GRID_X}, {MAX_GRID_YZ}, {MAX_GRID_YZ})"
    )
