"""Opens a drafter in either form: reads its headers and checks them against the model."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from v41.checkpoint.catalog import kind_of
from v41.checkpoint.drafter.discovery import drafter_in
from v41.checkpoint.drafter.geometry import MARKOV_EMBEDDING, MARKOV_HEAD, DrafterGeometry
from v41.checkpoint.drafter.gguf_form import open_gguf
from v41.checkpoint.drafter.official_form import open_official
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES, ScaledTensor
from v41.checkpoint.formats import MXFP8, SUPPORTED_TYPES
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.vocabulary import Vocabulary
from v41.errors import InputError

_SAMPLE_BYTES = 4096
_IDENTITY_BYTES = 12
_MARKOV_STEP = 8  # the kernels read this many BF16 values at once


@dataclass(frozen=True, eq=False)
class DrafterFiles:
    path: Path  # the GGUF file, or the folder of the official shards
    geometry: DrafterGeometry
    tensors: dict[str, TensorInfo] = field(repr=False)  # under the GGUF form's names
    files: tuple[Path, ...]

    @cached_property
    def identity(self) -> str:
        """A hash that ignores the files' paths. It samples every weight, as two releases' shards have equal headers."""
        digest = hashlib.blake2b(repr(self.geometry).encode(), digest_size=_IDENTITY_BYTES)
        for name, tensor in self.tensors.items():
            digest.update(f"{name} {tensor.type.name}".encode())
            if tensor.path in self.files:
                digest.update(_sample(tensor.parts[0][0] if isinstance(tensor, ScaledTensor) else tensor))
        return digest.hexdigest()


def open_drafter(path: Path, model: Geometry, vocabulary: Vocabulary | None = None) -> DrafterFiles:
    """Opens the drafter at `path`: the GGUF file, any official shard, or a folder with either. No weight is read.

    Official shards that have no config.json get their noise token from the model's `vocabulary`.
    """
    path = _located(Path(os.path.abspath(path)))
    if path.is_dir() or path.suffix == ".safetensors":
        geometry, stored = open_official(path, model, vocabulary)
        path = path if path.is_dir() else path.parent
    else:
        geometry, stored = open_gguf(path, model)
    tensors = _checked_tensors(path, stored, geometry)
    return DrafterFiles(path, geometry, tensors, tuple(sorted(set().union(*map(_files_of, tensors.values())))))


def _located(path: Path) -> Path:
    if not os.path.exists(path):
        raise InputError(f"the drafter {path} {'is a broken link' if os.path.islink(path) else 'does not exist'}")
    found = drafter_in(path) if path.is_dir() else path
    if found is None:
        raise InputError(f"{path} holds no drafter: neither a dspark*.gguf nor {', '.join(SHARD_NAMES)}")
    return found


def _checked_tensors(path: Path, stored: dict[str, TensorInfo], geometry: DrafterGeometry) -> dict[str, TensorInfo]:
    if geometry.markov_rank % _MARKOV_STEP or not geometry.markov_rank:
        raise InputError(f"{path} has the Markov rank {geometry.markov_rank}; v41 needs a multiple of {_MARKOV_STEP}")
    shapes = geometry.tensor_shapes()
    for name, shape in shapes.items():
        if name not in stored:
            raise InputError(f"{path} lacks {name}")
        tensor = stored[name]
        if tensor.shape != shape:
            raise InputError(
                f"{path} does not fit this model: {name} has the shape {list(tensor.shape)}, not {list(shape)}"
            )
        if tensor.type not in (types := _types_for(name, len(shape))):
            readable = ", ".join(type.name for type in types)
            raise InputError(f"{tensor.name} in {tensor.path} is {tensor.type.name}; v41 reads it as {readable}")
    for stage in range(geometry.stages.layers):
        gate, up = (stored[f"blk.{stage}.ffn_{kind}_exps.weight"] for kind in ("gate", "up"))
        if gate.type != up.type:
            raise InputError(
                f"{path}: {gate.name} is {gate.type.name} and {up.name} is {up.type.name}; they must agree"
            )
    return {name: stored[name] for name in shapes}


def _types_for(name: str, dimensions: int) -> tuple[Type, ...]:
    kind = kind_of(name)
    if name in (MARKOV_EMBEDDING, MARKOV_HEAD):
        return (Type.BF16,)
    if dimensions == 1 or kind.startswith(("hc_", "conf_")):
        return (Type.F32, Type.F16, Type.BF16)
    return (Type.MXFP4 if kind.endswith("_exps") else MXFP8, *SUPPORTED_TYPES)


def _files_of(tensor: TensorInfo) -> set[Path]:
    if isinstance(tensor, ScaledTensor):
        return {each.path for part in tensor.parts for each in part}
    return {tensor.path}


def _sample(tensor: TensorInfo) -> bytes:
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            return file.read(min(tensor.nbytes, _SAMPLE_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {tensor.path}: {error.strerror}") from error
