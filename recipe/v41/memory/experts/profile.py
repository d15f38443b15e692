"""The hot-expert profile: the policy's scores, kept so that a restart begins with the right experts on the GPU.

It is a safetensors file with one tensor. Its metadata names the format and version, and holds a checksum.
"""

import hashlib
import logging
import math
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from v41.checkpoint.geometry import Geometry
from v41.errors import InputError
from v41.settings.whole_file import write_whole

logger = logging.getLogger(__name__)


FORMAT, VERSION = "v41-expert-profile", "1"
_TENSOR = "scores"


SAVE_INTERVAL_SECONDS = 60
_DIGEST_LENGTH = 12


class ProfileError(InputError):
    """The file is unreadable, damaged, not a profile, or another model's."""


def save_profile(path: Path, scores: np.ndarray) -> None:
    """Writes `scores` [layers, experts] to `path` atomically."""
    scores = np.array(scores, dtype="<f4", order="C")  # a copy: the lane may be updating the original
    if scores.ndim != 2 or not _are_scores(scores):
        raise ValueError("a profile's scores must be [layers, experts], finite and not negative")
    content = save({_TENSOR: scores}, {"format": FORMAT, "version": VERSION, "crc32": _checksum(scores)})
    write_whole(path, content)


def load_profile(path: Path, layers: int, experts: int) -> np.ndarray:
    """Reads and checks a profile's scores, float32 [layers, experts]."""
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ProfileError(f"{path} is not a v41 expert profile")
            if (version := metadata.get("version")) != VERSION:
                raise ProfileError(f"{path} is an expert profile of version {version}; this v41 reads {VERSION}")
            stored = file.get_slice(_TENSOR)  # checked before it is read: numpy lacks some types, and it may be huge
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


def profile_path(state_dir: Path, geometry: Geometry) -> Path:
    """The profile's file, named by geometry so that all quantisations of a model share it."""
    digest = hashlib.sha256(repr(geometry).encode()).hexdigest()[:_DIGEST_LENGTH]
    return state_dir / f"hot-experts-{digest}.safetensors"


def read_profile(path: Path, geometry: Geometry, *, quiet: bool) -> np.ndarray | None:
    try:
        if not path.exists():
            return None
        scores = load_profile(path, geometry.layers, geometry.experts)
    except (ProfileError, OSError) as error:
        if not quiet:
            logger.warning("Starting without a hot-expert profile: %s", error)
        return None
    if not quiet:
        logger.info("The expert cache starts from the profile %s", path)
    return scores


class ProfileSaver:
    """Keeps the profile for the server's next run. It is only a hint, so a failure to save it is only logged."""

    def __init__(
        self, path: Path, scores: Callable[[], np.ndarray], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._path = path
        self._scores = scores
        self._clock = clock
        self._next_save = -math.inf
        self._stale = False
        self._failing = False

    def request_started(self) -> None:
        self._stale = True

    def request_ended(self) -> None:
        if self._clock() >= self._next_save:
            self.save()

    def save(self) -> None:
        """Saves the profile, if a request has run since the last save."""
        if not self._stale:
            return
        self._next_save = self._clock() + SAVE_INTERVAL_SECONDS
        try:
            save_profile(self._path, self._scores())
        except OSError as error:
            if not self._failing:
                logger.warning(
                    "Cannot save the hot-expert profile %s: %s. See --state-dir.", self._path, error.strerror
                )
            self._failing = True
        else:
            self._stale = self._failing = False
