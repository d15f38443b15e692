"""The compiled units on disk, a zip file each: one rename publishes an entry, and its checksums reveal damage.

An entry's name depends only on sources and flags, so the folder can be carried to a machine with other paths, another
Python, or no compiler that targets Volta.
"""

import json
import zipfile
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from v41.ops.toolchain.compiler import NVRTC_FLAGS, PTXAS_FLAGS, CompiledUnit, Resources
from v41.ops.toolchain.sources import Unit
from v41.settings.paths import cache_dir
from v41.settings.whole_file import replacing

_PTX, _CUBIN, _RESOURCES = "unit.ptx", "unit.cubin", "resources.json"


def kernel_cache_dir() -> Path:
    return cache_dir() / "kernels"


class CacheEntry:
    def __init__(self, unit: Unit) -> None:
        self._path = kernel_cache_dir() / f"{unit.name}-{unit.digest(*NVRTC_FLAGS, *PTXAS_FLAGS)}.zip"

    def read(self) -> CompiledUnit | None:
        """The entry, or None if it is absent or damaged. It takes no lock, so the folder may be read-only."""
        try:
            with zipfile.ZipFile(self._path) as archive:
                resources = tuple(Resources(**fields) for fields in json.loads(archive.read(_RESOURCES)))
                return CompiledUnit(archive.read(_PTX), archive.read(_CUBIN), resources)
        except Exception:  # which error a damaged archive raises depends on the byte that was hit
            return None

    def lock(self) -> FileLock:
        """The lock for compiling this entry, so that ranks which start together do the work once."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._path.with_suffix(".lock"))

    def write(self, compiled: CompiledUnit) -> None:
        """Stores the entry atomically. Call it with the lock held."""
        with replacing(self._path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_PTX, compiled.ptx)
            archive.writestr(_CUBIN, compiled.cubin)
            archive.writestr(_RESOURCES, json.dumps([asdict(kernel) for kernel in compiled.resources]))
