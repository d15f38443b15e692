"""Keeps the hot-expert profile from one run of the server to the next. It is only a hint, so nothing here fails."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from v41.checkpoint.geometry import Geometry
from v41.memory.profile import ProfileError, load_profile, save_profile

_log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 60
_DIGEST_LENGTH = 12


def profile_path(state_dir: Path, geometry: Geometry) -> Path:
    """By geometry, so that a model's builds share a profile wherever their files lie."""
    digest = hashlib.sha256(repr(geometry).encode()).hexdigest()[:_DIGEST_LENGTH]
    return state_dir / f"hot-experts-{digest}.safetensors"


def read_profile(path: Path, geometry: Geometry, *, quiet: bool) -> np.ndarray | None:
    try:
        if not path.exists():
            return None
        scores = load_profile(path, geometry.layers, geometry.experts)
    except (ProfileError, OSError) as error:
        if not quiet:
            _log.warning("Starting without a hot-expert profile: %s", error)
        return None
    if not quiet:
        _log.info("The expert cache starts from the profile %s", path)
    return scores


class ProfileSaver:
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
        """Does nothing unless a request has run since the last save."""
        if not self._stale:
            return
        self._next_save = self._clock() + SAVE_INTERVAL_SECONDS
        try:
            save_profile(self._path, self._scores())
        except OSError as error:
            if not self._failing:
                _log.warning("Cannot save the hot-expert profile %s: %s. See --state-dir.", self._path, error.strerror)
            self._failing = True
        else:
            self._stale = self._failing = False
