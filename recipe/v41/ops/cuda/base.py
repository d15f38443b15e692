"""What all the kernel wrappers share."""

import copy
from typing import Self

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.ops.codebooks import CODEBOOK_TYPES, codebook
from v41.ops.cuda.tiling import Tiling
from v41.ops.interface import Ops
from v41.ops.matrix import Matrix
from v41.ops.operands import Rounding, packed_bytes
from v41.ops.toolchain.launcher import Launcher
from v41.ops.workspace import Workspace
from v41.settings.switches import Switches

VECTOR_BYTES = 16
ARRIVAL_COUNTERS = 4096
_DEFAULTS = Switches()


class KernelOps(Ops):
    accum_dtype = torch.float32
    activation_dtype = torch.float16

    def __init__(
        self,
        geometry: Geometry,
        launcher: Launcher,
        workspace: Workspace,
        switches: Switches = _DEFAULTS,
        tiling: Tiling | None = None,
    ) -> None:
        self.geometry = geometry
        self.launcher = launcher
        self.workspace = workspace
        self._tiling = tiling or Tiling()
        self._activation_blocks = switches.act_programs
        self.uses_cublas = switches.cublas and launcher.device.type != "cpu"  # the tests' shim has only our kernels
        self._codebooks = device_codebooks(launcher.device)
        # Counters for last_block.cuh. Every launch leaves them at zero, so all on the model's stream share them.
        self._arrivals = torch.zeros(ARRIVAL_COUNTERS, dtype=torch.int32, device=launcher.device)

    def with_tiling(self, tiling: Tiling) -> Self:
        other = copy.copy(self)
        other._tiling = tiling
        return other

    def _floats(self, *shape: int) -> Tensor:
        return self.workspace.take(shape, torch.float32)

    def _halves(self, *shape: int) -> Tensor:
        return self.workspace.take(shape, self.activation_dtype)

    def _integers(self, *shape: int) -> Tensor:
        return self.workspace.take(shape, torch.int32)

    def _counters(self, count: int) -> Tensor:
        return contiguous(self._arrivals[:count], count)

    def _blocks(self, count: int, kernel: str, tile: str = "THREADS") -> int:
        """How many of the kernel's tiles cover `count`."""
        return -(-count // self.launcher.constant(kernel, tile))


def contiguous(tensor: Tensor, *shape: int) -> Tensor:
    """Returns `tensor`, after checking that it is contiguous and has `shape`. The launcher checks dtype and device."""
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous {shape}; got {tuple(tensor.shape)} with strides {tensor.stride()}")
    return tensor


def vectors(tensor: Tensor, *shape: int) -> Tensor:
    """Like `contiguous`, but also checks the alignment for 16-byte accesses."""
    if tensor.data_ptr() % VECTOR_BYTES:
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} is not aligned to {VECTOR_BYTES} bytes")
    return contiguous(tensor, *shape)


def bytes_of(matrix: Matrix | None) -> Tensor | None:
    """The matrix's checked bytes as a kernel's argument. A missing matrix is a null pointer."""
    return None if matrix is None else vectors(matrix.data, matrix.layout.nbytes)


def cache_rows(cache: Tensor, width: int) -> Tensor:
    """Checks and returns `cache` [slots, capacity, width], whose slots may lie any distance apart."""
    vectors(cache[0], cache.shape[1], width)
    return cache


def either_cache(cache: Tensor, width: int, rounding: Rounding) -> tuple[Tensor, bool, int]:
    """Checks an FP16 or packed cache. Returns it, whether it is packed, and the bytes from one slot to the next."""
    is_packed = cache.dtype == torch.uint8 and rounding in (Rounding.LATENT, Rounding.INDEX)
    if not is_packed and cache.dtype != torch.float16:
        raise TypeError(f"a cache of {rounding.name} rows cannot be {cache.dtype}")
    checked = cache_rows(cache, packed_bytes(width, rounding) if is_packed else width)
    return checked, is_packed, cache.stride(0) * cache.itemsize


def device_codebooks(device: torch.device) -> dict[Type, Tensor]:
    return {weight_type: _words(weight_type).to(device) for weight_type in CODEBOOK_TYPES}


def _words(weight_type: Type) -> Tensor:
    entries = codebook(weight_type)
    if weight_type in (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S):  # 3 levels
        levels = np.searchsorted(np.unique(entries), entries).astype(np.uint8)
        entries = (levels[:, 0::2] | levels[:, 1::2] << 4).view(np.int8)
    return torch.from_numpy(np.ascontiguousarray(entries).reshape(-1).view(np.uint32))
