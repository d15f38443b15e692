"""The published GGUF drafter without its file: enough to plan its memory."""

from functools import cache
from pathlib import Path

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.synth.drafter import RELEASE_DRAFTER, RandomDrafter, drafter_for
from v41.checkpoint.synth.geometries import RELEASE

_NO_FILE = Path("dspark-DeepSeek-V4.1-Flash-1017-Q8_0")


@cache
def release_drafter(model: Geometry = RELEASE) -> DrafterFiles:
    """The released drafter's names, types and shapes, scaled to `model`. It has no bytes to read."""
    geometry = RELEASE_DRAFTER if model == RELEASE else drafter_for(model)
    tensors = {
        tensor.name: TensorInfo(tensor.name, tensor.type, tensor.shape, _NO_FILE, offset=0, nbytes=tensor.nbytes)
        for tensor in RandomDrafter(geometry, seed=0).tensors()
    }
    return DrafterFiles(_NO_FILE, geometry, tensors, files=())
