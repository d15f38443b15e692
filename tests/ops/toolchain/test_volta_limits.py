from v41.ops.toolchain.build import ensure_built
from v41.ops.toolchain.sources import kernel_table


def test_every_kernel_assembles_for_sm_70_within_its_limits():
    built = ensure_built("sm_70")
    assert {kernel.name for kernel in built.resources} == set(kernel_table())
    assert built.violations() == []
