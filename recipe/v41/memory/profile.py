"""The hot-expert profile: the policy's scores, kept so that a restart begins with the right experts on the GPU.

It is a safetensors file with one tensor. Its metadata names the format and version, and holds a checksum.
"""

import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from v41.errors import InputError
from v41.settings.whole_file import write_whole

FORMAT, VERSION = "v41-expert-profile", "1"
_TENSOR = "scores"


class ProfileError(InputError):
    """The file is unreadable, damaged, not a profile, or another model's."""


def save_profile(path: Path, scores: np.ndarray) -> None:
    """`scores` is [layers, experts]."""
    scores = np.array(scores, dtype="<f4", order="C")  # a copy: the lane may be updating the original
    if scores.ndim != 2 or not _are_scores(scores):
        raise ValueError("a profile's scores must be [layers, experts], finite and not negative")
    content = save({_TENSOR: scores}, {"format": FORMAT, "version": VERSION, "crc32": _checksum(scores)})
    write_whole(path, content)


def load_profile(path: Path, layers: int, experts: int) -> np.ndarray:
    """float32 [layers, experts]."""
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ProfileError(f"{path} is not a v41 expert profile")
            if (version := metadata.get("version")) != VERSION:
                raise ProfileError(f"{path} is an expert profile of version {version}; this v41 reads {VERSION}")
            stored = file.get_slice(_TENSOR)  # before it is read, as numpy lacks some types and it may be of any size
            if stored.get_dtype() != "F32" or len(shape := stored.get_shape()) != 2:
                raise ProfileError(f"the expert profile {path} is damaged; delete it")
            if shape != [layers, experts]:
                raise ProfileError(
                    f"{path} is another model's expert profile: its shape is {shape}, "
                    f"and this model has {layers} layers of {experts} experts"
                )
            scores: np.ndarray = file.get_tensor(_TENSOR)
    except OSError as error:
        raise ProfileError(f"cannot read the expert profile {path}: {error}") from error
    except SafetensorError as error:
        raise ProfileError(f"{path} is damaged, or is not a v41 expert profile: {error}") from error
    if metadata.get("crc32") != _checksum(scores) or not _are_scores(scores):
        raise ProfileError(f"the expert profile {path} is damaged; delete it")
    return scores


def _are_scores(values: np.ndarray) -> bool:
    return bool(np.all(np.isfinite(values) & (values >= 0)))


def _checksum(scores: np.ndarray) -> str:
    return f"{zlib.crc32(scores.tobytes()):08x}"
