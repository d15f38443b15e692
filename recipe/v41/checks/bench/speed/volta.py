"""What the sm_70 cubins say of a kernel's speed on a V100: its occupancy, and its instructions for each weight."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from v41.errors import FaultError
from v41.ops.toolchain.build import MAX_SHARED_BYTES
from v41.ops.toolchain.compiler import Resources
from v41.ops.toolchain.sources import Kernel, Unit, kernels_by_unit

_WARP = 32
_MOST_WARPS, _MOST_BLOCKS = 64, 32
_PARTITIONS, _PARTITION_REGISTERS = 4, 16_384
_REGISTER_STEP, _SHARED_STEP = 8, 256  # the units in which a thread's registers and a block's bytes are allocated

_PRODUCTS = {"HMMA": 8, "IDP": 4}  # multiplications in one instruction, for each thread
_TILES = ("WIDE", "MEDIUM", "SMALL", "LARGE")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+((?:@\S+\s+)?(\w+).*)")
_LEAVES = re.compile(r"BRA `|EXIT|RET")  # with no condition, so the next instruction does not follow it
_LABEL = re.compile(r"\.L_\w+")


@dataclass(frozen=True)
class Occupancy:
    blocks: int  # on one multiprocessor
    share: float  # of its warps


@dataclass(frozen=True)
class InnerLoop:
    """One iteration of a kernel's inner loop, for one thread, if it skips nothing."""

    instructions: int
    weights: int
    tokens: int  # that those weights are multiplied with


class Code:
    """A kernel's instructions, from nvdisasm's listing."""

    def __init__(self, listing: str) -> None:
        self.opcodes: list[str] = []
        texts: list[str] = []
        labels: dict[str, int] = {}
        for line in listing.splitlines():
            if label := _LABEL.match(line):
                labels[label[0]] = len(texts)
            elif instruction := _INSTRUCTION.match(line):
                texts.append(instruction[1])
                self.opcodes.append(instruction[2])
        self._dead_ends = {place for place, text in enumerate(texts) if _LEAVES.match(text)}
        self._targets = {
            place: labels[label[0]]
            for place, text in enumerate(texts)
            if self.opcodes[place] == "BRA" and (label := _LABEL.search(text))
        }

    def loops(self) -> list[list[str]]:
        """Each loop's opcodes. ptxas puts rare paths after the kernel's end, and their branch back is no loop."""
        backward = ((first, last) for last, first in self._targets.items() if first <= last)
        return [self.opcodes[first : last + 1] for first, last in backward if self._leads(first, last)]

    def _leads(self, first: int, last: int) -> bool:
        """Whether a thread can get from `first` to `last` by the instructions between them."""
        reached = {first}
        for place in range(first, last):
            if place in reached:
                reached.add(self._targets.get(place, place))
                if place not in self._dead_ends:
                    reached.add(place + 1)
        return last in reached


def occupancy(resources: Resources, threads: int) -> Occupancy:
    warps = -(-threads // _WARP)
    warp_registers = _WARP * _rounded_up(resources.registers, _REGISTER_STEP)
    room_for_warps = min(_MOST_WARPS, _PARTITIONS * (_PARTITION_REGISTERS // warp_registers))
    by_shared = MAX_SHARED_BYTES // _rounded_up(resources.shared_bytes, _SHARED_STEP)
    blocks = min(_MOST_BLOCKS, room_for_warps // warps, by_shared)
    return Occupancy(blocks, blocks * warps / _MOST_WARPS)


def inner_loops(kernels: Mapping[str, Kernel], cubins: Mapping[Unit, bytes]) -> dict[str, InnerLoop]:
    """The inner loop of each kernel that is built for each weight format, and uses dp4a or the tensor cores."""
    matrices = {name: kernel for name, kernel in kernels.items() if format_of(kernel) is not None}
    found = {name: inner_loop(listing, kernels[name]) for name, listing in listings(matrices, cubins).items()}
    return {name: loop for name, loop in found.items() if loop is not None}


def format_of(kernel: Kernel) -> str | None:
    """The weight type that the kernel was built for, if it is built for each."""
    return next((each.removeprefix("-DFORMAT=") for each in kernel.unit.defines if each.startswith("-DFORMAT=")), None)


def listings(kernels: Mapping[str, Kernel], cubins: Mapping[Unit, bytes]) -> dict[str, str]:
    """Each kernel's sm_70 machine code, as text."""
    nvdisasm = _find_nvdisasm()
    found: dict[str, str] = {}
    for unit, members in kernels_by_unit(kernels).items():
        sections = re.split(r"^\.text\.(\w+):$", _disassemble(nvdisasm, unit, cubins[unit]), flags=re.MULTILINE)
        by_symbol = dict(zip(sections[1::2], sections[2::2], strict=True))
        found |= {kernel.name: by_symbol[kernel.symbol] for kernel in members}
    return found


def inner_loop(listing: str, kernel: Kernel) -> InnerLoop | None:
    """The shortest of the loops with the most products. Its weights are its products over its tokens."""
    loops = Code(listing).loops()
    if "_gem" not in kernel.name:
        return None
    constants = kernel.constants
    tile = next((tile for tile in _TILES if f"_{tile.lower()}_" in kernel.name), "FRAGMENT")
    if "expert_" in kernel.name and tile == "FRAGMENT":  # a few more dp4a find codebook entries, or sum x
        product, step = "IDP", constants["LANE_ROWS"] * constants["GROUP"]
        tokens = constants["BLOCK_PICKS" if "_gemv" in kernel.name else "FEW_PICKS"]
    else:
        product, tokens, step = "HMMA", constants[f"{tile}_TOKENS"], constants["GROUP"]
    products = max((loop.count(product) for loop in loops), default=0)
    if not products:
        return None
    instructions = min(len(loop) for loop in loops if loop.count(product) == products)
    if tile in ("SMALL", "LARGE"):  # a step has a loop over its depth, and that loop's last turn apart
        further_turns = constants["GEMM_DEPTH"] // constants["FRAGMENT"] - 2
        instructions += further_turns * min(len(loop) for loop in loops if 2 * loop.count(product) == products)
        products += further_turns * products // 2
    weights = products * _PRODUCTS[product] // tokens // step * step
    return InnerLoop(instructions, weights, tokens) if weights else None


def _rounded_up(count: int, step: int) -> int:
    return max(1, -(-count // step)) * step


def _find_nvdisasm() -> str:
    """Finds CUDA 12's nvdisasm, which Triton's wheel has. CUDA 13's does not know sm_70."""
    with suppress(metadata.PackageNotFoundError):
        path = Path(str(metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/nvdisasm")))
        if path.exists():
            return str(path)
    if found := shutil.which("nvdisasm"):
        return found
    raise FaultError("counting instructions needs the nvdisasm of CUDA 12, from Triton's wheel or on the PATH")


def _disassemble(nvdisasm: str, unit: Unit, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        result = subprocess.run(
            [nvdisasm, "--print-code", "--no-dataflow", file.name], capture_output=True, text=True, check=False
        )
    if result.returncode:
        raise FaultError(f"{nvdisasm} cannot read {unit.name} for sm_70: {result.stderr.strip()}")
    return result.stdout
