"""Reads kernel signatures and constants from the CUDA sources, so that Python never restates them.

Each `NAME.cu` is a translation unit. In it and in the local headers it includes, these count at the start of a line:

    KERNEL(name, threads, min_blocks_per_sm)(const float* x, int columns) {
    constexpr int TILE = 64;

A `.cu` file that has the line `FORMAT_MARKER` becomes one unit for each format, built with
`-DFORMAT=<format>`, and its kernels are named `<name>_<format in lower case>`. A line such as
`// And one for the drafter's MXFP4.` adds a format that only this file needs.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.errors import FaultError
from v41.settings.paths import resource_dir

FORMAT_MARKER = "// One build for each weight format."
POINTEE_TYPES = ("float", "half", "int", "int8_t", "uint8_t", "uint32_t", "int64_t", "void")
SCALAR_TYPES = ("int", "int64_t", "float", "bool")
SYMBOL_PREFIX = "v41k_"
MAX_THREADS = 1024

_INTEGER = r"-?(?:0[xX][0-9a-fA-F]+|[1-9][0-9]*|0)"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FURTHER_FORMAT = re.compile(r"^// And one for the drafter's (\w+)\.$", re.MULTILINE)
_INCLUDE = re.compile(r'^#include\s+"([^"]+)"', re.MULTILINE)
_CONSTANT = re.compile(rf"^constexpr int (\w+) = ({_INTEGER});", re.MULTILINE)
_KERNEL_START = re.compile(r"^KERNEL\(.*", re.MULTILINE)
_KERNEL = re.compile(r"KERNEL\(\s*(\w+)\s*,\s*([^,{;]+?)\s*,[^{;]+?\)\s*\(([^()]*)\)\s*\{")
_PARAMETER = re.compile(r"(?:const\s+)?(\w+)(?:\s*(\*)\s*(?:__restrict__\s+)?|\s+)(\w+)")


class SourceError(FaultError):
    """A CUDA source breaks the convention."""


@dataclass(frozen=True)
class Parameter:
    name: str
    c_type: str  # of a pointer, the type it points to
    is_pointer: bool


@dataclass(frozen=True, eq=False)
class Unit:
    """One compilation. It holds its files' text, so what is compiled is what was hashed, even during an edit."""

    name: str
    file_name: str
    files: Mapping[str, str] = field(repr=False)  # the .cu file and every local header it reaches, by name
    defines: tuple[str, ...]

    def digest(self, *settings: str) -> str:
        """A cache key for this unit under a compiler's `settings`; no path enters it."""
        content = json.dumps([self.file_name, sorted(self.files.items()), self.defines, settings])
        return hashlib.blake2b(content.encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    unit: Unit
    threads: int
    parameters: tuple[Parameter, ...]
    constants: Mapping[str, int]

    @property
    def symbol(self) -> str:
        return SYMBOL_PREFIX + self.name


def kernel_table(directory: Path | None = None) -> dict[str, Kernel]:
    """Every kernel under `directory` (by default v41k's own), by name."""
    directory = directory or resource_dir("csrc") / "v41k" / "kernels"
    table: dict[str, Kernel] = {}
    for path in sorted(directory.glob("*.cu")):
        for kernel in _read_kernels(path):
            if kernel.name in table:
                first = table[kernel.name].unit.file_name
                raise SourceError(f"kernel {kernel.name} is declared twice, in {first} and in {path.name}")
            table[kernel.name] = kernel
    if not table:
        raise SourceError(f"{directory} holds no .cu file")
    return table


def kernels_by_unit(table: Mapping[str, Kernel]) -> dict[Unit, list[Kernel]]:
    units: dict[Unit, list[Kernel]] = {}
    for kernel in table.values():
        units.setdefault(kernel.unit, []).append(kernel)
    return units


def _read_kernels(path: Path) -> list[Kernel]:
    files = _read_with_headers(path)
    code = _COMMENT.sub("", "\n".join(files.values()))
    constants = _parse_constants(path.name, code)
    signatures = [_parse_signature(path.name, code, start, constants) for start in _KERNEL_START.finditer(code)]
    if not signatures:
        raise SourceError(f"{path.name} has no line that starts with KERNEL(; shared code belongs in a .cuh file")
    kernels = []
    for suffix, defines in _variants(path.name, files[path.name]).items():
        unit = Unit(path.stem + suffix, path.name, files, (f"-DKERNEL_SUFFIX={suffix}", *defines))
        kernels += [Kernel(name + suffix, unit, threads, params, constants) for name, threads, params in signatures]
    return kernels


def _read_with_headers(path: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    pending = [path.name]
    while pending:
        name = pending.pop()
        if name in files:
            continue
        if "/" in name or not (path.parent / name).is_file():
            raise SourceError(f'{path.name} includes "{name}", which is not a file beside it')
        files[name] = (path.parent / name).read_text(encoding="utf-8")
        pending += _INCLUDE.findall(files[name])
    return files


def _variants(file_name: str, text: str) -> dict[str, tuple[str, ...]]:
    """The defines of each build of a file, by the suffix of its kernels."""
    markers = [line for line in text.splitlines() if line.startswith("// One build for each")]
    if not markers:
        return {"": ()}
    if markers != [FORMAT_MARKER]:
        raise SourceError(f"{file_name} has the lines {markers}; it may have `{FORMAT_MARKER}` once")
    formats = [*(each.name for each in SUPPORTED_TYPES), *_FURTHER_FORMAT.findall(text)]
    return {f"_{name.lower()}": (f"-DFORMAT={name}",) for name in formats}


def _parse_constants(file_name: str, code: str) -> dict[str, int]:
    constants: dict[str, int] = {}
    for name, literal in _CONSTANT.findall(code):
        # Python sees neither #if nor namespaces, so it could not tell which of the two the compiler takes.
        if constants.setdefault(name, int(literal, 0)) != int(literal, 0):
            raise SourceError(f"{file_name}: constant {name} is both {constants[name]} and {literal}")
    return constants


def _parse_signature(
    file_name: str, code: str, start: re.Match[str], constants: Mapping[str, int]
) -> tuple[str, int, tuple[Parameter, ...]]:
    match = _KERNEL.match(code, start.start())
    if not match:
        raise SourceError(f"{file_name}: `{start[0]}` is not KERNEL(name, threads, min_blocks_per_sm)(parameters) {{")
    name, size, parameters = match.groups()
    where = f"{file_name}: kernel {name}"
    threads = int(size, 0) if re.fullmatch(_INTEGER, size) else constants.get(size)
    if threads is None:
        raise SourceError(f"{where} has `{size}` threads; use a literal or a `constexpr int NAME = <literal>;`")
    if not 1 <= threads <= MAX_THREADS:
        raise SourceError(f"{where} has {threads} threads; a block takes 1 to {MAX_THREADS}")
    declarations = parameters.split(",") if parameters.strip() else []
    return name, threads, tuple(_parse_parameter(where, declaration.strip()) for declaration in declarations)


def _parse_parameter(where: str, declaration: str) -> Parameter:
    match = _PARAMETER.fullmatch(declaration)
    if not match or match[1] not in (POINTEE_TYPES if match[2] else SCALAR_TYPES):
        raise SourceError(
            f"{where} has the parameter `{declaration}`; "
            f"use a pointer to one of {', '.join(POINTEE_TYPES)}, or one of {', '.join(SCALAR_TYPES)}"
        )
    return Parameter(name=match[3], c_type=match[1], is_pointer=bool(match[2]))
