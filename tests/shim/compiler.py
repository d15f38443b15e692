"""Compiles the shim's runtime, and v41k's units against it, with the host compiler."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from v41.ops.toolchain.sources import Unit
from v41.settings.paths import cache_dir, host_compiler

HERE = Path(__file__).parent
FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-mavx2", "-mfma", "-mf16c")
# Fortified longjmp refuses to leave a fibre's stack, and a shadow stack would refuse the context switch.
RUNTIME_FLAGS = (*FLAGS, "-O3", "-Wall", "-Wextra", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
KERNEL_FLAGS = (
    *FLAGS,
    "-nostdinc",
    "-include",
    "cuda_builtins.h",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fwrapv",
    "-fno-exceptions",
    "-fsanitize=alignment,bounds",
    "-fno-sanitize-recover=all",
    "-Werror=return-type",
)
# The formats in which the test models have most of their weights. Only a few op cases run the units of the others,
# which is quicker at -Og than optimising them would be.
BUSY_FORMATS = {
    ("dense_gemv", "linear"): ("q5_k", "q8_0", "bf16", "mxfp8"),
    ("expert_gemv", "expert_gemm"): ("iq1_m", "iq2_xxs", "iq2_xs", "mxfp4"),
    ("dequantize",): (),
}
ENTRY_PREFIX = "simt_entry_"
EXPORT = 'extern "C" __attribute__((visibility("default")))'


class ShimCompileError(Exception):
    pass


@functools.cache
def load_runtime():
    files = _read("include", "simt.h") | _read("runtime", "*")
    files["runtime.cpp"] = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    # Global, because that is where the units look for its symbols.
    return ctypes.CDLL(_compile(Unit("runtime", "runtime.cpp", files, ()), RUNTIME_FLAGS), ctypes.RTLD_GLOBAL)


def load_unit(unit, kernels):
    """The unit as a library with an entry `void(void** arguments)` for each of its kernels."""
    load_runtime()
    main = [
        f'#include "{unit.file_name}"',
        f"{EXPORT} char* simt_shared_variable() {{ __shared__ char variable; return &variable; }}",
        *map(_entry, kernels),
    ]
    files = {**unit.files, **_read("include", "*"), "entries.cpp": "\n".join(main)}
    flags = (*KERNEL_FLAGS, "-Og") if _is_seldom_run(unit) else KERNEL_FLAGS
    return ctypes.CDLL(_compile(Unit(unit.name, "entries.cpp", files, unit.defines), flags))


def _is_seldom_run(unit):
    return any(unit.name.startswith(stems) and not unit.name.endswith(busy) for stems, busy in BUSY_FORMATS.items())


def _entry(kernel):
    arguments = ", ".join(
        f"*({parameter.c_type}{'*' * parameter.is_pointer}*)arguments[{position}]"
        for position, parameter in enumerate(kernel.parameters)
    )
    return f"{EXPORT} void {ENTRY_PREFIX}{kernel.name}(void** arguments) {{ {kernel.symbol}({arguments}); }}"


def _read(folder, pattern):
    return {path.name: path.read_text() for path in sorted((HERE / folder).glob(pattern))}


@functools.cache
def _compiler_version():
    return subprocess.run([host_compiler(), "--version"], capture_output=True, text=True, check=True).stdout


def _compile(unit, flags):
    folder = cache_dir() / "shim"
    library = folder / f"{unit.name}-{unit.digest(_compiler_version(), *flags)}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                for name, text in unit.files.items():
                    Path(scratch, name).write_text(text)
                # Linking is a step of its own so that the sanitizer's library stays out.
                _run_compiler(unit, scratch, *flags, *unit.defines, "-I.", "-c", unit.file_name, "-o", "unit.o")
                _run_compiler(unit, scratch, "-shared", "unit.o", "-o", "unit.so")
                os.replace(Path(scratch, "unit.so"), library)
    return str(library)


def _run_compiler(unit, folder, *arguments):
    result = subprocess.run([host_compiler(), *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise ShimCompileError(f"{unit.name} does not compile for the shim:\n{result.stderr}")
