import pytest

from tests.ops.toolchain.kernel_files import write_kernels
from v41.ops.toolchain.sources import Parameter, SourceError, kernel_table


def test_a_signature_and_its_constants(tmp_path):
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"\nconstexpr int THREADS = 128;\n')
    (tmp_path / "inner.cuh").write_text("constexpr int MASK = 0xff;  // low byte\n")
    source = """#include "outer.cuh"
constexpr int DERIVED = MASK + 1;
/*
KERNEL(retired, 32, 1)() {}
*/
KERNEL(norm, THREADS, blocks(2))(const float* __restrict__ x,  // [rows, columns] (any stride)
                                 int64_t x_stride, void *out,
                                 bool scale) {
  constexpr int LOCAL = 3;
}"""
    (kernel,) = write_kernels(tmp_path, norm=source).values()
    assert (kernel.name, kernel.symbol, kernel.threads) == ("norm", "v41k_norm", 128)
    assert kernel.constants == {"THREADS": 128, "MASK": 255}
    assert kernel.parameters == (
        Parameter("x", "float", is_pointer=True),
        Parameter("x_stride", "int64_t", is_pointer=False),
        Parameter("out", "void", is_pointer=True),
        Parameter("scale", "bool", is_pointer=False),
    )


def test_a_marked_file_has_a_unit_for_each_format(tmp_path):
    table = write_kernels(tmp_path, every="// One build for each weight format.\nKERNEL(every, 32, 1)() {}")
    assert len(table) == 13
    assert {"every_bf16", "every_q8_0", "every_iq1_m"} < table.keys()
    assert "-DFORMAT=IQ2_XXS" in table["every_iq2_xxs"].unit.defines


def test_a_further_format_is_built_only_for_the_file_that_names_it(tmp_path):
    marker = "// One build for each weight format.\n"
    further = "// And one for the drafter's MXFP4.\nKERNEL(more, 32, 1)() {}"
    table = write_kernels(tmp_path, more=marker + further, plain=marker + "KERNEL(plain, 32, 1)() {}")
    assert "-DFORMAT=MXFP4" in table["more_mxfp4"].unit.defines
    assert "more_q8_0" in table and "plain_mxfp4" not in table


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("KERNEL(k, 32, 1)(double x) {}", "parameter `double x`"),
        ("KERNEL(k, 32, 1)(half x) {}", "parameter `half x`"),
        ("KERNEL(k, 32, 1)(float** x) {}", r"parameter `float\*\* x`"),
        ("KERNEL(k, 32)(int x) {}\nKERNEL(j, 32, 1)() {}", r"`KERNEL\(k, 32\).* is not"),
        ("KERNEL(k, 4 * 32, 1)() {}", r"`4 \* 32` threads"),
        ("KERNEL(k, 2048, 1)() {}", "1 to 1024"),
        ("KERNEL(k, 32, 1)() {}\nKERNEL(k, 32, 1)() {}", "declared twice"),
        ("constexpr int N = 1;\nconstexpr int N = 2;\nKERNEL(k, 32, 1)() {}", "N is both 1 and 2"),
        ('#include "absent.cuh"', "absent.cuh"),
        ("// One build for each format.\nKERNEL(k, 32, 1)() {}", "it may have `.* once"),
        ("  KERNEL(k, 32, 1)() {}", "no line that starts with KERNEL"),
    ],
)
def test_a_broken_convention_is_named(tmp_path, source, message):
    with pytest.raises(SourceError, match=message):
        write_kernels(tmp_path, broken=source)


def test_a_folder_without_kernels_is_refused(tmp_path):
    with pytest.raises(SourceError, match=r"no \.cu file"):
        kernel_table(tmp_path)
