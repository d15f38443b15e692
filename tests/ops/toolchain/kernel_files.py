"""Small kernels for the toolchain's and the shim's own tests."""

import shutil

from v41.ops.toolchain.sources import kernel_table
from v41.settings.paths import resource_dir


def write_kernels(folder, **sources):
    """Writes each source as `<name>.cu`, after an #include of the real prelude, and returns the folder's table."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(resource_dir("csrc") / "v41k" / "kernels" / "prelude.cuh", folder)
    for name, source in sources.items():
        (folder / f"{name}.cu").write_text(f'#include "prelude.cuh"\n{source}\n')
    return kernel_table(folder)
