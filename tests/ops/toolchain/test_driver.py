"""DriverLauncher through the real cuda-bindings, down to the C calls that a fake libcuda receives."""

import os
import subprocess
import sys
from pathlib import Path

from tests.ops.toolchain.kernel_files import write_kernels
from v41.settings.paths import host_compiler

HERE = Path(__file__).parent


def test_the_calls_that_reach_the_driver(tmp_path):
    probe = "KERNEL(probe, 96, 1)(const int* x, int small, int64_t large, float real, bool flag) {}"
    write_kernels(tmp_path / "good", probe=f"{probe}\nKERNEL(unused, 32, 1)() {{}}")
    write_kernels(tmp_path / "wide", wide="KERNEL(wide, 512, 1)() {}")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([host_compiler(), *flags, HERE / "fake_libcuda.cpp", "-o", tmp_path / "libcuda.so.1"], check=True)
    result = subprocess.run(
        [sys.executable, HERE / "drive_fake_libcuda.py", tmp_path / "good", tmp_path / "wide"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    arguments = f"({2**47}, -3, {2**40}, 0.25, 1) extra 0"
    assert result.stdout.splitlines() == [
        "gpu 1: load cubin",
        "gpu 1: function v41k_probe",
        "gpu 1: function v41k_unused",
        "gpu 2: load ptx",
        "gpu 2: function v41k_probe",
        "gpu 2: function v41k_unused",
        f"gpu 1: v41k_probe<<<(5,6,7), (96,1,1), 0, 0>>>{arguments}",
        f"gpu 2: v41k_probe<<<(5,1,1), (96,1,1), 0, {2**40}>>>{arguments}",
        "fault: launching probe failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: the driver's own words",
        "fault: card 0 has compute capability 6.1; v41 needs 7.0 (Volta) or newer",
        "gpu 1: load cubin",
        "gpu 1: function v41k_wide",
        "fault: wide needs blocks of 512 threads; this GPU allows it 256",
        "gpu 2: split 132 into 1 of 75, flags 0",
        "gpu 2: green context of 80 on gpu 2, flags 1",
        "gpu 7: load ptx",  # the fake's green context
        "gpu 7: function v41k_probe",
        "gpu 7: function v41k_unused",
        "gpu 1: load cubin",
        "gpu 1: function v41k_probe",
        "gpu 1: function v41k_unused",
        f"gpu 7: v41k_probe<<<(5,1,1), (96,1,1), 0, 7>>>{arguments}",
        "[(80, 80), (80, None), (132, None)]",
        "fault: card 1 has only 80 multiprocessors, not 81",
        "gpu 2: split 132 into 1 of 80, flags 0",
        "gpu 2: green context of 80 on gpu 2, flags 1",
        "fault: limiting GPU 2 to 80 multiprocessors failed: torch had already made its streams, which use the whole "
        "card",
        f"gpu 7: copy {2**32} bytes from {2**46} to {2**47} on 7",
        "gpu 7: copy 7 bytes from 6 to 5 on 7",
    ]
