import pytest

from tests.checks.bench.speed import sm_70_baseline
from v41.checks.bench.speed.volta import Code, Occupancy, inner_loop, inner_loops, occupancy
from v41.ops.toolchain.build import ensure_built
from v41.ops.toolchain.compiler import Resources
from v41.ops.toolchain.sources import kernel_table


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "expected"),
    [
        (256, 32, 0, Occupancy(8, 1)),
        (256, 128, 0, Occupancy(2, 0.25)),
        (256, 129, 0, Occupancy(1, 0.125)),
        (128, 32, 32 * 1024, Occupancy(3, 0.1875)),
        (128, 32, 32 * 1024 + 16, Occupancy(2, 0.125)),
        (32, 16, 0, Occupancy(32, 0.5)),
    ],
)
def test_occupancy_is_bound_by_the_scarcest_resource(threads, registers, shared_bytes, expected):
    assert occupancy(Resources("any", registers, 0, shared_bytes, 0), threads) == expected


def lines(*instructions):
    return [f"        /*0ab0*/       {instruction} ;" for instruction in instructions]


HMMA = "HMMA.884.F32.F32.STEP0 R4, R8.ROW, R12.COL, R4"


def test_the_inner_loop_is_the_shortest_with_the_most_products():
    listing = [
        ".L_x_0:",
        *lines("LDG.E R0, [R2]", "@P0 BRA `(.L_x_0)"),
        ".L_x_1:",
        *lines(*[HMMA] * 32, "@!P1 BRA `(.L_x_2)", "BAR.SYNC 0x0"),
        ".L_x_2:",
        *lines("@P0 BRA `(.L_x_1)", "@P2 BRA `(.L_x_0)", "EXIT"),
    ]
    loop = inner_loop("\n".join(listing), kernel_table()["linear_gemv_deep_q8_0"])
    assert (loop.instructions, loop.weights, loop.tokens) == (35, 32, 8)


def test_a_branch_back_from_a_rare_path_is_no_loop():
    listing = [
        ".L_x_0:",
        *lines("BRA.DIV `(.L_x_3)"),
        ".L_x_1:",
        *lines(*[HMMA] * 32),
        ".L_x_2:",
        *lines(*[HMMA] * 32, "@P0 BRA `(.L_x_2)", "@P1 EXIT", "BRA P4, `(.L_x_0)", "EXIT"),
        ".L_x_3:",
        *lines("WARPSYNC 0xffffffff", "BRA `(.L_x_1)"),
    ]
    assert [len(loop) for loop in Code("\n".join(listing)).loops()] == [33, 68]


def test_a_gemms_loop_over_a_tiles_depth_counts_for_each_of_its_turns():
    listing = [
        ".L_x_0:",
        *lines("LDG.E R0, [R2]", "BAR.SYNC 0x0"),
        ".L_x_1:",
        *lines(*[HMMA] * 256, "@P0 BRA `(.L_x_1)", *[HMMA] * 256, "@P2 BRA `(.L_x_0)", "EXIT"),
    ]
    loop = inner_loop("\n".join(listing), kernel_table()["linear_gemm_large_q8_0"])
    assert (loop.instructions, loop.weights, loop.tokens) == (3 * 257 + 256 + 3, 64, 128)


def test_every_matrix_kernel_of_a_format_has_its_loop_counted():
    kernels = {name: kernel for name, kernel in kernel_table().items() if name.endswith("_iq2_xxs")}
    loops = inner_loops(kernels, ensure_built("sm_70", kernels).images)
    assert loops.keys() == {name for name in kernels if "gem" in name}
    assert all(1 < loop.instructions / loop.weights < 64 for loop in loops.values())


def test_the_hot_kernels_take_on_sm_70_what_the_baseline_says():
    """A gain fails too, or the baseline would leave room for a later loss."""
    changed = sm_70_baseline.changes(sm_70_baseline.stored(), sm_70_baseline.measure())
    assert not changed, "\n".join([*changed, f"If that is meant, run: {sm_70_baseline.RENEWAL}"])


def test_each_difference_from_the_baseline_is_named():
    before = {"same": (9, 5, 32, 8), "heavier": (9, 5, 128, 2), "old": (9, 0, 32, 8)}
    now = {"same": (9, 5, 32, 8), "heavier": (9, 5, 129, 1), "other": (9, 0, 32, 8)}
    assert sm_70_baseline.changes(before, now) == [
        "old is gone",
        "heavier: registers 128 to 129, blocks on a multiprocessor 2 to 1",
        "other is new",
    ]
