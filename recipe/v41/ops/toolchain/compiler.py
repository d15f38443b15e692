"""Compiles one unit to PTX with NVRTC and assembles that for sm_70 with ptxas, both from NVIDIA's CUDA 12 wheels."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from v41.errors import FaultError
from v41.ops.toolchain import nvrtc
from v41.ops.toolchain.sources import SYMBOL_PREFIX, SourceError, Unit

# NVRTC takes a generic lambda for host code, unless the default is the device.
NVRTC_FLAGS = ("--gpu-architecture=compute_70", "--std=c++17", "--generate-line-info", "-default-device")
PTXAS_FLAGS = ("--gpu-name=sm_70", "--generate-line-info", "--verbose")


@dataclass(frozen=True)
class Resources:
    """What one kernel takes on sm_70: registers, spills and stack for a thread, shared memory for a block."""

    name: str
    registers: int
    spill_bytes: int  # stores and loads together
    shared_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class CompiledUnit:
    ptx: bytes
    cubin: bytes
    resources: tuple[Resources, ...]


class Compiler:
    """Runs the compilers from the wheels. Any toolkit on the machine is ignored, as CUDA 13 cannot target Volta."""

    def __init__(self) -> None:
        self._nvrtc = _wheel_path("nvrtc", "lib/libnvrtc.so.12")
        self._ptxas = _wheel_path("nvcc", "bin/ptxas")
        self._includes = [_wheel_path(component, "include") for component in ("runtime", "nvcc", "cccl")]

    def compile(self, unit: Unit) -> CompiledUnit:
        options = [*NVRTC_FLAGS, *unit.defines, *(f"--include-path={path}" for path in self._includes)]
        request = {"library": self._nvrtc, "file_name": unit.file_name, "files": dict(unit.files), "options": options}
        # NVRTC writes its working folder into the line table; a fixed one makes the output repeatable.
        ptx = _run(unit, "/", [sys.executable, "-I", "-S", nvrtc.__file__], json.dumps(request)).stdout
        if re.search(rb"\.extern\s+\.shared", ptx):
            raise SourceError(
                f"{unit.file_name} uses dynamic shared memory, which no launch provides and no report counts; "
                "declare a __shared__ array of a fixed size"
            )
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "unit.ptx").write_bytes(ptx)
            report = _run(unit, scratch, [self._ptxas, *PTXAS_FLAGS, "unit.ptx", "--output-file=unit.cubin"]).stderr
            return CompiledUnit(ptx, Path(scratch, "unit.cubin").read_bytes(), _parse_report(report.decode()))


def _wheel_path(component: str, relative: str) -> str:
    wheel = f"nvidia-cuda-{component}-cu12"
    try:
        path = Path(str(metadata.distribution(wheel).locate_file(f"nvidia/cuda_{component}/{relative}")))
    except metadata.PackageNotFoundError:
        raise FaultError(f"{wheel} is not installed") from None
    if not path.exists():
        raise FaultError(f"{wheel} lacks {path}")
    return str(path)


def _run(unit: Unit, folder: str, command: list[str], request: str = "") -> subprocess.CompletedProcess[bytes]:
    result = subprocess.run(command, cwd=folder, input=request.encode(), capture_output=True, check=False)
    if result.returncode:
        log = result.stderr.decode(errors="replace").strip()
        raise FaultError(f"{unit.name} does not compile (exit status {result.returncode}):\n{log}")
    return result


def _parse_report(report: str) -> tuple[Resources, ...]:
    """Reads `ptxas --verbose`. A kernel's section also lists the functions it calls, so their spills count too."""
    sections = re.split(r"Compiling entry function '(\w+)'", report)[1:]
    return tuple(
        Resources(
            name=symbol.removeprefix(SYMBOL_PREFIX),
            registers=sum(_figures(section, "registers")),
            spill_bytes=sum(_figures(section, "bytes spill")),
            shared_bytes=sum(_figures(section, "bytes smem", optional=True)),
            stack_bytes=max(_figures(section, "bytes (?:stack frame|cumulative stack size)")),
        )
        for symbol, section in zip(sections[::2], sections[1::2], strict=True)
    )


def _figures(section: str, label: str, *, optional: bool = False) -> list[int]:
    figures = [int(figure) for figure in re.findall(rf"(\d+) {label}", section)]
    if not figures and not optional:
        raise FaultError(f"ptxas reported no `{label}`:\n{section}")
    return figures
