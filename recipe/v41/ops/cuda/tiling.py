"""Choices among kernels and grids that give the same bits, and those that `v41 bench tune` found best for a card."""

import hashlib
import logging
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from v41.errors import FaultError
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.sources import kernels_by_unit
from v41.settings.paths import cache_dir
from v41.settings.whole_file import write_whole

logger = logging.getLogger(__name__)

_Blocks = Annotated[int, Field(ge=0, le=1024)]


class Tiling(BaseModel):
    """The thresholds that choose among kernels. Block counts are for each of the card's multiprocessors."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    deep_blocks: _Blocks = 2  # a dense GEMV prefetches deeply if it has no more blocks than this
    wide_blocks: _Blocks = 2  # a dense GEMV takes 32 tokens at a time, not 8, if it would have more blocks than this
    small_tile_blocks: _Blocks = 1  # a dense GEMM halves its tiles if it would have fewer blocks than this
    thin_expert_blocks: Annotated[_Blocks, Field(ge=1)] = 16  # the blocks that share a short prompt's experts
    picks_at_once: Annotated[int, Field(ge=1, le=3)] = 3  # a decode step unpacks an expert once for so many rows


class _Stored(BaseModel):
    version: Literal[1] = 1
    card: str
    tiling: Tiling


def tuned_tiling(launcher: Launcher) -> Tiling | None:
    """The tiling that `v41 bench tune` stored for this kind of card and these kernels, if any."""
    path = _path(launcher)
    try:
        return _Stored.model_validate_json(path.read_bytes()).tiling
    except FileNotFoundError:
        return None
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        logger.warning("Ignoring %s: %s. `v41 bench tune` writes it anew", path, cause)
        return None


def store_tiling(launcher: Launcher, tiling: Tiling) -> Path:
    path = _path(launcher)
    try:
        write_whole(path, _Stored(card=launcher.card, tiling=tiling).model_dump_json(indent=2).encode())
    except OSError as error:
        raise FaultError(f"cannot write {path}: {error.strerror}. V41_CACHE_DIR names another folder") from error
    return path


def _path(launcher: Launcher) -> Path:
    units = kernels_by_unit(launcher.kernels)
    digests = sorted(unit.digest(launcher.card, str(launcher.multiprocessors)) for unit in units)
    return cache_dir() / "tiling" / f"{hashlib.blake2b(''.join(digests).encode(), digest_size=12).hexdigest()}.json"
