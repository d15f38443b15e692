"""Brings the kernel cache up to date. Nothing here needs a GPU or initialises CUDA."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from v41.errors import FaultError, InputError
from v41.ops.toolchain.cache import CacheEntry, kernel_cache_dir
from v41.ops.toolchain.compiler import CompiledUnit, Compiler, Resources
from v41.ops.toolchain.sources import Kernel, SourceError, Unit, kernel_table, kernels_by_unit
from v41.ops.toolchain.targets import Target, target_for, visible_targets

__all__ = ["Build", "Target", "ensure_built", "target_for", "visible_targets"]

MAX_SHARED_BYTES = 96 * 1024

# Called with the name of a unit just compiled, how many are done, and how many were missing.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Build:
    target: Target
    images: Mapping[Unit, bytes]  # what the driver loads
    resources: tuple[Resources, ...]  # measured on sm_70, whichever the target: a newer card's driver decides its own

    def violations(self) -> list[str]:
        """A line for each kernel that spills, or takes more shared memory than Volta has."""
        found = []
        for kernel in self.resources:
            if kernel.spill_bytes:
                found.append(f"{kernel.name} spills {kernel.spill_bytes} bytes on sm_70; it may spill none")
            if kernel.shared_bytes > MAX_SHARED_BYTES:
                found.append(f"{kernel.name} takes {kernel.shared_bytes} shared bytes; Volta has {MAX_SHARED_BYTES}")
        return found


def ensure_built(target: str, kernels: Mapping[str, Kernel] | None = None, progress: Progress | None = None) -> Build:
    """Compiles the units of `kernels` (by default all of v41k) that the cache lacks.

    An entry holds both targets, the cubin being assembled from the PTX. A complete cache needs no compiler.
    """
    if target not in list(Target):
        raise InputError(f"the target is {target!r}; it must be {' or '.join(Target)}")
    units = kernels_by_unit(kernel_table() if kernels is None else kernels)
    compiled = {unit: entry for unit in units if (entry := CacheEntry(unit).read())}
    if missing := [unit for unit in units if unit not in compiled]:
        compiled |= _compile_all(missing, progress)
    for unit, declared in units.items():
        _check_kernels(unit, declared, compiled[unit])
    # The driver reads PTX as a C string.
    images = {unit: compiled[unit].cubin if target == Target.SM_70 else compiled[unit].ptx + b"\0" for unit in units}
    resources = sorted((kernel for unit in units for kernel in compiled[unit].resources), key=lambda each: each.name)
    return Build(Target(target), images, tuple(resources))


def _compile_all(units: list[Unit], progress: Progress | None) -> dict[Unit, CompiledUnit]:
    try:
        compiler = Compiler()
    except FaultError as error:
        raise FaultError(
            f"{kernel_cache_dir()} lacks {len(units)} compiled unit(s), such as {units[0].name}, and they cannot be "
            f"built here: {error}. Install it, or run `v41 build` with this version of v41 on another machine and "
            "copy that folder here."
        ) from error
    compiled = {}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = {pool.submit(_compile_once, compiler, unit): unit for unit in units}
        for job in as_completed(jobs):
            compiled[jobs[job]] = job.result()
            if progress:
                progress(jobs[job].name, len(compiled), len(units))
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _compile_once(compiler: Compiler, unit: Unit) -> CompiledUnit:
    entry = CacheEntry(unit)
    try:
        with entry.lock():
            compiled = entry.read()  # another rank may have held the lock
            if not compiled:
                compiled = compiler.compile(unit)
                entry.write(compiled)
            return compiled
    except OSError as error:
        raise FaultError(f"cannot build {unit.name} into {kernel_cache_dir()}: {error}") from error


def _check_kernels(unit: Unit, declared: list[Kernel], compiled: CompiledUnit) -> None:
    parsed, assembled = sorted(kernel.name for kernel in declared), sorted(each.name for each in compiled.resources)
    if parsed != assembled:
        raise SourceError(
            f"{unit.name} declares the kernels {parsed} but compiles to {assembled}; "
            "each needs KERNEL( at the start of a line, outside any #if"
        )
