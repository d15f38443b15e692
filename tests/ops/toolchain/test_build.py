import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from tests.ops.toolchain.kernel_files import write_kernels
from v41.cli.build import build
from v41.errors import FaultError, InputError
from v41.ops.toolchain.build import Build, Target, ensure_built
from v41.ops.toolchain.compiler import Compiler, Resources

REVERSE = """KERNEL(reverse, 64, 1)(float* x) {
  __shared__ float staged[64];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[63 - threadIdx.x];
}"""
# Two blocks of 1,024 threads leave a thread 32 registers.
SPILL = """KERNEL(spill, 1024, 2)(float* x, int rounds) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = x[i * 1024 + threadIdx.x];
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < 64; ++i) held[i] = held[i] * held[(i + 7) % 64] + 1;
#pragma unroll
  for (int i = 0; i < 64; ++i) x[i * 1024 + threadIdx.x] = held[i];
}"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("V41_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The names of the units that reach the compiler."""
    names, real_compile = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda self, unit: names.append(unit.name) or real_compile(self, unit))
    return names


@pytest.fixture
def package_kernels(tmp_path, monkeypatch):
    """The folder that stands in for v41k's own."""
    monkeypatch.setattr("v41.ops.toolchain.sources.resource_dir", lambda name: tmp_path / name)
    return tmp_path / "csrc" / "v41k" / "kernels"


def remove_compiler(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", absent)


def test_one_compilation_gives_both_targets(tmp_path, compiled):
    kernels = write_kernels(tmp_path, reverse=REVERSE)
    (cubin,), (ptx,) = (ensure_built(target, kernels).images.values() for target in ("sm_70", "compute_70"))
    assert cubin.startswith(b"\x7fELF")
    assert all(part in ptx for part in (b"release 12.", b".target sm_70", b".entry v41k_reverse", b".loc"))
    assert ptx.index(b"\0") == len(ptx) - 1
    assert compiled == ["reverse"]


def test_only_units_that_include_a_changed_header_are_rebuilt(tmp_path, compiled):
    for size in (1, 2):
        (tmp_path / "size.cuh").write_text(f"constexpr int SIZE = {size};")
        sized = '#include "size.cuh"\nKERNEL(sized, SIZE, 1)() {}'
        ensure_built("sm_70", write_kernels(tmp_path, reverse=REVERSE, sized=sized))
    assert sorted(compiled) == ["reverse", "sized", "sized"]


def test_a_carried_cache_needs_no_compiler_unless_it_is_incomplete(tmp_path, cache, monkeypatch):
    here = ensure_built("sm_70", write_kernels(tmp_path / "here", reverse=REVERSE))
    monkeypatch.setenv("V41_CACHE_DIR", str(shutil.move(cache, tmp_path / "carried")))
    remove_compiler(monkeypatch)
    there = ensure_built("sm_70", write_kernels(tmp_path / "there", reverse=REVERSE))
    assert (list(there.images.values()), there.resources) == (list(here.images.values()), here.resources)
    with pytest.raises(FaultError, match=r"such as spill.*nvidia-cuda-nvrtc-cu12 is not installed.*`v41 build`"):
        ensure_built("sm_70", write_kernels(tmp_path / "there", spill=SPILL))


def test_a_damaged_entry_is_rebuilt(tmp_path, cache, compiled):
    kernels = write_kernels(tmp_path, reverse=REVERSE)
    good = ensure_built("sm_70", kernels)
    (entry,) = cache.glob("kernels/*.zip")
    content = entry.read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + bytes(8) + content[middle + 8 :]):
        entry.write_bytes(damaged)
        assert ensure_built("sm_70", kernels) == good
    assert len(compiled) == 3


def test_ranks_that_start_together_compile_once(tmp_path, compiled):
    kernels = write_kernels(tmp_path, reverse=REVERSE)
    with ThreadPoolExecutor(4) as ranks:
        builds = list(ranks.map(lambda _: ensure_built("sm_70", kernels), range(4)))
    assert compiled == ["reverse"]
    assert builds == [builds[0]] * 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL(k, 1, 1)() { typo(); }", r"bad\.cu\(2\).*typo"),
        ("KERNEL(k, 1, 1)(int* x) { extern __shared__ int s[]; *x = s[*x]; }", "dynamic shared memory"),
        ("KERNEL(k, 1, 1)(int* x) { __shared__ int s[25000]; s[x[0]] = 1; *x = s[x[1]]; }", "too much shared data"),
        ("KERNEL(k, 1, 1)() {}\n KERNEL(hidden, 1, 1)() {}", r"compiles to \['hidden', 'k'\]"),
    ],
)
def test_a_bad_unit_is_a_fault(tmp_path, source, message):
    with pytest.raises(FaultError, match=message):
        ensure_built("sm_70", write_kernels(tmp_path, bad=source))


def test_a_cache_that_cannot_be_written_is_a_fault(tmp_path, cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(FaultError, match="cannot build reverse into"):
        ensure_built("sm_70", write_kernels(tmp_path, reverse=REVERSE))


def test_an_unknown_target_is_refused():
    with pytest.raises(InputError, match="'sm_90'; it must be sm_70 or compute_70"):
        build(arch="sm_90")


def test_the_shared_memory_limit():
    kernels = tuple(Resources(f"k{extra}", 32, 0, 96 * 1024 + extra, 0) for extra in (0, 1))
    assert [line.split()[0] for line in Build(Target.SM_70, {}, kernels).violations()] == ["k1"]


def test_the_command_reports_the_same_from_a_warm_cache(package_kernels, capsys):
    write_kernels(package_kernels, reverse=REVERSE)
    build(json_output=True)
    cold = capsys.readouterr()
    (kernel,) = json.loads(cold.out)["kernels"]
    assert 0 < kernel.pop("registers") <= 32
    assert (kernel.pop("blocks"), kernel.pop("occupancy")) == (32, 1)
    assert kernel == {"name": "reverse", "spill_bytes": 0, "shared_bytes": 256, "stack_bytes": 0}
    assert "[1/1] compiled reverse" in cold.err
    build(json_output=True)
    assert capsys.readouterr().out == cold.out
    build()
    name, _, *figures = capsys.readouterr().out.splitlines()[1].split()
    assert (name, figures) == ("reverse", ["0", "256", "0", "32", "1.0"])


def test_the_command_fails_on_a_spill_and_still_reports(package_kernels, capsys):
    write_kernels(package_kernels, both=f"{REVERSE}\n{SPILL}")
    with pytest.raises(FaultError, match=r"^spill spills \d+ bytes[^\n]*$"):
        build(json_output=True)
    reverse, spill = json.loads(capsys.readouterr().out)["kernels"]
    assert (reverse["spill_bytes"], spill["registers"]) == (0, 32)
    assert spill["stack_bytes"] > 0
