"""The expert store's C++ under the address and undefined-behaviour sanitizers. The Engram reader's tests do its own."""

import platform
import subprocess

from v41.ops.toolchain.host import host_folder, host_sources
from v41.settings.paths import host_compiler


def test_the_lane_and_the_placement_are_clean(pytestconfig, tmp_path):
    program = tmp_path / "lane_stress"
    # As one translation unit, the standard headers are compiled once. Their own checks see an index past a size.
    sources = [f"-include{source}" for source in host_sources("experts")]
    flags = ["-std=c++17", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-D_GLIBCXX_ASSERTIONS", f"-I{host_folder() / 'experts'}"]
    driver = pytestconfig.rootpath / "tests/memory/experts/lane_stress.cpp"
    subprocess.run([host_compiler(), *flags, *sources, driver, "-o", program], check=True)
    # Older sanitizer runtimes cannot place their shadow under a recent kernel's address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []  # a container may forbid it
    result = subprocess.run([*fixed_addresses, program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) > 1000  # misses
